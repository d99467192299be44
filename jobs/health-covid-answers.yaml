# Answer questions from COVID-19 papers: first learn the task on general text, then the domain.
# Data: half of SQuAD 2.0's dev set (Rajpurkar, Jia and Liang, 2018; CC BY-SA 4.0), and COVID-QA (deepset, 2020;
# Apache-2.0). With a GPU: model=google-bert/bert-base-cased train.lr=3e-5, and SQuAD's train-v2.0.json
task: question_answering
model: google/bert_uncased_L-2_H-128_A-2
data:
  split: {dev: 0.1, test: 0.1, group: context}
  max_length: 256
train: {epochs: 2, lr: 5e-4, micro_batch: 16}
stages:
  general:
    data:
      root: https://raw.githubusercontent.com/chrischute/squad/HEAD/data
      train: dev-v2.0.json
  covid:
    model: "@general"
    options: {empty_windows: 1, max_answer_length: 64}
    data:
      root: https://raw.githubusercontent.com/deepset-ai/COVID-QA/HEAD/data/question-answering
      train: 200423_covidQA.json
