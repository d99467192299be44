# Translate between English and German with no parallel text, at a size that suits a laptop.
# Data: Multi30k (Elliott et al., 2016; for research and education). Take English from one half of it, and German from
# the other, so that no sentence has its translation:
#   git clone https://github.com/multi30k/dataset multi30k; mkdir jobs/captions; cd multi30k/data/task1/raw
#   zcat train.en.gz | head -n 14500 > ../../../../jobs/captions/train.en
#   zcat train.de.gz | tail -n 14500 > ../../../../jobs/captions/train.de
#   cp test_2016_flickr.*.gz ../../../../jobs/captions
data: {root: captions, train: [train.en, train.de], format: text, max_length: 48}
train: {batch_size: 32, micro_batch: 32, lr: 2e-3, warmup: 100, betas: [0.9, 0.98]}
stages:
  words:
    model: google-bert/bert-base-cased
    weights: random
    vocabulary: {kind: bpe, size: 4000}
  pairs:
    lexicon: {languages: [en, de]}
  mass:
    task: mass
    options: {languages: [en, de], language_embeddings: true}
    model: bart
    weights: random
    tokenizer: "@words"
    config:
      {d_model: 128, encoder_layers: 2, decoder_layers: 2, encoder_attention_heads: 4, decoder_attention_heads: 4,
       encoder_ffn_dim: 256, decoder_ffn_dim: 256, max_position_embeddings: 64, init_std: 0.05, dropout: 0,
       decoder_start_token_id: 2, forced_eos_token_id: null}
    train: {steps: 1000}
  start:
    task: word_by_word
    options: &writing {max_new_tokens: 40, num_beams: 1}
    model: "@mass"
    data: {dictionary: "@pairs", test: &test ["test_2016_flickr.{en,de}.gz", "test_2016_flickr.{de,en}.gz"]}
    train: {steps: 1500}
  back:
    task: back_translation
    options: *writing
    model: "@start"
    data: {test: *test}
    train: {steps: 400, lr: 7e-4, warmup: 20}
  mass-alone:   # back-translation straight after MASS, to show what the word list adds
    task: back_translation
    options: *writing
    model: "@mass"
    data: {test: *test}
    train: {steps: 400, lr: 7e-4, warmup: 20}
