# Teach a small instruction model by DPO to prefer polite answers to rude ones.
# Data: machine-written pairs from "Build a Large Language Model (From Scratch)" (Raschka, 2024; Apache-2.0).
task: preference
model: HuggingFaceTB/SmolLM2-135M-Instruct
data:
  root: https://raw.githubusercontent.com/rasbt/LLMs-from-scratch/HEAD/ch07/04_preference-tuning-with-dpo
  train: instruction-data-with-preference.json
  split: {dev: 0.05}
  limit: 96
  max_length: 256
lora: {rank: 8}
train: {epochs: 1, batch_size: 4, micro_batch: 4, lr: 3e-4}
