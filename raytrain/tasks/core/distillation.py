"""What a student minimises: its distance from a teacher, and its loss on the gold answers."""

import dataclasses
from collections.abc import Sequence
from typing import Any, ClassVar, Self

import numpy as np
import torch
from torch.nn.functional import kl_div, normalize

from raytrain.config.job import Distill
from raytrain.data.records import Encoded, Example, Record
from raytrain.errors import InputError
from raytrain.tasks.core import overrides
from raytrain.tasks.core.batch import Batch
from raytrain.tasks.core.capabilities import Auditable
from raytrain.tasks.core.task import Task

_CERTAIN = 1e4
"""Logits that are multiplied by this put all the probability on the likeliest answer."""


class DistillableTask(Task):
    """A task that says how it learns from a teacher. By default, the rows of its `logits` follow the teacher's."""

    @property
    def blank_answer(self) -> Any:
        """Any valid answer, which stands in for that of an unlabelled text.

        With one, the teacher's outputs are computed once and stored, and the two may have different tokenizers. With
        None, as for a language model, the teacher is run on the student's batch at each step.
        """
        return None

    def distillation(self, settings: Distill) -> "Distillation":
        """Return the objective that the student trains on."""
        return Distillation(self, settings)

    def soft_losses(self, logits: torch.Tensor, teacher: torch.Tensor, temperature: float) -> torch.Tensor:
        """Return how far each row of logits is from the teacher's."""
        return kl_losses(logits, teacher, temperature)

    def rows_in(self, example: Example) -> int:
        """Return the number of rows that `logits` has for this example."""
        return 1

    def rows_of(self, item: Encoded, outputs: Sequence[Any]) -> np.ndarray:
        """Arrange a record's outputs from `infer` in rows that do not depend on the tokenizer."""
        return np.stack(outputs)


class Distillation:
    """The `Objective` of a student. Examples bring their soft targets as `soft`, unless the teacher itself is here."""

    losses: ClassVar[tuple[str, ...]] = ("cross_entropy", "mse")
    """The values of `distill.loss` that it supports."""
    supports_hidden: ClassVar[bool] = True
    """Whether it supports `distill.hidden`."""

    def __init__(self, task: Task, settings: Distill) -> None:
        self._task = task
        self._settings = settings
        self._teacher: Any = None
        self._columns: torch.Tensor | None = None

    def learning_from(self, columns: Sequence[int], teacher: Any = None) -> Self:
        """Set the student's column for each of the teacher's outputs, and the teacher's model if it runs at each step.

        `columns` comes from `match_outputs`. It is empty if the two have the same outputs.
        """
        self._teacher = teacher
        self._columns = torch.tensor(columns) if columns else None
        return self

    def check(self, name: str) -> None:
        """Raise `InputError` if the task, which the job calls `name`, cannot be distilled with these settings."""
        task = self._task
        if task.properties.why_no_student:
            raise InputError(task.properties.why_no_student)
        if not (isinstance(task, DistillableTask) or overrides.adds_logits(task)):
            raise InputError(f"The {name} task cannot be distilled: it has no `logits` that a student can follow.")
        if self._settings.hidden and not (self.supports_hidden and task.properties.one_state_per_token):
            raise InputError(f"distill.hidden cannot be used with the {name} task.")
        if self._settings.pseudo_labels and not isinstance(task, Auditable):
            raise InputError(f"distill.pseudo_labels is for labels and entities, and not for the {name} task.")
        if self._settings.loss not in self.losses:
            raise InputError(f"distill.loss: {self._settings.loss} cannot be used with the {name} task.")

    def teacher_input(self, record: Record) -> Record:
        """Return the record as the teacher is to read it."""
        return record.unlabelled()

    def soft_targets(
        self, item: Encoded, teacher: Task, teacher_item: Encoded, outputs: Sequence[Any]
    ) -> list[np.ndarray]:
        """Return the flat soft targets for each of the student's examples, from the teacher's outputs.

        The two may use different tokenizers, so their outputs are compared for each text or each word.
        """
        rows = self._teacher_rows(teacher, teacher_item, outputs)
        return [part.flatten().numpy() for part in rows.split(self._row_counts(item.examples))]

    def collate_soft_targets(self, examples: Sequence[Example]) -> np.ndarray:
        """Join the soft targets of a micro-batch, in the order of its logits."""
        return np.concatenate([example["soft"] for example in examples])

    def collate(self, examples: Sequence[Example], rng: np.random.Generator) -> Batch:
        batch = self._task.collate(examples, rng)
        if "gold" not in examples[0]:  # the task has no blank answer, so every example has a real one
            return batch
        rows = self._row_counts(examples)
        has_gold = np.repeat([float(example["gold"][0]) for example in examples], rows).astype(np.float32)
        answers = batch.answers | {"gold": torch.from_numpy(has_gold)}
        if self._teacher is None:
            answers["soft"] = torch.from_numpy(self.collate_soft_targets(examples))
        return Batch(batch.inputs, answers, sum(rows))

    def loss(self, model: Any, batch: Batch) -> torch.Tensor:
        settings = self._settings
        logits, states = self._forward(model, batch)
        teacher_states: Sequence[torch.Tensor] = ()
        if self._teacher is None:
            teacher_logits = batch.answers["soft"].view(logits.shape)
        else:
            if self._teacher.device != logits.device:
                self._teacher.to(logits.device)
            with torch.no_grad():
                teacher_logits, teacher_states = self._forward(self._teacher, batch)
            teacher_logits = self._in_students_order(teacher_logits)
        soft = self._soft_losses(logits, teacher_logits)
        share = settings.gold * batch.answers.get("gold", 1.0)
        total: torch.Tensor = ((1 - share) * soft + share * self._task.row_losses(logits, batch)).sum()
        if settings.pseudo_labels:
            hard = self._soft_losses_at(logits, teacher_logits * _CERTAIN, temperature=1)
            total = total + ((settings.gold - share) * (hard - soft)).sum()
        if settings.hidden:
            distances = hidden_distances(states, teacher_states, batch.inputs.get("attention_mask"))
            total = total + settings.hidden * distances.mean() * len(logits)
        return total

    def _forward(self, model: Any, batch: Batch) -> tuple[torch.Tensor, Sequence[torch.Tensor]]:
        """Return the logits and, if `distill.hidden` needs them, the hidden states."""
        if not self._settings.hidden:
            return self._task.logits(model, batch), ()
        states: list[torch.Tensor] = []
        inputs: dict[str, Any] = batch.inputs | {"output_hidden_states": True}
        with model.register_forward_hook(lambda _module, _inputs, output: states.extend(output.hidden_states)):
            return self._task.logits(model, dataclasses.replace(batch, inputs=inputs)), states

    def _soft_losses(self, logits: torch.Tensor, teacher: torch.Tensor) -> torch.Tensor:
        if self._settings.loss == "mse":
            return (logits - teacher).square().mean(dim=1)
        return self._soft_losses_at(logits, teacher, self._settings.temperature)

    def _soft_losses_at(self, logits: torch.Tensor, teacher: torch.Tensor, temperature: float) -> torch.Tensor:
        if isinstance(self._task, DistillableTask):
            return self._task.soft_losses(logits, teacher, temperature)
        return kl_losses(logits, teacher, temperature)

    def _row_counts(self, examples: Sequence[Example]) -> list[int]:
        if isinstance(self._task, DistillableTask):
            return [self._task.rows_in(example) for example in examples]
        return [1] * len(examples)

    def _teacher_rows(self, teacher: Task, item: Encoded, outputs: Sequence[Any]) -> torch.Tensor:
        rows = teacher.rows_of(item, outputs) if isinstance(teacher, DistillableTask) else np.stack(outputs)
        return self._in_students_order(torch.from_numpy(rows))

    def _in_students_order(self, logits: torch.Tensor) -> torch.Tensor:
        return logits if self._columns is None else in_students_order(logits, self._columns)


