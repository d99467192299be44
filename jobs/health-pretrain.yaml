# Continue BERT's pretraining on medical abstracts, with a tenth of general text so that it does not forget that.
# Data: point the corpora at your own, such as PubMed and Wikipedia; on a cluster, also set storage=s3://bucket/prefix.
# As it stands, it reads the test file of the Medical Abstracts TC Corpus (Schopf, Braun and Matthes, 2022;
# CC BY-SA 3.0) and a part of WikiText-2 (Merity et al., 2016; CC BY-SA). On a laptop:
#   model=google/bert_uncased_L-2_H-128_A-2 data.max_length=128 train.steps=100 train.batch_size=32 cluster.workers=1
task: mlm
options: {masking: word}
model: google-bert/bert-base-cased
data:
  mix:
    medical:
      weight: 0.9
      root: https://raw.githubusercontent.com/sebischair/Medical-Abstracts-TC-Corpus/HEAD
      train: medical_tc_test.csv
      text: medical_abstract
    general:
      weight: 0.1
      root: https://raw.githubusercontent.com/pytorch/examples/HEAD/word_language_model/data/wikitext-2
      train: test.txt
  split: {dev: 0.001}
  max_length: 512
train: {steps: 200000, batch_size: 192, micro_batch: 16, lr: 1e-4, warmup: 0.01, eval_every: 2000}
cluster: {workers: [1, 12]}
