# What are pretrained weights worth in each domain? Each variant has its own metric and its own winner.
# Then: raytrain compare three-domains --baseline random
variants:
  health: {job: ../jobs/health-diseases.yaml}
  finance: {job: ../jobs/finance-sentiment.yaml}
  law: {job: ../jobs/legal-terms.yaml}
set: {train.epochs: 2}
space:
  weights: {grid: [random, pretrained]}
seeds: [0, 1]
