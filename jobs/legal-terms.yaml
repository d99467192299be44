# Flag potentially unfair clauses in terms of service. Nine in ten clauses are fair, so macro F1 picks the model.
# Data: CLAUDETTE (Lippi et al., 2019), as selected by LegalBench (CC BY 4.0). LegalBench's own training file has nine
# rows, so this job splits its test file, and its scores cannot be compared with LegalBench's.
task: classification
options: {class_weights: balanced}
model: google/bert_uncased_L-2_H-128_A-2
data:
  root: https://raw.githubusercontent.com/HazyResearch/legalbench/a2037654/tasks/unfair_tos
  train: test.tsv
  split: {dev: 0.15, test: 0.2}
  max_length: 192
train: {epochs: 4, batch_size: 32, lr: 5e-4, metric: macro_f1}
