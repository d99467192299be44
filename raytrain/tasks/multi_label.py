"""Any number of labels for a text or a pair of texts."""

import ast
from collections.abc import Sequence
from typing import Any

import numpy as np
import regex
import torch
from pydantic import Field
from scipy.special import expit
from torch.nn.functional import binary_cross_entropy_with_logits

from raytrain.config.section import Section
from raytrain.data.records import BadRow, Encoded, Example, Record, as_text
from raytrain.errors import InputError
from raytrain.tasks.base import Scores, label_config
from raytrain.tasks.batch import Batch
from raytrain.tasks.counting import Counts
from raytrain.tasks.sequence import SequenceTask, flag_truncation


class MultiLabelOptions(Section):
    threshold: float = Field(default=0.5, gt=0, lt=1)
    """The probability from which a label is given."""
    separators: str = Field(default=",;|", min_length=1)
    """Each of these characters separates labels that share a cell."""


class MultiLabel(SequenceTask):
    Options = MultiLabelOptions
    function = "sigmoid"
    metrics = ("micro_f1", "macro_f1", "accuracy", "loss")
    scoring = "accuracy is the share of records whose whole set of labels is right"
    answer_names = ("labels", "label")
    answer_required = False  # a record with no labels often has no key either

    def parse_answer(self, cell: Any) -> list[str]:
        if isinstance(cell, str) and regex.fullmatch(r"\s*\[.*\]\s*", cell):
            try:
                cell = [str(label) for label in ast.literal_eval(cell.strip())]  # as a data frame writes a list
            except (ValueError, SyntaxError, TypeError):
                raise BadRow("the labels are in brackets but are not a list of quoted names") from None
        if not isinstance(cell, list):
            cell = regex.split(f"[{regex.escape(self.options.separators)}]", as_text(cell, "label", required=False))
        return sorted({as_text(label, "label", required=False).strip() for label in cell} - {""})

    def labels_in(self, record: Record) -> list[str]:
        return list(record.answer)

    def check(self, config: Any) -> None:
        if not self.labels:
            raise InputError("No record has a label. Name the column that holds them in data.label.")

    def encode_answer(self, answer: list[str]) -> np.ndarray:
        return np.flatnonzero(np.isin(self.labels, answer)).astype(np.int32)

    def head_config(self) -> dict[str, Any]:
        return label_config(self.labels) | {"problem_type": "multi_label_classification"}

    def collate(self, examples: Sequence[Example], rng: np.random.Generator) -> Batch:
        labels = torch.from_numpy(np.stack([self._indicator(example) for example in examples]))
        return Batch(self.inputs(examples), {"labels": labels}, len(labels))

    def row_losses(self, logits: torch.Tensor, batch: Batch) -> torch.Tensor:
        return binary_cross_entropy_with_logits(logits, batch.answers["labels"], reduction="none").mean(dim=1)

    def soft_losses(self, logits: torch.Tensor, teacher: torch.Tensor, temperature: float) -> torch.Tensor:
        """Each label is a choice of two."""
        ours, theirs = (torch.stack([each, torch.zeros_like(each)], dim=1) for each in (logits, teacher))
        return super().soft_losses(ours, theirs, temperature).mean(dim=1)

    @property
    def blank_answer(self) -> list[str]:
        return []

    def decode(self, item: Encoded, outputs: Sequence[np.ndarray]) -> dict[str, Any]:
        chances = expit(outputs[0])
        given = [index for index in np.argsort(-chances, kind="stable") if chances[index] >= self.options.threshold]
        labels, scores = [self.labels[index] for index in given], [float(chances[index]) for index in given]
        return {"labels": labels, "scores": scores} | flag_truncation(item)

    def judge(self, item: Encoded, outputs: Sequence[np.ndarray]) -> Any:
        losses = np.logaddexp(0, outputs[0]) - outputs[0] * self._indicator(item.examples[0])
        return [item.record.answer, sorted(self.decode(item, outputs)["labels"]), float(losses.mean())]

    def score(self, outcomes: Sequence[Any]) -> Scores:
        counts = Counts()
        for gold, predicted, _ in outcomes:
            counts.add(gold, predicted, set(gold) & set(predicted))
        metrics = {
            "micro_f1": counts.micro()["f1"],
            "macro_f1": counts.macro_f1(),
            "accuracy": sum(gold == predicted for gold, predicted, _ in outcomes) / len(outcomes),
            "loss": sum(loss for _, _, loss in outcomes) / len(outcomes),
        }
        return Scores(metrics, counts.per_label())

    def _indicator(self, example: Example) -> np.ndarray:
        indicator = np.zeros(len(self.labels), dtype=np.float32)
        indicator[example["labels"]] = 1
        return indicator
