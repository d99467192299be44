{
  "storage": "runs",
  "task": "classification",
  "model": "./base",
  "data": {
    "train": "data/train.jsonl",
    "dev": "data/dev.jsonl",
    "max_length": 24
  },
  "checkpoint": {
    "keep": 1
  },
  "train": {
    "batch_size": 8,
    "lr": 0.01,
    "steps": 6,
    "eval_every": 3,
    "keep_best": false
  },
  "stages": {
    "adapt": {
      "task": "mlm"
    },
    "tune": {
      "model": "@adapt"
    }
  }
}
