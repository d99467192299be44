# With only 100 tagged sentences, train a T5 tagger, and have it teach a smaller one on 350 more whose tags are not used.
# Data: CrossNER's papers on AI (Liu et al., 2021; MIT).
task: ner
model: sentence-transformers/all-MiniLM-L6-v2
data:
  root: https://raw.githubusercontent.com/zliucr/CrossNER/HEAD/ner_data/ai
  train: train.txt
  test: test.txt
  max_length: 256
train: {batch_size: 8, micro_batch: 8, lr: 4e-4}
stages:
  alone:
    train: {epochs: 20}
  teacher:
    task: sentscore
    model: google-t5/t5-small
    train: {epochs: 12, batch_size: 4, micro_batch: 4, lr: 1e-3}
  student:   # the tags weigh 1, and the scores 0.01 times the temperature squared, as in the paper
    distill: {teacher: "@teacher", unlabeled: dev.txt, gold: 0.99, pseudo_labels: true, temperature: 10}
    train: {epochs: 7}
