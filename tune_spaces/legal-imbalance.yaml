# Nine in ten clauses are fair. Do class weights help with the rest, if each side gets its own search for a rate?
# Then: raytrain compare legal-imbalance --rows weighting --baseline none
job: ../jobs/legal-terms.yaml
metric: macro_f1
space:
  weighting:
    grid:
      none: {options.class_weights: null}
      balanced: {options.class_weights: balanced}
  train.lr: {loguniform: [2e-4, 2e-3]}
trials: 6
