"""One label for a text or a pair of texts."""

import functools
from collections.abc import Sequence
from typing import Any, ClassVar, Literal, NamedTuple

import numpy as np
import torch
from pydantic import PositiveFloat
from scipy.special import log_softmax
from torch.nn.functional import cross_entropy

from raytrain.config.section import Section
from raytrain.config.validation import suggest
from raytrain.data.cells import parse_cell
from raytrain.data.records import BadRow, Encoded, Example, Record, as_text
from raytrain.errors import InputError
from raytrain.metrics.classification import Counts
from raytrain.tasks.core.batch import IGNORE, Batch
from raytrain.tasks.core.capabilities import NEVER, Auditable, Confusion, FisherLikelihoods, ReportsConfusions, Review
from raytrain.tasks.core.class_labels import ClassTask, labels_set_in
from raytrain.tasks.core.sequence import SequenceOptions
from raytrain.tasks.core.task import Scores, label_config

_NEGLIGIBLE = 1e-4


class ClassificationOptions(SequenceOptions):
    """How much each label weighs in the loss."""

    class_weights: Literal["balanced"] | dict[str | int, PositiveFloat] | None = None
    """`balanced` weighs each label inversely to its count in train. In a mapping, labels left out weigh 1."""


class ClassOutcome(NamedTuple):
    """The outcome of one record. It is stored as a list."""

    gold: str
    predicted: str
    loss: float | None
    """None if the model does not have the gold label."""


class Classification(ClassTask, ReportsConfusions, FisherLikelihoods, Auditable):
    """Gives one label to a text or a pair. A record's `answer` is its label."""

    Options: ClassVar[type[Section]] = ClassificationOptions
    options: ClassificationOptions
    function = "softmax"
    metrics = ("accuracy", "macro_f1", "matthews", "loss")
    answer_holds = "class"

    def parse_answer(self, cell: Any) -> str:
        cell = cell if self.data_rules == 1 else parse_cell(cell)
        if isinstance(cell, dict):
            labels = labels_set_in(cell)
            if len(labels) != 1:
                raise BadRow(
                    f"{len(labels)} labels are set; for any number of labels a text, set the task to multi_label"
                )
            cell = labels[0]
        if isinstance(cell, list):
            raise BadRow("the label is a list; for several labels a text, set the task to multi_label")
        return as_text(cell, "label").strip()

    def labels_in(self, record: Record) -> list[str]:
        return [record.answer]

    def check(self, config: Any) -> None:
        if len(self.labels) < 2:
            raise InputError("The data has only one label. Does data.label name the right column?")
        if isinstance(self.options.class_weights, dict):
            for label in map(str, self.options.class_weights):
                if label not in self.label_counts:
                    raise InputError(f"options.class_weights: no label is {label!r}.{suggest(label, self.labels)}")

    def encode_answer(self, answer: str) -> np.ndarray:
        return np.array([self._ids.get(answer, IGNORE)], dtype=np.int32)

    def head_config(self) -> dict[str, Any]:
        return label_config(self.labels) | {"problem_type": "single_label_classification"}

    def collate(self, examples: Sequence[Example], rng: np.random.Generator) -> Batch:
        labels = torch.tensor([int(example["labels"][0]) for example in examples])
        weights = self._weights[labels]
        return self.batch(examples, rng, {"labels": labels, "weights": weights}, float(weights.sum()))

    def row_losses(self, logits: torch.Tensor, batch: Batch) -> torch.Tensor:
        return cross_entropy(logits, batch.answers["labels"], reduction="none") * batch.answers["weights"]

    def likelihoods(self, model: Any, batch: Batch) -> list[tuple[float, torch.Tensor]]:
        logs = self.logits(model, batch)[0].log_softmax(dim=0)
        pairs = zip(logs.exp().tolist(), logs, strict=True)
        return [(probability, log) for probability, log in pairs if probability > _NEGLIGIBLE]

    @property
    def blank_answer(self) -> str:
        return self.labels[0] if self.labels else ""

    def decode(self, item: Encoded, outputs: Sequence[np.ndarray]) -> dict[str, Any]:
        logs = log_softmax(self.pooled(outputs))
        best = int(logs.argmax())
        score = float(np.exp(logs[best]))
        return {"label": self.labels[best], "score": score} | self.extra_fields(item, outputs, best)

    def judge(self, item: Encoded, outputs: Sequence[np.ndarray]) -> Any:
        gold = item.record.answer
        loss = -float(log_softmax(self.pooled(outputs))[self._ids[gold]]) if gold in self._ids else None
        return list(ClassOutcome(gold, self.decode(item, outputs)["label"], loss))

    def review(self, item: Encoded, outputs: Sequence[np.ndarray]) -> Review:
        gold, predicted, loss = self.judge(item, outputs)[:3]
        score = self.decode(item, outputs)["score"]
        claim = predicted, score, predicted == gold
        return Review(predicted, predicted != gold, [NEVER if loss is None else loss], score, [claim])

    def score(self, outcomes: Sequence[Any]) -> Scores:
        read = [ClassOutcome(*outcome) for outcome in outcomes]
        counts = Counts()
        counts.add(
            gold=[outcome.gold for outcome in read],
            predicted=[outcome.predicted for outcome in read],
            correct=[outcome.gold for outcome in read if outcome.gold == outcome.predicted],
        )
        metrics = {"accuracy": counts.micro()["recall"], "macro_f1": counts.macro_f1()}
        if self.data_rules > 1:
            metrics["matthews"] = counts.matthews()
        losses = [outcome.loss for outcome in read if outcome.loss is not None]
        if losses:
            metrics["loss"] = sum(losses) / len(losses)
        return Scores(metrics, counts.per_label())

    def confusions(self, outcomes: Sequence[Any]) -> list[Confusion]:
        return [(outcome.gold, outcome.predicted) for outcome in map(ClassOutcome._make, outcomes)]

    @functools.cached_property
    def _ids(self) -> dict[str, int]:
        return {label: index for index, label in enumerate(self.labels)}

    @functools.cached_property
    def _weights(self) -> torch.Tensor:
        if self.options.class_weights == "balanced":
            counts = torch.tensor(list(self.label_counts.values()), dtype=torch.float32)
            return counts.sum() / (counts.count_nonzero() * counts.clamp(min=1))
        chosen = {str(label): weight for label, weight in (self.options.class_weights or {}).items()}
        return torch.tensor([chosen.get(label, 1.0) for label in self.labels])
