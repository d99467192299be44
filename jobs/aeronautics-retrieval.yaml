# Find the abstracts that answer an engineer's question, and distil the retriever into BERT-Tiny.
# Data: the Cranfield collection (Cleverdon et al., 1960s). Its grades run from 1, the best, to 4.
task: retrieval
data:
  root: https://raw.githubusercontent.com/Chetan-Prasad/IR-Lucene_Cran/HEAD
  train: cranqrel
  collection:
    corpus: cran.all.1400
    queries: cran.qry
    format: smart
    by_position: true
    gains: {1: 4, 2: 3, 3: 2, 4: 1, -1: 0}
  split: {test: 0.33}
  max_length: 128
train: {batch_size: 32, micro_batch: 16}
stages:
  retriever:
    model: sentence-transformers/all-MiniLM-L6-v2
    train: {epochs: 1, lr: 3e-5}
  student:
    model: google/bert_uncased_L-2_H-128_A-2
    distill: {teacher: "@retriever", unlabeled: cran.all.1400, reading: {format: smart}}
    train: {epochs: 3, lr: 1e-3}
