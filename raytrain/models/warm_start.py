"""Starting from a model that already has a trained head. Each row of it follows its name, never its position."""

import copy
import re
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import transformers

from raytrain.config.job import Job
from raytrain.config.validation import some
from raytrain.data.tags import UNTYPED, is_tag
from raytrain.models import hf
from raytrain.tasks.core.task import Task, outputs_of

_TEXTS, _WORDS, _NUMBER, _CHOICES = "classifying texts", "tagging words", "regression", "multiple choice"
_OWN = "this task"
_PURPOSES = {
    "ForSequenceClassification": _TEXTS,
    "ForTokenClassification": _WORDS,
    "ForMultipleChoice": _CHOICES,
    "ForQuestionAnswering": "question answering",
}
_UNNAMED = re.compile(r"LABEL_\d+")
_IN_IOB2 = {"S": "B", "U": "B", "E": "I", "L": "I"}
_USUAL_DEVIATION = 0.02

Rows = list[tuple[int, ...]]
"""For each new output, the stored rows whose mean it starts as. One with none starts fresh."""


@dataclass(frozen=True)
class WarmStart:
    model: str
    stored: list[str]
    """What the starting model calls its outputs."""
    wanted: list[str]
    rows: Rows
    purpose: str | None
    """Of the stored head, if the config shows that there is one."""
    same_purpose: bool

    @classmethod
    def of(cls, job: Job, task: Task, config: Any) -> "WarmStart":
        """It needs only the starting model's config, so that a stage can be checked before its model is trained."""
        stored = [str(config.id2label.get(row, f"LABEL_{row}")) for row in range(config.num_labels)]
        architecture = (config.architectures or [""])[0]
        theirs = _purpose(architecture, config.problem_type, len(stored))
        ours = _purpose(task.head, task.head_config().get("problem_type"), len(outputs_of(task)))
        wanted = outputs_of(task) if "id2label" in task.head_config() else []
        # Where the head is the task's own, or of a class that transformers lacks, only its labels show it.
        is_named = bool(wanted) and not all(map(_UNNAMED.fullmatch, stored))
        if theirs is None and is_named and (ours is None or not hasattr(transformers, architecture)):
            theirs = ours or _OWN
        same = theirs in (None, ours, _OWN)
        if job.distill and job.distill.teacher == job.model:
            stored = [job.distill.labels.get(name, name) or "" for name in stored]
        if ours in (_NUMBER, _CHOICES):
            rows: Rows = [(0,) if same and (ours == _CHOICES or len(stored) == 1) else ()]
        else:
            rows = rows_by_name(stored, wanted, tags=ours == _WORDS) if same else [() for _ in wanted]
        return cls(job.model, stored[: 1 if theirs == _CHOICES else None], wanted, rows, theirs, same)

    @property
    def is_in_place(self) -> bool:
        """Whether each row is already where it belongs."""
        return self.rows == [(row,) for row in range(len(self.stored))]

    def warnings(self) -> list[str]:
        """There are none if every label keeps its row and every row keeps its label, in whatever order."""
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
        said = []
        if any(_UNNAMED.fullmatch(self.stored[row]) and self.stored[row] not in self.wanted for row in kept):
            said.append("It has no names for them, so LABEL_0 is taken to be the data's 0, and so on.")
        if fresh:
            said.append(f"These are new, and get fresh rows: {some(fresh)}.")
        if dropped:
            said.append(f"These are not in the data, so the new model will not give them: {some(dropped)}.")
        if fresh and dropped:
            said.append(rename)
        start = (
            f"The head of {self.model} keeps what it has learnt of {len(kept):,} of its {len(self.stored):,} labels."
        )
        return [" ".join([start, *said])] if said else []

    def faults_of_the_first_rules(self) -> list[str]:
        """Under those, a head of the right size was taken as it stood."""
        if self.purpose is None or self.is_in_place or len(self.rows) != len(self.stored):
            return []
        return [f"It takes the rows of the head of {self.model} by position, though they stand for other outputs."]

    def fill(self, model: Any, task: Task, folder: Path) -> None:
        """Put the rows in their places, in a model that was just loaded from this folder."""
        if not self.rows or self.is_in_place:
            return
        with torch.no_grad():
            if _purpose(task.head, None, 0):
                self._fill_output_layer(model, folder)
            if hasattr(model, "own_head"):
                self._fill_own_head(model, task, folder)

    def _fill_output_layer(self, model: Any, folder: Path) -> None:
        name, layer = output_layer(model, len(self.rows))
        if not (stored := hf.tensors_under(folder, f"{name}.")):
            return
        layer.weight.normal_(std=getattr(model.config, "initializer_range", None) or _USUAL_DEVIATION)
        if layer.bias is not None:
            layer.bias.zero_()
        for part, values in layer.named_parameters():
            if part in stored:
                self._copy(stored[part], values, [0])

    def _fill_own_head(self, model: Any, task: Task, folder: Path) -> None:
        """A tensor belongs to the labels along each axis that one more label would make longer."""
        if not (task.labels and (stored := hf.tensors_under(folder, "own_head."))):
            return
        wider, config = task.with_labels({**task.label_counts, f"{task.labels[-1]}+": 0}), copy.deepcopy(model.config)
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
        """`axes` are those that run over the outputs. A tensor that is laid out in any other way stays fresh."""
        expected = [len(self.stored) if axis in axes else size for axis, size in enumerate(values.shape)]
        if list(stored.shape) != expected or any(values.shape[axis] != len(self.rows) for axis in axes):
            return
        moved, kept = stored.to(values.dtype), torch.ones_like(values, dtype=torch.bool)
        for axis in axes:
            rows = moved.movedim(axis, 0)
            moved = torch.stack([rows[list(each or (0,))].mean(dim=0) for each in self.rows], dim=axis)
            kept.movedim(axis, 0)[[not each for each in self.rows]] = False
        values.copy_(torch.where(kept, moved, values))


