# With 500 labelled messages and 9,500 others, train a teacher, and have it teach a much smaller model.
# Data: BANKING77 (Casanueva, Temčinas, Gerz, Henderson and Vulić, PolyAI, 2020; CC BY 4.0). The labels of all but
# data.limit of its training texts are never read.
task: classification
model: google/bert_uncased_L-2_H-128_A-2
data:
  root: https://raw.githubusercontent.com/PolyAI-LDN/task-specific-datasets/HEAD/banking_data
  train: train.csv
  test: test.csv
  limit: 500
  label: category
  max_length: 96
train: {batch_size: 32, micro_batch: 16}
stages:
  teacher:
    model: sentence-transformers/all-MiniLM-L6-v2
    train: {epochs: 15, batch_size: 16, lr: 3e-4}
  alone:   # the student with no teacher, to show what the teacher adds
    train: {epochs: 60, lr: 1e-3}
  student:
    distill: {teacher: "@teacher", unlabeled: train.csv}
    train: {epochs: 10, lr: 1e-3}
