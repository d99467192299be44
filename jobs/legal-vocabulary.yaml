# Add contracts' commonest missing words to BERT-Tiny's vocabulary, pretrain on contracts, and then classify clauses.
# Data: CUAD v1 (The Atticus Project, 2021; CC BY 4.0). Fetch it first, beside this job, and derive the clauses:
#   git clone https://github.com/YiYang02/Legal-Text-Classification
#   python -m benchmarks.cuad_clauses jobs/Legal-Text-Classification/master_clauses.csv jobs/clauses
model: google/bert_uncased_L-2_H-128_A-2
data:
  root: Legal-Text-Classification
  train: "**/full_contract_txt/*.txt"
  split: {dev: 0.1}
  max_length: 128
stages:
  words:
    vocabulary: {kind: extend, size: 500}
  pretrain:
    task: mlm
    model: "@words"
    train: {steps: 300, lr: 1e-3, eval_every: 300, seed: 0}   # with a seed of its own, a sweep's trials share it
  task:
    task: classification
    model: "@pretrain"
    data: {root: clauses, train: train.jsonl, dev: dev.jsonl, test: test.jsonl}
    train: {epochs: 2, lr: 5e-4, metric: macro_f1}
