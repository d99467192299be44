# Adapt a retriever to papers that have no questions: train a writer, have it ask about the papers, and learn its pairs.
# Data: half of SQuAD 2.0's dev set (Rajpurkar, Jia and Liang, 2018; CC BY-SA 4.0), and the papers of COVID-QA
# (deepset, 2020; Apache-2.0), whose own questions are not read. With a GPU: stages.writer.model=google/flan-t5-base
stages:
  writer:
    task: question_generation
    model: google/flan-t5-small
    options: {max_new_tokens: 32, num_beams: 1}
    data:
      root: https://raw.githubusercontent.com/chrischute/squad/HEAD/data
      train: dev-v2.0.json
      bad_rows: skip  # the questions that have no answer
      split: {dev: 0.04, group: context}
      max_length: 192
    train: {epochs: 1, batch_size: 16, micro_batch: 8, lr: 3e-4, schedule: wsd}
  pairs:
    data:
      root: https://raw.githubusercontent.com/deepset-ai/COVID-QA/HEAD/data/question-answering
      train: 200423_covidQA.json
    questions:
      writer: "@writer"
      reader: distilbert/distilbert-base-cased-distilled-squad
  retriever:
    task: retrieval
    model: sentence-transformers/all-MiniLM-L6-v2
    data:
      train: "@pairs"
      split: {dev: 0.05, group: title}
      max_length: 256
    train: {epochs: 1, batch_size: 32, micro_batch: 16, lr: 3e-5}
