# One encoder for two tasks that were trained apart: finding diseases, and telling whether a gene is tied to one.
# Data: the NCBI disease corpus (Doğan, Leaman and Lu, 2014; public domain), and GAD (Bravo et al., 2015).
model: google/bert_uncased_L-2_H-128_A-2
data: {max_length: 96}
train: {epochs: 3, batch_size: 32, micro_batch: 32, lr: 3e-4, keep_best: false, eval_every: 10000}
stages:
  diseases:
    task: ner
    data: {root: "https://raw.githubusercontent.com/spyysalo/ncbi-disease/HEAD/conll", train: train.tsv, dev: test.tsv}
  genes:
    task: classification
    data:
      root: https://raw.githubusercontent.com/BioMedBERT/biomedbert/9e5e1019/datasets/RE/GAD/1
      train: train.tsv
      columns: [text, label]
      split: {dev: 0.2}
  average: {merge: {models: &both ["@diseases", "@genes"], heads: keep}}
  regmean: {merge: {models: *both, heads: keep, method: regmean}}
