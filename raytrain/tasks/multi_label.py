"""Any number of labels for a text or a pair of texts."""

import ast
import dataclasses
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
import regex
import torch
from pydantic import Field
from scipy.special import expit
from torch.nn.functional import binary_cross_entropy_with_logits

from raytrain.data.cells import MAX_LIST_CHARACTERS, parse_cell
from raytrain.data.records import BadRow, Encoded, Example, Record, as_text
from raytrain.errors import InputError
from raytrain.metrics.classification import Counts
from raytrain.tasks.core.batch import Batch, multi_hot
from raytrain.tasks.core.capabilities import NEVER, Auditable, Review
from raytrain.tasks.core.class_labels import ClassTask, labels_set_in
from raytrain.tasks.core.sequence import SequenceOptions, flag_truncation
from raytrain.tasks.core.task import Scores, label_config

_LEAST_CLAIMED = 0.02
_SHARE = regex.compile(r"0?\.\d+|[01](\.0*)?|\d(\.\d+)?e-\d+")


class MultiLabelOptions(SequenceOptions):
    """How labels are read from a cell, and when one is predicted."""

    threshold: float = Field(default=0.5, gt=0, lt=1)
    """The probability from which a label is given."""
    separators: str = Field(default=",;|", min_length=1)
    """Each of these characters separates labels that share a cell."""


class LabelsOutcome(NamedTuple):
    """The outcome of one record. It is stored as a list."""

    gold: list[str]
    predicted: list[str]
    loss: float


class MultiLabel(ClassTask, Auditable):
    """Gives any number of labels to a text or a pair. A record's `answer` is its labels, sorted."""

    Options = MultiLabelOptions
    options: MultiLabelOptions
    function = "sigmoid"
    metrics = ("micro_f1", "macro_f1", "accuracy", "loss")
    properties = dataclasses.replace(
        ClassTask.properties, scoring="accuracy is the share of records whose whole set of labels is right"
    )
    answer_names = ("labels", "label")
    answer_required = False  # a record with no labels often has no key either
    answer_holds = "classes"

    def parse_answer(self, cell: Any) -> list[str]:
        cell = _list_by_the_first_rules(cell) if self.data_rules == 1 else parse_cell(cell)
        if isinstance(cell, dict):
            cell = labels_set_in(cell)
        if not isinstance(cell, list):
            text = as_text(cell, "label", required=False).strip()
            if text.startswith("[") and text.endswith("]") and (self.data_rules != 1 or "\n" not in text):
                raise BadRow("the labels are in brackets but are not a list of quoted names")
            cell = regex.split(f"[{regex.escape(self.options.separators)}]", text)
        labels = {as_text(label, "label", required=False).strip() for label in cell} - {""}
        if self.data_rules != 1 and _are_scores(labels):
            raise BadRow("the labels are scores between 0 and 1; make each of them 0 or 1")
        return sorted(labels)

    def labels_in(self, record: Record) -> list[str]:
        return list(record.answer)

    def check(self, config: Any) -> None:
        if not self.labels:
            raise InputError(
                "No record has a label. Name their column in data.label, or one for each in data.label_columns."
            )

    def encode_answer(self, answer: list[str]) -> np.ndarray:
        return np.flatnonzero(np.isin(self.labels, answer)).astype(np.int32)

    def head_config(self) -> dict[str, Any]:
        return label_config(self.labels) | {"problem_type": "multi_label_classification"}

    def collate(self, examples: Sequence[Example], rng: np.random.Generator) -> Batch:
        labels = torch.from_numpy(np.stack([multi_hot(example["labels"], len(self.labels)) for example in examples]))
        return self.batch(examples, rng, {"labels": labels}, len(labels))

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
        probabilities = expit(self.pooled(outputs))
        ranked = np.argsort(-probabilities, kind="stable")
        chosen = [index for index in ranked if probabilities[index] >= self.options.threshold]
        prediction: dict[str, Any] = {
            "labels": [self.labels[index] for index in chosen],
            "scores": [float(probabilities[index]) for index in chosen],
        }
        if self.reads_windows:
            prediction["passages"] = [self.passage(item, outputs, index) for index in chosen]
        return prediction | flag_truncation(item)

    def judge(self, item: Encoded, outputs: Sequence[np.ndarray]) -> Any:
        logits = self.pooled(outputs)
        losses = np.logaddexp(0, logits) - logits * multi_hot(item.examples[0]["labels"], len(self.labels))
        predicted = sorted(self.decode(item, outputs)["labels"])
        return list(LabelsOutcome(item.record.answer, predicted, float(losses.mean())))

    def review(self, item: Encoded, outputs: Sequence[np.ndarray]) -> Review:
        logits = self.pooled(outputs).astype(np.float64)
        given = multi_hot(item.examples[0]["labels"], len(self.labels)) > 0
        predicted = sorted(self.decode(item, outputs)["labels"])
        surprise = float((np.logaddexp(0, logits) - logits * given).max())
        claims = [
            (label, probability, has_it)
            for label, probability, has_it in zip(self.labels, expit(logits).tolist(), given.tolist(), strict=True)
            if probability >= _LEAST_CLAIMED
        ]
        is_disputed = predicted != item.record.answer
        confidence = -np.expm1(-surprise) if is_disputed else np.exp(-surprise)
        is_known = given.sum() == len(item.record.answer)
        return Review(predicted, is_disputed, [surprise if is_known else NEVER], float(confidence), claims)

    def score(self, outcomes: Sequence[Any]) -> Scores:
        read = [LabelsOutcome(*outcome) for outcome in outcomes]
        counts = Counts()
        for outcome in read:
            counts.add(outcome.gold, outcome.predicted, set(outcome.gold) & set(outcome.predicted))
        metrics = {
            "micro_f1": counts.micro()["f1"],
            "macro_f1": counts.macro_f1(),
            "accuracy": sum(outcome.gold == outcome.predicted for outcome in read) / len(read),
            "loss": sum(outcome.loss for outcome in read) / len(read),
        }
        return Scores(metrics, counts.per_label())


def _are_scores(labels: set[str]) -> bool:
    return len(labels) > 1 and all(map(_SHARE.fullmatch, labels)) and any(0 < float(label) < 1 for label in labels)


def _list_by_the_first_rules(cell: Any) -> Any:
    """Read a list as Python does, which joins the items of NumPy's `['a' 'b']` into one."""
    if isinstance(cell, str) and len(cell) <= MAX_LIST_CHARACTERS and regex.fullmatch(r"\[.*\]", cell.strip()):
        with suppress(ValueError, SyntaxError, TypeError, MemoryError, RecursionError):
            return [str(label) for label in ast.literal_eval(cell.strip())]
    return cell
