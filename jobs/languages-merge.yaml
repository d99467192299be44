# Train a sentiment model for each of three languages, as three sites might, and merge them in three ways.
# Beside those stand their ensemble, and one model that is trained on all the data.
# Data: NusaX (Winata, Aji, Cahyawijaya et al., 2023; CC BY-SA 4.0).
task: classification
model: google/bert_uncased_L-2_H-128_A-2
data:
  root: https://raw.githubusercontent.com/IndoNLP/nusax/HEAD/datasets/sentiment
  max_length: 96
train: {epochs: 8, batch_size: 16, micro_batch: 8, lr: 3e-4, keep_best: false}
stages:
  english: {data: {train: english/train.csv, dev: english/test.csv}}
  indonesian: {data: {train: indonesian/train.csv, dev: indonesian/test.csv}}
  buginese: {data: {train: buginese/train.csv, dev: buginese/test.csv}}
  average: {merge: {models: &all ["@english", "@indonesian", "@buginese"]}}
  fisher: {merge: {models: *all, method: fisher}}
  regmean: {merge: {models: *all, method: regmean}}
  ensemble: {merge: {models: *all, method: ensemble}}
  joint:
    data:
      train: [english/train.csv, indonesian/train.csv, buginese/train.csv]
      dev: [english/test.csv, indonesian/test.csv, buginese/test.csv]
