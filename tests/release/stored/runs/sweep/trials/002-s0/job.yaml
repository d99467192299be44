name: 002-s0
stage: null
storage: /ROOT/runs/sweep/trials
task: classification
options: {}
model: /ROOT/runs/sweep/trials/shared-adapt-755a403ed2/model
weights: pretrained
init: default
config: {}
tokenizer: null
lowercase: null
layers: null
data:
  text: null
  text_pair: null
  label: null
  target: null
  choices: []
  domain: null
  collection: null
  format: null
  encoding: utf-8
  separator: null
  quoting: null
  columns: null
  records: null
  unit: null
  bad_rows: error
  root: null
  train:
  - /ROOT/data/train.jsonl
  mix: {}
  dev:
  - /ROOT/data/dev.jsonl
  test: []
  terms: []
  split:
    dev: 0.0
    test: 0.0
    group: null
    seed: 0
  max_length: 24
lora: null
distill: null
export: null
merge: null
vocabulary: null
corpus: null
train:
  epochs: null
  steps: 6
  batch_size: 8
  micro_batch: 2
  phases: []
  optimizer: adamw
  lr: 0.003
  schedule: linear
  warmup: 0.06
  parts: {}
  layer_decay: 1.0
  unfreeze: null
  weight_decay: 0.01
  betas:
  - 0.9
  - 0.999
  eps: 1e-08
  clip: 1.0
  seed: 0
  exact: false
  eval_every: 3
  metric: accuracy
  patience: null
  keep_best: false
  precision: auto
  exchange: fp32
  compile: false
  activation_checkpointing: false
  zero: 0
  offload: none
cluster:
  workers:
  - 1
  - 1
  cpus: 1.0
  gpus: auto
  threads: 1
  replica: 1
  backend: auto
checkpoint:
  every: 5m
  keep: 1