def output_layer(model: Any, width: int) -> tuple[str, torch.nn.Linear]:
    """With its name. transformers has no common name for it, but makes it the last of the head."""
    layers = [
        (name, layer)
        for name, layer in model.named_modules()
        if isinstance(layer, torch.nn.Linear) and layer.out_features == width and not name.startswith("own_head")
    ]
    return ([each for each in layers if not each[0].startswith(f"{model.base_model_prefix}.")] or layers)[-1]


def rows_by_name(stored: Sequence[str], wanted: Sequence[str], tags: bool = False) -> Rows:
    """A name is looked for as it is, and then however it is spelt. One that two labels could mean matches neither."""
    if all(map(_UNNAMED.fullmatch, stored)) and "0" in wanted and all(name.isdecimal() for name in wanted):
        stored = [name.removeprefix("LABEL_") for name in stored]
    rows: Rows = [() for _ in wanted]
    for spell in (str, _folded):
        if tags:
            found = _tag_rows(stored, wanted, spell)
        else:
            theirs, ours = _places([*map(spell, stored)]), _places([*map(spell, wanted)])
            unique = {name: each for name, each in theirs.items() if len(each) == len(ours.get(name, ())) == 1}
            found = [unique.get(spell(name), ()) for name in wanted]
        rows = [old or new for old, new in zip(rows, found, strict=True)]
    return rows


def _tag_rows(stored: Sequence[str], wanted: Sequence[str], spell: Callable[[str], str]) -> Rows:
    """B takes over from B and S, and I from I and E. Where a type has only one of the two, or no prefix, both do."""
    theirs, ours = _parsed(stored), _parsed(wanted)
    spellings = defaultdict(set)
    for side, tags in enumerate((theirs, ours)):
        for domain, _, kind in tags:
            spellings[side, domain, spell(kind)].add(kind)
    places = _places([(domain, prefix, spell(kind)) for domain, prefix, kind in theirs])
    domains, rows = {domain for domain, _, _ in theirs}, Rows()
    for domain, prefix, kind in ours:
        source = next(iter(domains)) if len(domains) == 1 else domain  # rows of different heads are on different scales
        clear = len(spellings[0, source, spell(kind)]) == len(spellings[1, domain, spell(kind)]) == 1
        prefixes = [prefix] if prefix == "O" else [prefix, "I", "B"]
        found = (places[key] for each in prefixes if clear and (key := (source, each, spell(kind))) in places)
        rows.append(next(found, ()))
    return rows


def _parsed(names: Sequence[str]) -> list[tuple[str, str, str]]:
    """Each tag's domain, its prefix in IOB2, and its type."""
    by_domain, parsed = all("/" in name for name in names if name), []
    for name in names:
        domain, _, tag = name.partition("/") if by_domain else ("", "", name)
        if not is_tag(tag):
            parsed.append((domain, "I", tag))
        else:
            prefix = tag[0].upper()
            parsed.append((domain, _IN_IOB2.get(prefix, prefix), "" if prefix == "O" else tag[2:] or UNTYPED))
    return parsed


def _places(keys: Sequence[Hashable]) -> Mapping[Hashable, tuple[int, ...]]:
    places: dict[Hashable, tuple[int, ...]] = {}
    for place, key in enumerate(keys):
        places[key] = (*places.get(key, ()), place)
    return places


def _folded(name: str) -> str:
    """Without its letter case, its way of writing accents, or the decimals that a data frame gives a whole number."""
    return re.sub(r"^(-?\d+)\.0+$", r"\1", unicodedata.normalize("NFC", name.strip().casefold()))


def _purpose(class_name: str, problem_type: str | None, outputs: int) -> str | None:
    found = next((purpose for part, purpose in _PURPOSES.items() if part in class_name), None)
    is_a_number = problem_type == "regression" or (problem_type is None and outputs == 1)
    return _NUMBER if found == _TEXTS and is_a_number else found
