# Tell which disease a patient's message points to: from its text alone, and with a graph of diseases and symptoms.
# Data: ChatDoctor's machine-written dialogues (Li et al., 2023; for academic research only), and MindMap's graph of the
# same database (Wen, Wang and Sun, 2024). This is an exercise, and no model for diagnosis.
#   git clone https://github.com/Kent0n-Li/ChatDoctor; git clone https://github.com/wyl-willing/MindMap
#   python -m benchmarks.diagnoses ChatDoctor/chatdoctor5k.json MindMap/data/chatdoctor5k/train.txt jobs/diagnoses
task: graph_classification
model: google/bert_uncased_L-2_H-128_A-2
data:
  root: diagnoses
  train: messages.jsonl
  split: {test: 0.6}
  max_length: 96
train: {epochs: 25, batch_size: 16, micro_batch: 16, lr: 1e-3}
stages:
  vectors:
    task: link_prediction
    model: transe
    weights: random
    data: {train: graph.tsv, columns: [head, relation, tail], split: {test: 0}}
    train: {epochs: 30, batch_size: 256, micro_batch: 128, lr: 1e-2}
  text:
    task: classification
  ernie:
    options: {fusion: ernie}
    data: {graph: "@vectors"}
  knowbert:
    options: {fusion: knowbert}
    data: {graph: "@vectors"}
  kbert:
    options: {fusion: kbert, triples: 4}
    data: {graph: "@vectors"}
  paths:
    task: graph_qa
    data: {graph: "@vectors"}
    train: {epochs: 3, lr: 3e-4}
