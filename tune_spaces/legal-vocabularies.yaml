# Does a legal vocabulary help: the general one, that with 500 words added, or one of its own?
# The second task is CLAUDETTE's unfair terms (Lippi et al., 2019). Both start from the same six pretrained models.
# Then: raytrain compare legal-vocabularies --rows vocabulary --columns variant --columns stages.pretrain.weights
job: ../jobs/legal-vocabulary.yaml
metric: macro_f1
variants:
  clauses: {}
  terms:
    stages.task.options: {class_weights: balanced}
    stages.task.data:
      root: https://raw.githubusercontent.com/HazyResearch/legalbench/a2037654/tasks/unfair_tos
      train: test.tsv
      dev: null
      test: null
      split: {dev: 0.15, test: 0.2}
space:
  vocabulary:
    grid:
      general: {stages.pretrain.model: google/bert_uncased_L-2_H-128_A-2}
      hybrid: {stages.words.vocabulary: {kind: extend, size: 500}}
      domain: {stages.words.vocabulary: {kind: wordpiece, size: 8000}}
  stages.pretrain.weights: {grid: [pretrained, random]}
seeds: [0, 1]
