# Answer a research question with yes, no or maybe from the abstract's conclusion: a causal LM with LoRA, in two ways.
# Data: PubMedQA's labelled set (Jin, Dhingra, Liu, Cohen and Lu, 2019; MIT).
model: distilbert/distilgpt2
lora: {rank: 8}
data:
  root: https://raw.githubusercontent.com/pubmedqa/pubmedqa/HEAD/data
  train: ori_pqal.json
  text: QUESTION
  text_pair: LONG_ANSWER
  label: final_decision
  split: {test: 0.25}
  max_length: 128
train: {epochs: 1, batch_size: 8, micro_batch: 4, lr: 1e-3}
stages:
  written:
    task: completion
    options: {template: "{text_pair}\nQuestion: {text}\nAnswer:", max_new_tokens: 2}
  chosen:
    task: prompted
    options: {template: "{text_pair}\nQuestion: {text}\nAnswer:"}
