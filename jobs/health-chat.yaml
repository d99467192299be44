# Tune a small instruction model with LoRA on patients' questions. To export the result for llama.cpp:
#   raytrain run jobs/health-chat.yaml name=health-chat-gguf lora=null gguf.model=~/raytrain-runs/health-chat
# Data: ChatDoctor's machine-written dialogues (Li et al., 2023; for academic research only). This is an exercise, and no
# model for medical advice.
task: chat
model: HuggingFaceTB/SmolLM2-135M-Instruct
data:
  root: https://raw.githubusercontent.com/Kent0n-Li/ChatDoctor/HEAD
  train: chatdoctor5k.json
  split: {dev: 0.006}
  max_length: 512
lora: {rank: 8}
train: {steps: 24, batch_size: 4, micro_batch: 2, lr: 1e-3, eval_every: 24}
