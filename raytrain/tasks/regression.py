"""A number for a text or a pair of texts."""

import re
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from raytrain.config.data import ReadOptions
from raytrain.data.records import BadRow, Column, Encoded, Example, as_text
from raytrain.tasks.core.batch import Batch
from raytrain.tasks.core.class_labels import holding
from raytrain.tasks.core.sequence import SequenceOptions, SequenceTask
from raytrain.tasks.core.task import Scores, label_config

_NUMBER = re.compile(r"[-+]?(\d++\.?\d*|\.\d+)(e[-+]?\d+)?", re.IGNORECASE)
_LARGEST = 1e15  # its square must fit in float32


class NumberOutcome(NamedTuple):
    """The outcome of one record. It is stored as a list."""

    gold: float
    predicted: float


class Regression(SequenceTask):
    """Predicts a number, by squared error. A record's `answer` is its number."""

    options: SequenceOptions
    metrics = ("pearson", "spearman", "mse", "mae", "loss")
    answer_names = ("target", "label", "score")
    default_pooling = "mean"

    def columns(self, reading: ReadOptions, labelled: bool) -> dict[str, Column]:
        return holding(super().columns(reading, labelled), "number")

    def parse_answer(self, cell: Any) -> float:
        text = as_text(cell, "target").strip().replace("\N{MINUS SIGN}", "-")
        if not _NUMBER.fullmatch(text):
            if re.fullmatch(r"\W{0,3}\d[\d\W]{0,20}", text):
                raise BadRow(f"the target {text!r} is not a plain number; use a decimal point and no other signs")
            raise BadRow("the target is not a number")
        if abs(float(text)) > _LARGEST:
            raise BadRow(f"the target is larger than {_LARGEST:.0e}")
        return float(text)

    def encode_answer(self, answer: float) -> np.ndarray:
        return np.array([answer], dtype=np.float32)

    def head_config(self) -> dict[str, Any]:
        return label_config(["value"]) | {"problem_type": "regression"}

    def collate(self, examples: Sequence[Example], rng: np.random.Generator) -> Batch:
        values = torch.from_numpy(np.concatenate([example["labels"] for example in examples]))
        return self.batch(examples, rng, {"labels": values}, len(examples))

    def row_losses(self, logits: torch.Tensor, batch: Batch) -> torch.Tensor:
        return (logits[:, 0] - batch.answers["labels"]).square()

    def soft_losses(self, logits: torch.Tensor, teacher: torch.Tensor, temperature: float) -> torch.Tensor:
        return (logits - teacher)[:, 0].square()

    @property
    def blank_answer(self) -> float:
        return 0.0

    def decode(self, item: Encoded, outputs: Sequence[np.ndarray]) -> dict[str, Any]:
        return {"value": float(self.pooled(outputs)[0])} | self.extra_fields(item, outputs, 0)

    def judge(self, item: Encoded, outputs: Sequence[np.ndarray]) -> Any:
        return list(NumberOutcome(item.record.answer, self.decode(item, outputs)["value"]))

    def score(self, outcomes: Sequence[Any]) -> Scores:
        from scipy.stats import rankdata

        gold, predicted = np.array(outcomes, dtype=np.float64).T  # the fields of NumberOutcome
        mse = float(np.square(gold - predicted).mean())
        return Scores(
            {
                "pearson": _correlation(gold, predicted),
                "spearman": _correlation(rankdata(gold), rankdata(predicted)),
                "mse": mse,
                "mae": float(np.abs(gold - predicted).mean()),
                "loss": mse,
            }
        )


def _correlation(first: np.ndarray, second: np.ndarray) -> float:
    """Return Pearson's correlation, or 0 if either side is constant."""
    return 0.0 if np.ptp(first) == 0 or np.ptp(second) == 0 else float(np.corrcoef(first, second)[0, 1])
