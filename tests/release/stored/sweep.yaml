{
  "job": "two.yaml",
  "space": {
    "stages.tune.train.lr": {
      "grid": [
        0.01,
        0.003,
        0.001
      ]
    }
  }
}
