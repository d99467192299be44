# Find disease names in PubMed abstracts.
# Data: the NCBI disease corpus (Doğan, Leaman and Lu, 2014; public domain), in Sampo Pyysalo's CoNLL conversion.
# BERT-Tiny trains in two minutes on a laptop. With a GPU: model=google-bert/bert-base-cased train.lr=3e-5
task: ner
model: google/bert_uncased_L-2_H-128_A-2
data:
  root: https://raw.githubusercontent.com/spyysalo/ncbi-disease/HEAD/conll
  train: train.tsv
  dev: devel.tsv
  test: test.tsv
  max_length: 128
train: {epochs: 3, batch_size: 32, lr: 5e-4}
