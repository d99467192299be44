# Tell which of the chemicals in a PubMed abstract induce which of its diseases. Mentions and their concepts are given.
# Data: BioCreative V CDR (Li et al., 2016), from a copy in PubTator form.
# With a GPU: model=google-bert/bert-base-cased data.max_length=512 train.lr=3e-5 train.epochs=3
task: relations
model: google/bert_uncased_L-2_H-128_A-2
options: {threshold: 0.3}
data:
  root: https://raw.githubusercontent.com/patverga/bran/HEAD/data/cdr
  train: CDR_TrainingSet.PubTator.txt.gz
  dev: CDR_DevelopmentSet.PubTator.txt.gz
  test: CDR_TestSet.PubTator.txt.gz
  max_length: 256
train: {epochs: 1, batch_size: 16, lr: 3e-4}
