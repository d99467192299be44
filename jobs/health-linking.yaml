# Link each mention of a disease in a PubMed abstract to its concept in MeSH or OMIM.
# Data: the NCBI disease corpus (Doğan, Leaman and Lu, 2014; public domain), and the Comparative Toxicogenomics
# Database's MEDIC of 6 July 2012 (Davis et al.), from BioSyn's copy.
# With a GPU: model=sentence-transformers/all-mpnet-base-v2 train.lr=3e-5 options.synonyms=80000
task: linking
model: google/bert_uncased_L-2_H-128_A-2
data:
  root: https://raw.githubusercontent.com/spyysalo/ncbi-disease/HEAD/original-data
  train: train/NCBItrainset_corpus.txt
  dev: devel/NCBIdevelopset_corpus.txt
  test: test/NCBItestset_corpus.txt
  format: pubtator
  dictionary: https://raw.githubusercontent.com/dmis-lab/BioSyn/HEAD/preprocess/resources/medic_06Jul2012.txt
  max_length: 32
train: {epochs: 2, batch_size: 32, micro_batch: 16, lr: 5e-4}
