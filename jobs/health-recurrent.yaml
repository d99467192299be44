# Tag diseases with 300 labelled sentences, by a BiLSTM alone and as a student, which is then exported.
# Data: the NCBI disease corpus (Doğan, Leaman and Lu, 2014; public domain). Only data.limit of its sentences have tags.
task: ner
data:
  root: https://raw.githubusercontent.com/spyysalo/ncbi-disease/HEAD/conll
  train: train.tsv
  dev: devel.tsv
  test: test.tsv
  limit: 300
  max_length: 96
train: {batch_size: 16, micro_batch: 16, keep_best: false, eval_every: 10000}
stages:
  teacher:
    model: sentence-transformers/all-MiniLM-L6-v2
    train: {epochs: 8, lr: 2e-4}
  alone:
    model: bilstm
    weights: random
    tokenizer: "@teacher"
    config: {hidden_size: 200}
    train: {epochs: 30, lr: 5e-3}
  student:
    model: bilstm
    weights: random
    tokenizer: "@teacher"
    config: {hidden_size: 200}
    distill: {teacher: "@teacher", unlabeled: train.tsv}
    train: {epochs: 4, batch_size: 32, lr: 1e-2}
  release:
    export: {max_drop: 0.01}
