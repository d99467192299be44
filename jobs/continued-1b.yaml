# Continued pretraining of a 1B model on a domain's text, over spot nodes with four cards of 24 GB. On a laptop:
#   model=HuggingFaceTB/SmolLM2-135M-Instruct "cluster={gpus: 0, replica: 2, workers: 2}" data.max_length=64
#   train.steps=2 train.batch_size=4
# Data: point data.train at your own corpus. As it stands, it reads medical abstracts (Schopf et al., 2022; CC BY-SA 3.0).
task: clm
model: allenai/OLMo-2-0425-1B
data:
  root: https://raw.githubusercontent.com/sebischair/Medical-Abstracts-TC-Corpus/HEAD
  train: medical_tc_test.csv
  text: medical_abstract
  split: {dev: 0.004}
  max_length: 2048
train:
  steps: 2000
  batch_size: 256
  micro_batch: 2
  lr: 5e-5
  schedule: wsd   # so that the run can be made longer
  betas: [0.9, 0.95]
  eval_every: 200
  shard: true
  exchange: bf16
  activation_checkpointing: true
cluster: {gpus: 1, gpu_memory: 24GB, replica: 4, workers: [4, 32]}
