# A narrow, deep BERT from nothing, on general text with a vocabulary of its own. tune_spaces/t-fixup.yaml varies it.
# Data: parts of WikiText-2 (Merity et al., 2016; CC BY-SA).
model: google/bert_uncased_L-2_H-128_A-2
weights: random
data:
  root: https://raw.githubusercontent.com/pytorch/examples/HEAD/word_language_model/data/wikitext-2
  train: [valid.txt, test.txt]
  split: {dev: 0.03, test: 0.03}
  max_length: 32
stages:
  words:
    vocabulary: {kind: wordpiece, size: 1000}
  pretrain:
    task: mlm
    model: "@words"
    config:
      num_hidden_layers: 8
      hidden_size: 64
      intermediate_size: 256
      hidden_dropout_prob: 0
      attention_probs_dropout_prob: 0
    train: {steps: 1000, batch_size: 32, micro_batch: 32, lr: 3e-3, warmup: 0.2, eval_every: 500}
