# Tune a small instruction model with LoRA on patients' questions, and export it for llama.cpp.
# Data: ChatDoctor's machine-written dialogues (Li et al., 2023; for academic research only). This is an exercise, and no
# model for medical advice. The last stage needs raytrain[gguf], and llama.cpp's llama-server.
task: chat
model: HuggingFaceTB/SmolLM2-135M-Instruct
data:
  root: https://raw.githubusercontent.com/Kent0n-Li/ChatDoctor/HEAD
  train: chatdoctor5k.json
  split: {dev: 0.008}
  max_length: 512
lora: {rank: 8}
train: {steps: 30, batch_size: 4, micro_batch: 2, lr: 1e-3, eval_every: 30}
cluster: {workers: [1, 2]}
stages:
  tuned:
  release:
    gguf: {tokens: 1000}
