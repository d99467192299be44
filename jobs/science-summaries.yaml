# Say in one line what a paper's abstract says: by picking a sentence, with each of BERTSUM's heads, and by writing one.
# Data: SciTLDR-A (Cachola, Lo, Cohan and Weld, 2020; Apache-2.0), with up to four references for an abstract.
task: extractive_summarization
options: {sentences: 1}
model: google/bert_uncased_L-2_H-128_A-2
data:
  root: https://raw.githubusercontent.com/allenai/scitldr/HEAD/SciTLDR-Data/SciTLDR-A
  train: train.jsonl
  dev: dev.jsonl
  test: test.jsonl
train: {epochs: 3, batch_size: 16, lr: 3e-4}
stages:
  linear:
  transformer: {options: {head: transformer}}
  lstm: {options: {head: lstm}}
  written:
    task: summarization
    options: {template: "summarize: {text}", max_new_tokens: 48, num_beams: 2, no_repeat_ngram_size: 3}
    model: google-t5/t5-small
    data: {max_length: 192, dev: null}
    train: {epochs: 0.5, batch_size: 8, micro_batch: 8}
