# Does continued pretraining on medical text help to find disease names?
# Then: raytrain compare health-adaptation --baseline general
job: ../jobs/health-adapt.yaml
metric: f1
space:
  start:
    grid:
      general: {stages.diseases.model: google/bert_uncased_L-2_H-128_A-2}
      adapted: {stages.diseases.model: "@adapt"}
seeds: [0, 1, 2]
