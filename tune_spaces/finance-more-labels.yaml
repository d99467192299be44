# Would more labels help? Each sample is part of the next, and every trial makes the same number of steps.
# Then: raytrain compare finance-more-labels --rows data.limit
job: ../jobs/finance-intents.yaml
metric: accuracy
set: {train.steps: 900, train.eval_every: 150}
space:
  data.limit: {grid: [500, 1000, 2000, 4000, 8000]}
