# Pretrain a small ELMo on contract clauses, and sort them with 100 labels on its mix of layers.
# Data: CUAD (The Atticus Project, 2021; CC BY 4.0). Fetch CUAD first, beside this job:
#   git clone https://github.com/YiYang02/Legal-Text-Classification
#   python -m benchmarks.cuad_clauses jobs/Legal-Text-Classification/master_clauses.csv jobs/clauses
task: classification
data: {root: clauses, train: train.jsonl, max_length: 96}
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
      {hidden_size: 128, intermediate_size: 192, filters: [16, 16, 32, 32, 32], max_characters: 14, classifier_size: 128}
    data: {dev: dev.jsonl, max_length: 64}
    train: {epochs: 5, lr: 5e-3, eval_every: 10000}
  scratch:
    model: elmo
    weights: random
    tokenizer: "@words"
    config: *small
    data: &few {limit: 100, test: test.jsonl}
    train: {epochs: 30, lr: 3e-3}
  elmo:
    model: "@language"
    data: *few
    train: {epochs: 30, lr: 3e-3}
