# QLoRA for a 7B instruction model on one card of 24 GB. It needs raytrain[qlora]. On a laptop:
#   model=HuggingFaceTB/SmolLM2-135M-Instruct cluster.gpus=0 train.epochs=null train.steps=2 train.batch_size=2
# Data: ChatDoctor's machine-written dialogues (Li et al., 2023; for academic research only).
task: chat
model: Qwen/Qwen2.5-7B-Instruct
data:
  root: https://raw.githubusercontent.com/Kent0n-Li/ChatDoctor/HEAD
  train: chatdoctor5k.json
  split: {dev: 0.002}
  max_length: 2048
lora: {rank: 16, bits: 4}
train: {epochs: 2, batch_size: 16, micro_batch: 2, lr: 2e-4, schedule: cosine, activation_checkpointing: true}
cluster: {gpus: 1, gpu_memory: 24GB}
