# Does a legal vocabulary help: the general one, that with 500 words added, or one of its own?
# For the other downstream task, add: stage=terms
# Then: raytrain compare legal-vocabularies
job: ../jobs/legal-vocabulary.yaml
stage: clauses
metric: macro_f1
space:
  vocabulary:
    grid:
      general: {stages.pretrain.model: google/bert_uncased_L-2_H-128_A-2}
      hybrid: {stages.words.vocabulary: {kind: extend, size: 500}}
      domain: {stages.words.vocabulary: {kind: wordpiece, size: 8000}}
  stages.pretrain.weights: {grid: [pretrained, random]}
seeds: [0, 1]
