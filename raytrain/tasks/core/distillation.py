"""What a student minimises: its distance from a teacher, and its loss on the gold answers."""

import dataclasses
from collections.abc import Sequence
from typing import Any, ClassVar, Self

import numpy as np
import torch
from torch.nn.functional import normalize

from raytrain.config.job import Distill
from raytrain.data.records import Encoded, Example, Record
from raytrain.errors import InputError
from raytrain.tasks.core.batch import Batch
from raytrain.tasks.core.task import Task


class Distillation:
    """An `Objective`. Examples bring the teacher's lesson as `soft`, unless a teacher is here to be asked."""

    losses: ClassVar[tuple[str, ...]] = ("cross_entropy", "mse")

    def __init__(self, task: Task, settings: Distill) -> None:
        self._task, self._settings = task, settings
        self._teacher: Any = None
        self._columns: torch.Tensor | None = None

    def learning_from(self, columns: Sequence[int], teacher: Any = None) -> Self:
        """`columns` is from `match_outputs`; with none, the two have the same outputs."""
        self._teacher, self._columns = teacher, torch.tensor(columns) if columns else None
        return self

    def check(self, name: str) -> None:
        has_rows = self._task.learns_from_rows and type(self._task).logits is not Task.logits
        if not has_rows and type(self) is Distillation:
            raise InputError(f"The {name} task cannot be distilled: it has no `logits` that a student can follow.")
        if self._settings.hidden and not (has_rows and self._task.has_one_stream):
            raise InputError(f"distill.hidden cannot be used with the {name} task.")
        if self._settings.loss not in self.losses:
            raise InputError(f"distill.loss: {self._settings.loss} cannot be used with the {name} task.")

    def question(self, record: Record) -> Record:
        return record.unlabelled()

    def lessons(self, item: Encoded, teacher: Task, question: Encoded, outputs: Sequence[Any]) -> list[np.ndarray]:
        """For each example of the student's. The two tokenize for themselves, and meet at the text or at each word."""
        rows = torch.from_numpy(teacher.rows_of(question, outputs))
        rows = rows if self._columns is None else in_students_order(rows, self._columns)
        return [part.flatten().numpy() for part in rows.split([self._task.rows_in(each) for each in item.examples])]

    def soft(self, examples: Sequence[Example]) -> np.ndarray:
        """The lessons of a micro-batch, in the order of its logits."""
        return np.concatenate([example["soft"] for example in examples])

    def collate(self, examples: Sequence[Example], rng: np.random.Generator) -> Batch:
        batch = self._task.collate(examples, rng)
        if "gold" not in examples[0]:  # a language model: every text has its answers
            return batch
        rows = [self._task.rows_in(example) for example in examples]
        added = {"gold": np.repeat([float(example["gold"][0]) for example in examples], rows).astype(np.float32)}
        if self._teacher is None:
            added["soft"] = self.soft(examples)
        return Batch(batch.inputs, batch.answers | {k: torch.from_numpy(v) for k, v in added.items()}, sum(rows))

    def loss(self, model: Any, batch: Batch) -> torch.Tensor:
        settings = self._settings
        logits, states = self._forward(model, batch)
        wanted_states: Sequence[torch.Tensor] = ()
        if self._teacher is None:
            wanted = batch.answers["soft"].view(logits.shape)
        else:
            if self._teacher.device != logits.device:
                self._teacher.to(logits.device)
            with torch.no_grad():
                wanted, wanted_states = self._forward(self._teacher, batch)
            wanted = wanted if self._columns is None else in_students_order(wanted, self._columns)
        if settings.loss == "mse":
            soft = (logits - wanted).square().mean(dim=1)
        else:
            soft = self._task.soft_losses(logits, wanted, settings.temperature)
        share = settings.gold * batch.answers.get("gold", 1.0)
        total: torch.Tensor = ((1 - share) * soft + share * self._task.row_losses(logits, batch)).sum()
        if settings.hidden:
            distances = hidden_distances(states, wanted_states, batch.inputs.get("attention_mask"))
            total = total + settings.hidden * distances.mean() * len(logits)
        return total

    def _forward(self, model: Any, batch: Batch) -> tuple[torch.Tensor, Sequence[torch.Tensor]]:
        if not self._settings.hidden:
            return self._task.logits(model, batch), ()
        states: list[torch.Tensor] = []
        asking: dict[str, Any] = batch.inputs | {"output_hidden_states": True}
        with model.register_forward_hook(lambda _module, _inputs, output: states.extend(output.hidden_states)):
            return self._task.logits(model, dataclasses.replace(batch, inputs=asking)), states


def in_students_order(logits: torch.Tensor, columns: torch.Tensor) -> torch.Tensor:
    """Outputs of the teacher that share a column are pooled, and those of column -1 are dropped.

    `columns` is on the host, so that no size has to be read back from a GPU.
    """
    counts = columns[columns >= 0].bincount().tolist()
    order = columns.argsort(stable=True)[len(columns) - sum(counts) :]
    ordered = logits[:, order.to(logits.device, non_blocking=True)]
    if max(counts) == 1:
        return ordered
    return torch.stack([part.contiguous().logsumexp(dim=1) for part in ordered.split(counts, dim=1)], dim=1)


def hidden_distances(
    student: Sequence[torch.Tensor], teacher: Sequence[torch.Tensor], mask: torch.Tensor | None
) -> torch.Tensor:
    """For each example, how far the cosines between its tokens' states are from the teacher's, at evenly paired layers.

    Cosines need no projection between the two widths, so there is nothing more to learn, save or throw away.
    """
    mask = torch.ones(student[0].shape[:2], device=student[0].device) if mask is None else mask.float()
    pairs, depth = mask[:, :, None] * mask[:, None, :], len(student) - 1

    def cosines(states: torch.Tensor) -> torch.Tensor:
        directions = normalize(states.float(), dim=2)
        return (directions @ directions.mT).float()

    errors = [
        (cosines(student[layer]) - cosines(teacher[round(layer * (len(teacher) - 1) / depth)])).square()
        for layer in range(1, depth + 1)
    ]
    return (torch.stack(errors).mean(dim=0) * pairs).sum(dim=(1, 2)) / pairs.sum(dim=(1, 2))