def distillation_for(task: Task, settings: Distill) -> Distillation:
    """Return the objective of any task as a student. Its `check` says whether the task can be one."""
    return task.distillation(settings) if isinstance(task, DistillableTask) else Distillation(task, settings)


def has_blank_answer(task: Task) -> bool:
    """Return whether the task can learn from unlabelled texts, and from a teacher's stored outputs."""
    return isinstance(task, DistillableTask) and task.blank_answer is not None


def kl_losses(logits: torch.Tensor, teacher: torch.Tensor, temperature: float) -> torch.Tensor:
    """Return each row's KL divergence from the teacher, scaled so that its gradient suits any temperature."""
    student_logs = (logits / temperature).log_softmax(dim=1)
    teacher_logs = (teacher / temperature).log_softmax(dim=1)
    return kl_div(student_logs, teacher_logs, reduction="none", log_target=True).sum(dim=1) * temperature**2


def in_students_order(logits: torch.Tensor, columns: torch.Tensor) -> torch.Tensor:
    """Reorder a teacher's logits. Outputs that share a column are pooled, and those of -1 are dropped.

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
    """Return, for each example, how far the cosines between its tokens' states are from the teacher's.

    The layers of the two are paired evenly. Cosines need no projection between the two widths, so there is nothing more
    to learn, save or throw away.
    """
    mask = torch.ones(student[0].shape[:2], device=student[0].device) if mask is None else mask.float()
    pairs = mask[:, :, None] * mask[:, None, :]
    depth = len(student) - 1

    def cosines(states: torch.Tensor) -> torch.Tensor:
        directions = normalize(states.float(), dim=2)
        return (directions @ directions.mT).float()

    errors = [
        (cosines(student[layer]) - cosines(teacher[round(layer * (len(teacher) - 1) / depth)])).square()
        for layer in range(1, depth + 1)
    ]
    return (torch.stack(errors).mean(dim=0) * pairs).sum(dim=(1, 2)) / pairs.sum(dim=(1, 2))
