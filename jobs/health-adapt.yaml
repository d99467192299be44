# Continue BERT-Tiny's pretraining on medical abstracts, then fine-tune it to find disease names.
# Data: the test file of the Medical Abstracts TC Corpus (Schopf, Braun and Matthes, 2022; CC BY-SA 3.0), and the NCBI
# disease corpus (Doğan, Leaman and Lu, 2014; public domain) in Sampo Pyysalo's CoNLL conversion.
data: {max_length: 128}
stages:
  adapt:
    task: mlm
    model: google/bert_uncased_L-2_H-128_A-2
    data:
      root: https://raw.githubusercontent.com/sebischair/Medical-Abstracts-TC-Corpus/HEAD
      train: medical_tc_test.csv
      text: medical_abstract
      split: {dev: 0.05}
    train: {epochs: 3, lr: 5e-4, seed: 0}   # with a seed of its own, a sweep's trials share it
  diseases:
    task: ner
    model: "@adapt"
    data:
      root: https://raw.githubusercontent.com/spyysalo/ncbi-disease/HEAD/conll
      train: train.tsv
      dev: devel.tsv
      test: test.tsv
    train: {epochs: 3, lr: 5e-4}
