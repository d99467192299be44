# Sort contract clauses into six kinds. The sample is model-written and model-labelled, and too small to judge by.
task: classification
model: google/bert_uncased_L-2_H-128_A-2
data:
  train: sample/clauses.tsv
  split: {dev: 0.15, test: 0.15}
  max_length: 64
train: {steps: 700, batch_size: 8, micro_batch: 4, lr: 3e-4, eval_every: 100}
