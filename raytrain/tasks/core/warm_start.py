"""Starting from a model that already has a trained head. Each row of it follows its name, never its position."""

import copy
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import transformers

from raytrain.config.job import Job
from raytrain.config.validation import some
from raytrain.models import hf
from raytrain.models.head_rows import UNNAMED, Rows, output_layer, rows_by_name
from raytrain.tasks.core.task import Task, outputs_of

# What a head is for, in the words of a warning.
_TEXTS = "classifying texts"
_WORDS = "tagging words"
_NUMBER = "regression"
_CHOICES = "multiple choice"
_OWN = "this task"
_PURPOSES = {
    "ForSequenceClassification": _TEXTS,
    "ForTokenClassification": _WORDS,
    "ForMultipleChoice": _CHOICES,
    "ForQuestionAnswering": "question answering",
}
_DEFAULT_INIT_STD = 0.02


@dataclass(frozen=True)
class WarmStart:
    """A warm start says which stored rows each output of a job's head begins from."""

    model: str
    stored: list[str]
    """These are the names of the starting model's outputs."""
    wanted: list[str]
    """These are the names of the new model's outputs."""
    rows: Rows
    purpose: str | None
    """This says what the stored head is for. It is None if the config shows no head."""
    same_purpose: bool

    @classmethod
    def of(cls, job: Job, task: Task, config: Any) -> "WarmStart":
        """Match the rows from the starting model's config alone, so that a stage can be checked before it exists."""
        stored = [str(config.id2label.get(row, f"LABEL_{row}")) for row in range(config.num_labels)]
        architecture = (config.architectures or [""])[0]
        stored_purpose = _purpose_of(architecture, config.problem_type, len(stored))
        purpose = _purpose_of(task.head, task.head_config().get("problem_type"), len(outputs_of(task)))
        wanted = outputs_of(task) if "id2label" in task.head_config() else []
        # Where the head is the task's own, or of a class that transformers lacks, only its labels show it.
        is_named = bool(wanted) and not all(map(UNNAMED.fullmatch, stored))
        if stored_purpose is None and is_named and (purpose is None or not hasattr(transformers, architecture)):
            stored_purpose = purpose or _OWN
        same = stored_purpose in (None, purpose, _OWN)
        if job.distill and job.distill.teacher == job.model:
            stored = [job.distill.labels.get(name, name) or "" for name in stored]
        if purpose in (_NUMBER, _CHOICES):
            rows: Rows = [(0,) if same and (purpose == _CHOICES or len(stored) == 1) else ()]
        else:
            rows = rows_by_name(stored, wanted, tags=purpose == _WORDS) if same else [() for _ in wanted]
        if stored_purpose == _CHOICES:  # such a head has one output, whatever its config says
            stored = stored[:1]
        return cls(job.model, stored, wanted, rows, stored_purpose, same)

    @property
    def is_in_place(self) -> bool:
        """Return whether each row is already where it belongs."""
        return self.rows == [(row,) for row in range(len(self.stored))]

    def warnings(self) -> list[str]:
        """Return warnings about fresh and dropped rows. A mere change of order gives none."""
        if self.purpose is None or not self.rows:
            return []
        if not self.same_purpose:
            return [f"The head of {self.model} is for {self.purpose}, so this job starts with a fresh one."]
        if self.purpose in (_NUMBER, _CHOICES):
            return []
        kept = {row for rows in self.rows for row in rows}
        fresh = [name for name, rows in zip(self.wanted, self.rows, strict=True) if not rows]
        dropped = [name for row, name in enumerate(self.stored) if name and row not in kept]
        rename = "To keep a row under another name, give the model's rows the data's names in config.id2label."
        if not kept:
            return [
                f"None of the labels of {self.model} ({some(dropped)}) is one of the data's ({some(fresh)}), so this "
                f"job starts with a fresh head. {rename}"
            ]
        notes = []
        if any(UNNAMED.fullmatch(self.stored[row]) and self.stored[row] not in self.wanted for row in kept):
            notes.append("It has no names for them, so LABEL_0 is taken to be the data's 0, and so on.")
        if fresh:
            notes.append(f"These are new, and get fresh rows: {some(fresh)}.")
        if dropped:
            notes.append(f"These are not in the data, so the new model will not give them: {some(dropped)}.")
        if fresh and dropped:
            notes.append(rename)
        start = (
            f"The head of {self.model} keeps what it has learnt of {len(kept):,} of its {len(self.stored):,} labels."
        )
        return [" ".join([start, *notes])] if notes else []

    def faults_of_the_first_rules(self) -> list[str]:
        """Return a warning if the first release, which took any head of the right size as it was, mixes rows up."""
        if self.purpose is None or self.is_in_place or len(self.rows) != len(self.stored):
            return []
        return [f"It takes the rows of the head of {self.model} by position, though they stand for other outputs."]

    def fill(self, model: Any, task: Task, folder: Path) -> None:
        """Put the rows in their places, in a model that was just loaded from this folder."""
        if not self.rows or self.is_in_place:
            return
        with torch.no_grad():
            if _purpose_of(task.head, None, 0):
                self._fill_output_layer(model, folder)
            if hasattr(model, "own_head"):
                self._fill_own_head(model, task, folder)

    def _fill_output_layer(self, model: Any, folder: Path) -> None:
        name, layer = output_layer(model, len(self.rows))
        stored = hf.tensors_under(folder, f"{name}.")
        if not stored:
            return
        layer.weight.normal_(std=getattr(model.config, "initializer_range", None) or _DEFAULT_INIT_STD)
        if layer.bias is not None:
            layer.bias.zero_()
        for part, values in layer.named_parameters():
            if part in stored:
                self._copy(stored[part], values, [0])

    def _fill_own_head(self, model: Any, task: Task, folder: Path) -> None:
        """Fill a task's own head. An axis runs over the labels if one more label would make it longer."""
        stored = hf.tensors_under(folder, "own_head.")
        if not task.labels or not stored:
            return
        wider = task.with_labels({**task.label_counts, f"{task.labels[-1]}+": 0})
        config = copy.deepcopy(model.config)
        config.update(wider.head_config())
        with torch.device("meta"):
            probe = wider.own_head(config)
        head = task.own_head(model.config)
        assert head is not None and probe is not None
        shapes = {name: each.shape for name, each in probe.state_dict().items()}
        for name, values in head.state_dict().items():
            if name in stored and name in shapes:
                axes = [axis for axis, size in enumerate(shapes[name]) if size != values.shape[axis]]
                self._copy(stored[name], values, axes)
        model.own_head = head

    def _copy(self, stored: torch.Tensor, values: torch.Tensor, axes: Sequence[int]) -> None:
        """Copy the matched rows along the `axes` that run over the outputs. A tensor of another shape stays fresh."""
        expected = [len(self.stored) if axis in axes else size for axis, size in enumerate(values.shape)]
        if list(stored.shape) != expected or any(values.shape[axis] != len(self.rows) for axis in axes):
            return
        moved = stored.to(values.dtype)
        kept = torch.ones_like(values, dtype=torch.bool)
        for axis in axes:
            rows = moved.movedim(axis, 0)
            moved = torch.stack([rows[list(each or (0,))].mean(dim=0) for each in self.rows], dim=axis)
            kept.movedim(axis, 0)[[not each for each in self.rows]] = False
        values.copy_(torch.where(kept, moved, values))


def _purpose_of(class_name: str, problem_type: str | None, outputs: int) -> str | None:
    found = next((purpose for part, purpose in _PURPOSES.items() if part in class_name), None)
    is_a_number = problem_type == "regression" or (problem_type is None and outputs == 1)
    return _NUMBER if found == _TEXTS and is_a_number else found
