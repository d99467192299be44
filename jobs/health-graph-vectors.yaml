# Predict missing facts of the UMLS semantic network: from its triples alone, and from its entities' descriptions.
# Data: UMLS's semantic network (US National Library of Medicine), with descriptions by Yao, Mao and Luo (2019).
data:
  root: https://raw.githubusercontent.com/yao8839836/kg-bert/HEAD/data/umls
  train: train.tsv
  dev: dev.tsv
  test: test.tsv
  columns: [head, relation, tail]
stages:
  transe:
    task: link_prediction
    model: transe
    weights: random
    train: {epochs: 50, batch_size: 256, micro_batch: 128, lr: 1e-2, eval_every: 210}
  kepler:
    task: kepler
    model: google/bert_uncased_L-2_H-128_A-2
    options: {negatives: 16}
    data: {descriptions: entity2textlong.txt, max_length: 24}
    train: {epochs: 10, batch_size: 128, micro_batch: 128, lr: 2e-3, eval_every: 82}
