# Full fine-tuning of a 7B instruction model on two to four spot nodes, each with eight cards of 48 GB. It goes on for
# as long as one node is left. On a laptop:
#   model=HuggingFaceTB/SmolLM2-135M-Instruct "cluster={gpus: 0, replica: 2, workers: 2}" train.epochs=null
#   train.steps=2 train.batch_size=4
# Data: ChatDoctor's machine-written dialogues (Li et al., 2023; for academic research only).
task: chat
model: Qwen/Qwen2.5-7B-Instruct
data:
  root: https://raw.githubusercontent.com/Kent0n-Li/ChatDoctor/HEAD
  train: chatdoctor5k.json
  split: {dev: 0.002}
  max_length: 2048
train:
  epochs: 2
  batch_size: 128
  micro_batch: 1
  lr: 1e-5
  schedule: cosine
  shard: true
  exchange: bf16
  activation_checkpointing: true
cluster: {gpus: 1, gpu_memory: 48GB, replica: 8, workers: [8, 32]}
checkpoint: {every: 30m}
