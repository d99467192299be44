# With only 100 tagged sentences, train a T5 tagger, and have it teach a small one on 350 more whose tags are not used.
# Data: CrossNER's papers on AI (Liu et al., 2021; MIT).
task: ner
model: google/bert_uncased_L-2_H-128_A-2
data:
  root: https://raw.githubusercontent.com/zliucr/CrossNER/HEAD/ner_data/ai
  train: train.txt
  test: test.txt
  max_length: 256
train: {epochs: 30, batch_size: 8, micro_batch: 4, lr: 1e-3}
stages:
  alone:
  teacher:
    task: sentscore
    model: google-t5/t5-small
    train: {epochs: 10, batch_size: 4, micro_batch: 2}
  student:
    distill: {teacher: "@teacher", unlabeled: dev.txt, gold: 0.5}
    train: {epochs: 10}
