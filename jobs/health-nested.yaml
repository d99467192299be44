# Find proteins, organisms and events that nest, such as a protein in the name of a mutant strain.
# Data: 20 documents of the BioNLP Shared Task 2011 on infectious diseases, for non-profit research. Beside this file:
#   git clone https://github.com/nlplab/brat
task: spans
model: google/bert_uncased_L-2_H-128_A-2
data:
  train: brat/example-data/corpora/BioNLP-ST_2011/BioNLP-ST_2011_ID
  split: {test: 0.25}
  max_length: 128
train: {steps: 300, batch_size: 8, lr: 1e-3}
