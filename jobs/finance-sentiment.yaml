# Tell whether a line of financial news is good, bad or neither for an investor.
# Data: a copy of the Financial PhraseBank (Malo, Sinha, Takala, Korhonen and Wallenius, 2013).
# Its licence is CC BY-NC-SA 3.0, which rules out commercial use.
task: classification
options: {class_weights: balanced}
model: google/bert_uncased_L-2_H-128_A-2
data:
  root: https://raw.githubusercontent.com/Hugoverissimo21/finphrasebank-sentiment/HEAD/data/FinancialPhraseBank-v1.0
  train: Sentences_50Agree.txt
  encoding: latin-1
  separator: "@"
  columns: [text, label]
  split: {dev: 0.1, test: 0.1}
  max_length: 128
train: {epochs: 3, batch_size: 32, lr: 5e-4, metric: macro_f1}
