# Train DistilBERT to route a bank customer's message, distil it into BERT-Tiny, and export that for serving.
# Data: BANKING77 (Casanueva, Temčinas, Gerz, Henderson and Vulić, PolyAI, 2020; CC BY 4.0).
# With messages that nobody has labelled, add stages.student.distill.unlabeled=messages.txt
task: classification
data:
  root: https://raw.githubusercontent.com/PolyAI-LDN/task-specific-datasets/HEAD/banking_data
  train: train.csv
  test: test.csv
  split: {dev: 0.1}
  label: category
  max_length: 96
train: {batch_size: 32, micro_batch: 16}
stages:
  teacher:
    model: distilbert/distilbert-base-uncased
    train: {epochs: 3, lr: 1.5e-4}
  alone:   # the student with no teacher, to show what the teacher adds
    model: google/bert_uncased_L-2_H-128_A-2
    train: {epochs: 10, lr: 1e-3}
  student:
    model: google/bert_uncased_L-2_H-128_A-2
    distill: {teacher: "@teacher"}
    train: {epochs: 10, lr: 1e-3}
  release:
    export: {model: "@student", max_drop: 0.01}
