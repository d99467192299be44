# Continue BERT's masked-LM pretraining on medical abstracts, on as many spot workers as there are.
# Data: the test file of the Medical Abstracts TC Corpus (Schopf, Braun and Matthes, 2022; CC BY-SA 3.0).
# It is small: point data.train at your own corpus. On a cluster, also set storage=s3://bucket/prefix.
# On a laptop: model=google/bert_uncased_L-2_H-128_A-2 cluster.workers=1
task: mlm
model: google-bert/bert-base-uncased
data:
  root: https://raw.githubusercontent.com/sebischair/Medical-Abstracts-TC-Corpus/HEAD
  train: medical_tc_test.csv
  text: medical_abstract
  split: {dev: 0.05}
  max_length: 128
train: {epochs: 3, batch_size: 128, micro_batch: 16, lr: 1e-4}
cluster: {workers: [1, 8]}
checkpoint: {every: 5m, keep: 2}
