# BERT-large from nothing, in two phases with LAMB, at the sizes of You et al. (2020). It takes hundreds of GPU-hours.
# Data: point data.train at English Wikipedia and books, as JSON Lines with a document in each `text`. As it stands, it
# reads a part of WikiText-2 (Merity et al., 2016; CC BY-SA), which is only enough to try it on. On a laptop:
#   model=google/bert_uncased_L-2_H-128_A-2 train.steps=20 cluster.workers=1 cluster.replica=1
#   "train.phases=[{share: 0.8, max_length: 128, batch_size: 64}, {share: 0.2, batch_size: 16}]"
task: mlm_nsp
model: google-bert/bert-large-uncased
weights: random
data:
  root: https://raw.githubusercontent.com/pytorch/examples/HEAD/word_language_model/data/wikitext-2
  train: test.txt
  split: {dev: 0.001}
  max_length: 512
train:
  steps: 8601
  optimizer: lamb
  lr: 6e-3
  eps: 1e-6
  eval_every: 200
  keep_best: false
  phases:
    - {share: 0.8183, max_length: 128, batch_size: 65536, micro_batch: 64, warmup: 0.2843}
    - {share: 0.1817, max_length: 512, batch_size: 32768, micro_batch: 8, warmup: 0.128, lr: 4e-3}
cluster: {workers: [8, 256], replica: 8}
