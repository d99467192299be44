# GPT-2 small from nothing, on 10 billion tokens in batches of half a million.
# Data: point data.train at web text. As it stands, it reads a part of WikiText-2 (Merity et al., 2016; CC BY-SA), which
# is only enough to try it on. On a laptop:
#   "config={n_layer: 2, n_embd: 128, n_head: 2}" data.max_length=128 train.steps=20 train.batch_size=16
#   train.warmup=2 cluster.workers=1
task: clm
model: openai-community/gpt2
weights: random
config: {resid_pdrop: 0, embd_pdrop: 0, attn_pdrop: 0}
data:
  root: https://raw.githubusercontent.com/pytorch/examples/HEAD/word_language_model/data/wikitext-2
  train: test.txt
  split: {dev: 0.001}
  max_length: 1024
train:
  steps: 19073
  batch_size: 512
  micro_batch: 8
  lr: 6e-4
  schedule: cosine
  warmup: 700
  betas: [0.9, 0.95]
  weight_decay: 0.1
  eval_every: 500
cluster: {workers: [1, 64]}
