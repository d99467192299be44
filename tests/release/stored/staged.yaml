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
    "lr": 0.01
  },
  "stages": {
    "texts": {
      "corpus": {}
    },
    "teacher": {},
    "student": {
      "distill": {
        "teacher": "@teacher"
      }
    },
    "small": {
      "export": {
        "max_drop": 1,
        "int8": false
      }
    }
  }
}
