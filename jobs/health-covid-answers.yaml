# Answer questions from whole COVID-19 papers, starting from a reader that was trained on SQuAD.
# Data: COVID-QA (deepset, 2020; Apache-2.0). With a GPU: data.limit=null options.best_windows=null
task: question_answering
model: distilbert/distilbert-base-cased-distilled-squad
options: {best_windows: 3, empty_windows: 0, max_answer_length: 64}
data:
  root: https://raw.githubusercontent.com/deepset-ai/COVID-QA/HEAD/data/question-answering
  train: 200423_covidQA.json
  split: {test: 0.1, group: context}
  limit: 200
  max_length: 192
train: {epochs: 1, batch_size: 8, micro_batch: 8, lr: 3e-5}
