# Tell whether a sentence ties a gene to a disease, fine-tuning by ULMFiT's recipe and, beside it, plainly.
# Data: the first fold's training file of GAD (Bravo et al., 2015), whose labels were made by rule and are noisy.
task: classification
model: google/bert_uncased_L-2_H-128_A-2
data:
  root: https://raw.githubusercontent.com/BioMedBERT/biomedbert/9e5e1019/datasets/RE/GAD/1
  train: train.tsv
  columns: [text, label]
  split: {dev: 0.1, test: 0.1}
  max_length: 96
stages:
  plain:
    train: {epochs: 6, lr: 3e-4}
  ulmfit:
    train: {epochs: 6, lr: 2e-3, schedule: slanted_triangular, warmup: 0.1, layer_decay: 2.6, unfreeze: epoch}
