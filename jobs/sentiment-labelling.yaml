# Have an instruction model label reviews, and train a small classifier on those labels alone.
# Data: SST-2 (Socher et al., 2013). The labels of train are never read. To ask a server in place of a local model:
#   stages.pool.label.model=null stages.pool.label.url=http://127.0.0.1:8000/v1 stages.pool.label.served_model=NAME
task: classification
model: google/bert_uncased_L-2_H-128_A-2
data: {root: "https://raw.githubusercontent.com/TaoCesc/binary_cls/HEAD/data/SST-2", max_length: 64}
stages:
  pool:
    label:
      model: HuggingFaceTB/SmolLM2-135M-Instruct
      labels: [negative, positive]
      shots:
        - {text: "a dull , lifeless mess", answer: negative}
        - {text: "warm and very funny", answer: positive}
    data: {train: train.tsv, limit: 400}
  student:
    data: {train: "@pool", test: dev.tsv, labels: [negative, positive]}
    train: {epochs: 8, lr: 3e-4}
