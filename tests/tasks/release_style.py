"""A task as a user of the first release wrote one: on `raytrain.Task` itself, with the documented members alone."""

import numpy as np
import torch
from torch.nn.functional import cross_entropy

import raytrain


class TopicOptions(raytrain.Section):
    smoothing: float = 0.0


class Topics(raytrain.Task):
    Options = TopicOptions
    head = "AutoModelForSequenceClassification"
    metrics = ("errors",)
    lower_is_better = frozenset({"errors"})

    def check(self, config):
        if len(self.labels) < 2:
            raise raytrain.InputError("There is only one topic.")

    def columns(self, reading, labelled):
        columns = {"text": raytrain.Column("data.text", ("text",))}
        if labelled:
            columns["topic"] = raytrain.Column("data.label", ("label",))
        return columns

    def parse(self, cells, labelled):
        return raytrain.Record(cells["text"], answer=cells["topic"] if labelled else None)

    def labels_in(self, record):
        return [record.answer]

    def encode(self, records):
        encoded = []
        for record in records:
            ids = self.tokenizer.pretrained(record.text)["input_ids"][: self.tokenizer.max_length]
            example = {"input_ids": np.array(ids, dtype=np.int32)}
            if record.answer is not None:
                example["topic"] = np.array([self.labels.index(record.answer)], dtype=np.int32)
            encoded.append(raytrain.Encoded(record, [example]))
        return encoded

    def head_config(self):
        return {"id2label": dict(enumerate(self.labels)), "label2id": {name: n for n, name in enumerate(self.labels)}}

    def collate(self, examples, rng):
        topics = torch.tensor([int(example["topic"][0]) for example in examples])
        return raytrain.Batch(self.inputs(examples), {"topics": topics}, len(examples))

    def loss(self, model, batch):
        logits = model(**batch.inputs).logits
        return cross_entropy(logits, batch.answers["topics"], reduction="sum", label_smoothing=self.options.smoothing)

    def decode(self, item, outputs):
        return {"topic": self.labels[int(outputs[0].argmax())]}

    def judge(self, item, outputs):
        return int(self.decode(item, outputs)["topic"] != item.record.answer)

    def score(self, outcomes):
        return raytrain.Scores({"errors": sum(outcomes) / len(outcomes)})


class TopicsWithLogits(Topics):
    def logits(self, model, batch):
        return model(**batch.inputs).logits.float()

    def row_losses(self, logits, batch):
        return cross_entropy(logits, batch.answers["topics"], reduction="none")


class TopicsWithInfer(Topics):
    def infer(self, model, examples):
        return list(model(**self.inputs(examples)).logits.numpy())
