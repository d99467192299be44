# Sort contract clauses with only 100 labels: by ULMFiT's three stages, by continued pretraining, and without either.
# Data: WikiText-2 (Merity et al., 2016; CC BY-SA), and CUAD (The Atticus Project, 2021; CC BY 4.0).
# Fetch CUAD first, beside this job, and derive the clauses:
#   git clone https://github.com/YiYang02/Legal-Text-Classification
#   python -m benchmarks.cuad_clauses jobs/Legal-Text-Classification/master_clauses.csv jobs/clauses
# With a GPU, leave out each `config`, which gives AWD-LSTM its published size, and pretrain on WikiText-103.
task: classification
data: {root: clauses, train: train.jsonl, max_length: 96}
train: {batch_size: 16, micro_batch: 16}
stages:
  words:
    model: google/bert_uncased_L-2_H-128_A-2
    weights: random
    vocabulary: {kind: wordpiece, size: 4000}
  general:
    task: clm
    model: awd_lstm
    weights: random
    tokenizer: "@words"
    config: &small
      hidden_size: 128
      intermediate_size: 256
      num_hidden_layers: 2
      weight_dropout: 0.15
      word_dropout: 0.03
      input_dropout: 0.2
      hidden_dropout: 0.1
      output_dropout: 0.1
    data:
      root: https://raw.githubusercontent.com/pytorch/examples/HEAD/word_language_model/data/wikitext-2
      train: test.txt
      dev: valid.txt
      max_length: 70
    train: {epochs: 2, lr: 1e-2, clip: 0.25, eval_every: 10000}
  domain:
    task: clm
    model: "@general"
    data: {dev: dev.jsonl, max_length: 70}
    train: {epochs: 8, lr: 1e-2, clip: 0.25, schedule: slanted_triangular, warmup: 0.1, eval_every: 10000}
  scratch:
    model: awd_lstm
    weights: random
    tokenizer: "@words"
    config: *small
    data: &few {limit: 100, test: test.jsonl}
    train: {epochs: 30, lr: 2e-3}
  ulmfit:
    model: "@domain"
    data: *few
    train: {epochs: 30, lr: 5e-3, schedule: slanted_triangular, warmup: 0.1, layer_decay: 2.6, unfreeze: epoch}
  adapted:
    task: mlm
    model: google/bert_uncased_L-2_H-128_A-2
    train: {epochs: 10, lr: 1e-3}
  bert:
    model: google/bert_uncased_L-2_H-128_A-2
    data: *few
    train: {epochs: 30, lr: 5e-4}
  continued:
    model: "@adapted"
    data: *few
    train: {epochs: 30, lr: 5e-4}
  tfidf: {model: "@adapted", baseline: {method: tfidf}, data: *few}
  fasttext: {model: "@adapted", baseline: {method: fasttext}, data: *few}
