# With only 100 tagged sentences, train a T5 tagger, and have it teach a small one on 350 more whose tags are not used.
# Data: CrossNER's papers on AI (Liu et al., 2021; MIT).
task: ner
model: google/bert_uncased_L-2_H-128_A-2
data:
  root: https://raw.githubusercontent.com/zliucr/CrossNER/HEAD/ner_data/ai
  train: train.txt
  test: test.txt
  max_length: 256
train: {epochs: 30, batch_size: 8, micro_batch: 8, lr: 2e-3}
stages:
  alone:
    train: {epochs: 60}
  teacher:
    task: sentscore
    model: google-t5/t5-small
    train: {epochs: 12, batch_size: 4, micro_batch: 4, lr: 1e-3}
  tags:   # the teacher's tags alone
    distill: {teacher: "@teacher", unlabeled: dev.txt, gold: 1, pseudo_labels: true}
  student:   # its tags and its scores, as in the paper
    distill: {teacher: "@teacher", unlabeled: dev.txt, gold: 0.5, pseudo_labels: true, temperature: 10}
