"""What language models share: blocks of a corpus to train on, and scores for each document."""

import math
import zlib
from abc import abstractmethod
from collections.abc import Sequence
from typing import Any, ClassVar

import numpy as np
import torch
from torch.nn.functional import cross_entropy

from raytrain.data.records import CorpusEncoding, Encoded, Example, Record
from raytrain.storage.location import digest
from raytrain.tasks.core.batch import Batch
from raytrain.tasks.core.capabilities import CorpusTask
from raytrain.tasks.core.distillation import DistillableTask
from raytrain.tasks.core.task import Scores
from raytrain.tasks.core.token_logits import token_loss

# Logits at a time: their size, not the model's, is what fills the memory in evaluation.
_EVALUATION_TOKENS = 2048

Rngs = Sequence[np.random.Generator]


class LanguageModel(CorpusTask, DistillableTask):
    """A task that predicts tokens. An example is a block without special tokens, which `batch` corrupts.

    Training blocks run across documents. A document is scored by itself, in consecutive blocks, and a block's
    corruption then follows from its content, so that every evaluation is the same test.
    """

    metrics: ClassVar[tuple[str, ...]] = ("loss", "perplexity")

    @abstractmethod
    def batch(self, examples: Sequence[Example], rngs: Rngs) -> Batch:
        """Make a batch whose answers have the flat `labels`, and in `counts` how many each row has."""

    @abstractmethod
    def logits(self, model: Any, batch: Batch) -> torch.Tensor: ...

    def corpus_encoding(self) -> CorpusEncoding | None:
        return self.tokenizer.spelling(framed=False)

    def window(self, max_length: int | None = None) -> tuple[int, int]:
        size = self.block_length
        if max_length:
            size -= self.tokenizer.max_length - max_length
        return size, size

    @property
    def block_length(self) -> int:
        """The most tokens in a block, before special tokens are added."""
        return self.tokenizer.max_content_length()

    def document(self, tokens: np.ndarray) -> np.ndarray:
        """Return a document's tokens as they are scored."""
        return tokens

    def encode(self, records: Sequence[Record]) -> list[Encoded]:
        size, stride = self.window()
        encoded = []
        for record, tokens in zip(records, self.tokenizer.encode([record.text for record in records]), strict=True):
            ids = self.document(tokens)
            starts = range(0, max(len(ids) - size + stride, 1), stride)
            encoded.append(Encoded(record, [{"input_ids": ids[start : start + size]} for start in starts], len(tokens)))
        return encoded

    def collate(self, examples: Sequence[Example], rng: np.random.Generator) -> Batch:
        return self.batch(examples, [rng] * len(examples))

    def inputs(self, examples: Sequence[Example]) -> dict[str, torch.Tensor]:
        inputs = super().inputs(examples)
        if inputs["attention_mask"].all():
            del inputs["attention_mask"]  # with no mask, attention takes its fastest kernel
        return inputs

    def row_losses(self, logits: torch.Tensor, batch: Batch) -> torch.Tensor:
        return cross_entropy(logits, batch.answers["labels"], reduction="none")

    def loss(self, model: Any, batch: Batch) -> torch.Tensor:
        return token_loss(self, model, batch)

    def metric_sums(self, model: Any, examples: Sequence[Example], rngs: Rngs) -> np.ndarray:
        """Return a row for each example, with a sum and a count for each of `metrics` but perplexity."""
        batch = self.batch(examples, rngs)
        on_device = batch.to(model.device)
        return sums_by_row(self.row_losses(self.logits(model, on_device), on_device), batch)

    def infer(self, model: Any, examples: Sequence[Example]) -> list[np.ndarray]:
        rows = max(1, _EVALUATION_TOKENS // (len(examples[0]["input_ids"]) + 1))
        rngs = [np.random.default_rng(zlib.crc32(example["input_ids"].tobytes())) for example in examples]
        parts = (slice(start, start + rows) for start in range(0, len(examples), rows))
        return [row for part in parts for row in self.metric_sums(model, examples[part], rngs[part])]

    def decode(self, item: Encoded, outputs: Sequence[np.ndarray]) -> dict[str, Any]:
        outcome = self.judge(item, outputs)
        _loss, tokens, *_ = outcome
        return self.score([outcome]).metrics | {"tokens": int(tokens)}

    def judge(self, item: Encoded, outputs: Sequence[np.ndarray]) -> Any:
        """Return the row of `metric_sums` for the whole document."""
        return np.sum(outputs, axis=0).tolist()

    def score(self, outcomes: Sequence[Any]) -> Scores:
        sums, counts = np.array(outcomes, dtype=float).sum(axis=0).reshape(-1, 2).T
        summed = [name for name in self.metrics if name != "perplexity"]
        found = dict(zip(summed, (sums / np.maximum(counts, 1)).tolist(), strict=True))
        found["perplexity"] = math.exp(min(found["loss"], 700))
        return Scores({name: found[name] for name in self.metrics})

    @property
    def scale(self) -> str:
        vocabulary = self.tokenizer.pretrained.get_vocab()
        test = self.options.model_dump(include={"mask_rate", "span_length", "detection_weight"})
        return digest([type(self).__name__, test, vocabulary, self.tokenizer.encode(["The É, 12."])[0].tolist()])


def answers_for(rows: Sequence[np.ndarray], chosen: Sequence[np.ndarray], width: int) -> dict[str, torch.Tensor]:
    """Return the answers for predicting the `chosen` positions of each row, once rows are padded to `width`."""
    answers = {
        "positions": np.concatenate([row * width + positions for row, positions in enumerate(chosen)]),
        "labels": np.concatenate([ids[positions] for ids, positions in zip(rows, chosen, strict=True)]),
        "counts": np.array([len(positions) for positions in chosen]),
    }
    return {name: torch.from_numpy(values).long() for name, values in answers.items()}


def sums_by_row(values: torch.Tensor, batch: Batch) -> np.ndarray:
    """Return the sum and the number of each row's values, given one value for each label."""
    parts = values.cpu().double().split(batch.answers["counts"].tolist())
    return np.array([[part.sum().item(), len(part)] for part in parts])
