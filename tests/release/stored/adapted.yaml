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
  "lora": {
    "rank": 2
  },
  "train": {
    "batch_size": 8,
    "lr": 0.01,
    "exact": true
  }
}
