# Predict missing facts of the UMLS semantic network: from its triples alone, and from its entities' descriptions.
# Dev has facts among the entities of train, and test has those of 12 entities that train lacks.
# Data: UMLS's semantic network (US National Library of Medicine), with descriptions by Yao, Mao and Luo (2019):
#   git clone https://github.com/yao8839836/kg-bert; python -m benchmarks.unseen_entities kg-bert/data/umls jobs/umls
data: {root: umls, train: train.tsv, dev: dev.tsv, test: test.tsv, columns: [head, relation, tail]}
train: {batch_size: 256, micro_batch: 256, keep_best: false, eval_every: 10000}
stages:
  transe:
    task: link_prediction
    model: transe
    weights: random
    train: {epochs: 50, lr: 1e-2}
  kepler:
    task: kepler
    model: google/bert_uncased_L-2_H-128_A-2
    config: {hidden_dropout_prob: 0, attention_probs_dropout_prob: 0}
    options: {negatives: 16, norm: 1, margin: 24}
    data: {descriptions: descriptions.txt, max_length: 16}
    train: {epochs: 15, lr: 2e-3, parts: {own_head: {lr: 3e-2}}}
