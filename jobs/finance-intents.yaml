# Route a bank customer's message to one of 77 intents.
# Data: BANKING77 (Casanueva, Temčinas, Gerz, Henderson and Vulić, PolyAI, 2020; CC BY 4.0).
# BERT-Tiny trains in a few minutes on a laptop. With a GPU: model=google-bert/bert-base-uncased train.lr=5e-5
task: classification
model: google/bert_uncased_L-2_H-128_A-2
data:
  root: https://raw.githubusercontent.com/PolyAI-LDN/task-specific-datasets/HEAD/banking_data
  train: train.csv
  test: test.csv
  split: {dev: 0.1}
  label: category
  max_length: 96
train: {epochs: 4, batch_size: 32, micro_batch: 16, lr: 1e-3}
