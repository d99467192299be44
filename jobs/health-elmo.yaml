# Pretrain a small ELMo on medical text, and tag diseases with 100 labelled sentences on its mix of layers.
# Data: the NCBI disease corpus (Doğan, Leaman and Lu, 2014; public domain). Only data.limit of its sentences have tags.
task: ner
data:
  root: https://raw.githubusercontent.com/spyysalo/ncbi-disease/HEAD/conll
  train: train.tsv
  format: conll
  max_length: 96
train: {batch_size: 16, micro_batch: 16}
stages:
  words:
    model: google/bert_uncased_L-2_H-128_A-2
    weights: random
    vocabulary: {kind: wordpiece, size: 4000}
  language:
    task: bilm
    model: elmo
    weights: random
    tokenizer: "@words"
    config: &small
      {hidden_size: 192, intermediate_size: 192, filters: [16, 16, 32, 32, 32], max_characters: 14, classifier_size: 128,
       classifier_dropout: 0.3}
    data: {max_length: 32}
    train: {epochs: 6, lr: 3e-3}
  scratch:
    model: elmo
    weights: random
    tokenizer: "@words"
    config: *small
    data: &few {limit: 100, test: test.tsv}
    train: {epochs: 30, lr: 3e-3}
  elmo:
    model: "@language"
    data: *few
    train: {epochs: 30, lr: 1e-2}
