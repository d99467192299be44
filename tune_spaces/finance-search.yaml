# Search three settings of the intent classifier at once, and stop the weak trials early.
job: ../jobs/finance-intents.yaml
metric: accuracy
set: {train.eval_every: 113}   # a tenth of the run, so that scheduler=null evaluates at the same steps
space:
  train.lr: {loguniform: [1e-4, 5e-3]}
  train.warmup: {uniform: [0, 0.1]}
  config.hidden_dropout_prob: {uniform: [0, 0.3]}
trials: 12
scheduler: asha
