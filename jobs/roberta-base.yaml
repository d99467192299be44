# RoBERTa-base from nothing (Liu et al., 2019): full blocks, fresh masks, and no task on sentences.
# Data: point data.train at your corpus. As it stands, it reads a part of WikiText-2 (Merity et al., 2016; CC BY-SA),
# which is only enough to try it on. On a laptop:
#   "config={num_hidden_layers: 2, hidden_size: 128, num_attention_heads: 2, intermediate_size: 512}"
#   data.max_length=128 train.steps=20 train.batch_size=32 train.warmup=2 cluster.workers=1 cluster.replica=1
task: mlm
model: FacebookAI/roberta-base
weights: random
data:
  root: https://raw.githubusercontent.com/pytorch/examples/HEAD/word_language_model/data/wikitext-2
  train: test.txt
  split: {dev: 0.001}
  max_length: 512
train:
  steps: 500000
  batch_size: 8192
  micro_batch: 16
  lr: 6e-4
  warmup: 24000
  betas: [0.9, 0.98]
  eps: 1e-6
  clip: 0
  eval_every: 2000
cluster: {workers: [8, 512], replica: 8}
