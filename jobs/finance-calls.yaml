# Pick the key sentences of an earnings call.
# Data: ECTSum (Mukherjee et al., 2022; GPL-3.0). It is a file for each call, so fetch it first, beside this job:
#   git clone https://github.com/rajdeep345/ECTSum
task: extractive_summarization
model: google/bert_uncased_L-2_H-128_A-2
data:
  root: ECTSum/data/final
  train: train/{ects,gt_summaries}
  dev: val/{ects,gt_summaries}
  test: test/{ects,gt_summaries}
  max_length: 256
train: {epochs: 4, batch_size: 16, lr: 3e-4}
