# One encoder-decoder names the sentiment of texts in Javanese and in Indonesian, beside one for Javanese alone.
# Data: NusaX (Winata, Aji, Cahyawijaya et al., 2023; CC BY-SA 4.0). Its languages have the same texts, so each takes
# another of its splits here.
task: multitask
model: google/bert_uncased_L-2_H-128_A-2
options:
  templates: {indonesian: "indonesian: {text}", javanese: "javanese: {text}"}
  max_new_tokens: 4
  num_beams: 1
  decoder_layers: 1
data:
  root: https://raw.githubusercontent.com/IndoNLP/nusax/HEAD/datasets/sentiment
  split: {test: 0.5}
  max_length: 96
train: {steps: 150, micro_batch: 32, lr: 1e-3}
stages:
  single:
    data:
      mix: {javanese: {train: javanese/test.csv, weight: 1}}
    train: {batch_size: 12}
  joint:
    data:
      mix:
        javanese: {train: javanese/test.csv, weight: 1}
        indonesian: {train: indonesian/train.csv, weight: 1}
    train: {batch_size: 24}
