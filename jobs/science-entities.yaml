# Find entities in two fields whose types differ: with one head for both, and with a head for each.
# Data: CrossNER (Liu et al., 2021; MIT). A file's folder is its domain.
task: domain_ner
model: google/bert_uncased_L-2_H-128_A-2
data:
  root: https://raw.githubusercontent.com/zliucr/CrossNER/HEAD/ner_data
  train: [ai/train.txt, science/train.txt]
  dev: [ai/dev.txt, science/dev.txt]
  test: [ai/test.txt, science/test.txt]
  max_length: 128
train: {epochs: 20, batch_size: 16, micro_batch: 8, lr: 1e-3, eval_every: 95}
stages:
  pooled: {options: {heads: pooled}}
  heads:
