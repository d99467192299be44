# An encoder from nothing by today's recipe (Warner et al., 2024): ModernBERT's architecture, 30% masking, full blocks with
# no padding, and a rate that stays constant until a cool-down, so the run can be made longer. Muon takes AdamW's place.
# Data: point data.train at your corpus. As it stands, it reads a part of WikiText-2 (Merity et al., 2016; CC BY-SA),
# which is only enough to try it on. On a laptop:
#   "config={num_hidden_layers: 2, hidden_size: 128, num_attention_heads: 2, intermediate_size: 192}"
#   data.max_length=128 train.steps=20 train.batch_size=32 train.warmup=2 cluster.workers=1 cluster.replica=1
task: mlm
model: modernbert   # its default size is ModernBERT-base's
weights: random
tokenizer: FacebookAI/roberta-base
options: {mask_rate: 0.3}
data:
  root: https://raw.githubusercontent.com/pytorch/examples/HEAD/word_language_model/data/wikitext-2
  train: test.txt
  split: {dev: 0.001}
  max_length: 1024
train:
  steps: 50000
  batch_size: 1024
  micro_batch: 8
  optimizer: muon
  lr: 2e-3
  schedule: wsd
  warmup: 1000
  betas: [0.9, 0.98]
  eval_every: 2000
cluster: {workers: [8, 128], replica: 8}
