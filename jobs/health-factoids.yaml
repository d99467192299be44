# Give up to five answers to a question, and score them as BioASQ does. BioASQ's own files need an account, so this reads
# COVID-QA (deepset, 2020; Apache-2.0). For BioASQ: data.root=FOLDER data.train=training.json data.format=null
task: factoid
model: distilbert/distilbert-base-cased-distilled-squad
options: {best_windows: 2}
data:
  root: https://raw.githubusercontent.com/deepset-ai/COVID-QA/HEAD/data/question-answering
  train: 200423_covidQA.json
  format: squad
  split: {test: 0.1, group: context}
  limit: 100
  max_length: 192
train: {epochs: 1, batch_size: 8, micro_batch: 8, lr: 3e-5}
