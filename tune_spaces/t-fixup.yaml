# Does T-Fixup do without the warm-up that the standard model needs?
# Then: raytrain compare t-fixup
job: ../jobs/small-from-nothing.yaml
metric: loss
space:
  stages.pretrain.init: {grid: [default, t-fixup]}
  stages.pretrain.train.warmup: {grid: [0.2, 0]}
