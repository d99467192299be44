# Keep the abstracts of a moderate length, and write their summaries with BERT's encoder and a fresh decoder: once from
# BERT as published, and once, as in BERTSUM, from an encoder that has learnt to pick sentences.
# Data: SciTLDR-A (Cachola, Lo, Cohan and Weld, 2020; Apache-2.0).
model: google/bert_uncased_L-2_H-128_A-2
data:
  root: https://raw.githubusercontent.com/allenai/scitldr/HEAD/SciTLDR-Data/SciTLDR-A
  train: "@abstracts"
  test: test.jsonl
  max_length: 256
train: {batch_size: 16, micro_batch: 16}
stages:
  abstracts:
    corpus: {min_words: 60, max_words: 220, keep: [target]}
    data: {train: train.jsonl, text: source, test: null}
  picking:
    task: extractive_summarization
    options: {sentences: 1}
    train: {epochs: 2, lr: 3e-4}
  plain:
    task: summarization
    options: {max_new_tokens: 32, num_beams: 1, no_repeat_ngram_size: 2}
    train: &two-rates {epochs: 5, lr: 3e-4, parts: {decoder: {lr: 3e-3}}}
  bertsum:
    task: summarization
    model: "@picking"
    options: {max_new_tokens: 32, num_beams: 1, no_repeat_ngram_size: 2, sentence_markers: true, label_smoothing: 0.1}
    train: *two-rates
