"""What language models share: full blocks to train on, and loss and perplexity for each document."""

import math
from abc import abstractmethod
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from raytrain.data.records import Encoded, Example, Record
from raytrain.storage.location import digest
from raytrain.tasks.base import Batch, Scores, Task

# Logits at a time: their size, not the model's, is what fills the memory in evaluation.
_EVALUATION_TOKENS = 2048


class LanguageModel(Task):
    """Documents are scored one by one, in consecutive blocks. For training they are joined and cut into full ones."""

    metrics = ("loss", "perplexity")

    @abstractmethod
    def blocks(self, pieces: np.ndarray) -> list[Example]:
        """A run of pieces as examples."""

    @abstractmethod
    def join(self, examples: list[Example]) -> np.ndarray:
        """The pieces of several documents' examples as one run, with a separator between documents."""

    @abstractmethod
    def target_losses(self, model: Any, batch: Batch) -> torch.Tensor:
        """The loss of each target, row by row. `batch.answers["counts"]` says how many each row has."""

    def document(self, pieces: np.ndarray) -> np.ndarray:
        return pieces

    def evaluation_batch(self, examples: Sequence[Example]) -> Batch:
        return self.collate(examples, np.random.default_rng(0))

    def encode(self, records: Sequence[Record]) -> list[Encoded]:
        encoded = []
        for record, pieces in zip(records, self.tokenizer.ids([record.text for record in records]), strict=True):
            examples = self.blocks(self.document(pieces))
            examples = [example | {"opens": np.array([n == 0], dtype=np.int8)} for n, example in enumerate(examples)]
            encoded.append(Encoded(record, examples, len(pieces)))
        return encoded

    def pack(self, examples: list[Example]) -> list[Example]:
        return self.blocks(self.join(examples))

    def inputs(self, examples: Sequence[Example]) -> dict[str, torch.Tensor]:
        inputs = super().inputs(examples)
        if inputs["attention_mask"].all():
            del inputs["attention_mask"]  # with no mask, attention takes its fastest kernel
        return inputs

    def loss(self, model: Any, batch: Batch) -> torch.Tensor:
        return self.target_losses(model, batch).sum()

    def infer(self, model: Any, examples: Sequence[Example]) -> list[np.ndarray]:
        rows = max(1, _EVALUATION_TOKENS // len(examples[0]["input_ids"]))
        outputs = []
        for start in range(0, len(examples), rows):
            batch = self.evaluation_batch(examples[start : start + rows])
            losses = self.target_losses(model, batch.to(model.device)).cpu()
            outputs += [part.numpy() for part in losses.split(batch.answers["counts"].tolist())]
        return outputs

    def decode(self, item: Encoded, outputs: Sequence[np.ndarray]) -> dict[str, Any]:
        outcome = self.judge(item, outputs)
        return self.score([outcome]).metrics | {"tokens": outcome[1]}

    def judge(self, item: Encoded, outputs: Sequence[np.ndarray]) -> Any:
        losses = np.concatenate(outputs)
        return [float(losses.sum(dtype=np.float64)), len(losses)]

    def score(self, outcomes: Sequence[Any]) -> Scores:
        loss = sum(total for total, _ in outcomes) / max(sum(count for _, count in outcomes), 1)
        return Scores({"loss": loss, "perplexity": math.exp(min(loss, 700))})

    @property
    def scale(self) -> str:
        pieces = self.tokenizer.pretrained.get_vocab()
        return digest([self.head, pieces, self.tokenizer.ids(["The É, 12."])[0].tolist()])
