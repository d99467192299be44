# Add contracts' commonest missing words to BERT-Tiny's vocabulary, pretrain on contracts, and then classify clauses.
# Data: CUAD v1 (The Atticus Project, 2021; CC BY 4.0). Fetch it first, beside this job, and derive the clauses:
#   git clone https://github.com/YiYang02/Legal-Text-Classification
#   python -m benchmarks.cuad_clauses master_clauses.csv jobs/clauses
# And CLAUDETTE (Lippi et al., 2019), as in legal-terms.yaml.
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
    train: {steps: 400, lr: 1e-3, eval_every: 400, seed: 0}   # with a seed of its own, a sweep's trials share it
  clauses:
    task: classification
    model: "@pretrain"
    data: {root: clauses, train: train.jsonl, dev: dev.jsonl, test: test.jsonl}
    train: {epochs: 2, lr: 5e-4, metric: macro_f1}
  terms:
    task: classification
    options: {class_weights: balanced}
    model: "@pretrain"
    data:
      root: https://raw.githubusercontent.com/HazyResearch/legalbench/a2037654/tasks/unfair_tos
      train: test.tsv
      split: {dev: 0.15, test: 0.2}
    train: {epochs: 3, lr: 5e-4, metric: macro_f1}
