# English and German with no parallel text: a shared vocabulary, MASS, and then back-translation (Song et al., 2019).
# Data: point data.train at a file of sentences for each language; the paper had 50 million. As it stands, it reads the
# two sides of Multi30k (Elliott et al., 2016; for research and education) apart from each other. On a laptop:
#   model=facebook/bart-base stages.words.vocabulary.size=4000 data.max_length=64 cluster.workers=1
#   "stages.mass.config={d_model: 128, encoder_layers: 2, decoder_layers: 2, encoder_attention_heads: 4,
#   decoder_attention_heads: 4, encoder_ffn_dim: 512, decoder_ffn_dim: 512}" train.batch_size=32 train.lr=1e-3
#   train.warmup=100 stages.mass.train.steps=1500 stages.back.train.steps=300
#   stages.back.options.num_beams=1 stages.back.options.max_new_tokens=32
model: facebook/bart-large
weights: random
data:
  root: https://raw.githubusercontent.com/multi30k/dataset/HEAD/data/task1/raw
  train: [train.en.gz, train.de.gz]
  format: text
  max_length: 128
train:
  batch_size: 1024
  micro_batch: 32
  lr: 1e-4
  schedule: inverse_sqrt
  warmup: 4000
  betas: [0.9, 0.98]
  eval_every: 2000
cluster: {workers: [1, 32]}
stages:
  words:
    vocabulary: {kind: bpe, size: 60000}
  mass:
    task: mass
    options: {languages: [en, de]}
    model: "@words"
    config: {encoder_layers: 6, decoder_layers: 6}
    data: {dev: [val.en.gz, val.de.gz]}
    train: {steps: 200000}
  back:
    task: back_translation
    options: {languages: [en, de], max_new_tokens: 127, num_beams: 10}
    model: "@mass"
    data: {dev: ["val.{en,de}.gz", "val.{de,en}.gz"]}
    train: {steps: 30000}
