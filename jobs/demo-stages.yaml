# A teacher, a student and an export. The sample is model-written and model-labelled, and too small to judge by.
task: classification
data:
  train: sample/clauses.tsv
  split: {dev: 0.15, test: 0.15}
  max_length: 64
train: {batch_size: 16, micro_batch: 16}
stages:
  teacher:
    model: sentence-transformers/all-MiniLM-L6-v2
    train: {steps: 60, lr: 3e-4, eval_every: 60}
  student:
    model: google/bert_uncased_L-2_H-128_A-2
    distill: {teacher: "@teacher"}
    train: {steps: 150, lr: 1e-3, eval_every: 150}
  release:
    export: {model: "@student", max_drop: 0.05}   # one of the 22 dev clauses
