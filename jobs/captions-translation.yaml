# Translate German into English with a pretrained encoder and a fresh decoder, each with its own rate and warm-up.
# Data: Multi30k (Elliott, Frank, Sima'an and Specia, 2016; for research and education).
# This BERT knows only lower-case English. With a GPU: model=google-bert/bert-base-multilingual-cased
task: translation
options: {max_new_tokens: 40, num_beams: 2, bleu_lowercase: true}
model: google/bert_uncased_L-2_H-128_A-2
data:
  root: https://raw.githubusercontent.com/multi30k/dataset/HEAD/data/task1/raw
  train: train.{de,en}.gz
  test: test_2016_flickr.{de,en}.gz
  max_length: 96
train:
  epochs: 1
  batch_size: 64
  lr: 1e-3
  warmup: 0.2
  parts:
    decoder: {lr: 3e-3, warmup: 0.05}
