name: staged
stage: small
storage: /ROOT/runs
task: classification
options: {}
model: /ROOT/runs/staged/student/model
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
export:
  model: /ROOT/runs/staged/student/model
  max_drop: 1.0
  int8: false
merge: null
vocabulary: null
corpus: null
train:
  epochs: 3.0
  steps: null
  batch_size: 8
  micro_batch: 2
  phases: []
  optimizer: adamw
  lr: 0.01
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
  eval_every: 4
  metric: accuracy
  patience: null
  keep_best: true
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
  threads: null
  replica: 1
  backend: auto
checkpoint:
  every: 5m
  keep: 1
