"""Named entities that do not overlap, in texts of any length.

The model tags the first token of each unit (see `units`). Entities are kept as character spans throughout.
"""

import dataclasses
import functools
import itertools
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, Literal, Self, cast

import numpy as np
import torch
from pydantic import Field
from scipy.special import log_softmax
from torch.nn.functional import cross_entropy

from raytrain.config.job import Distill
from raytrain.config.section import Section
from raytrain.data.records import BadRow, Encoded, Example, Record
from raytrain.data.tags import TAG_FORMS, Span, best_valid_tags, is_tag, spans_of, tags_of
from raytrain.errors import InputError
from raytrain.tasks.core.batch import IGNORE, Batch, pad, unanswered
from raytrain.tasks.core.distillation import DistillableTask, Distillation
from raytrain.tasks.core.entities import EntityTask, UnitOptions
from raytrain.tasks.core.overrides import PredictsThroughLogits
from raytrain.tasks.core.task import Task, TaskProperties, label_config
from raytrain.tasks.core.units import UnitText, inside_a_syllable, runs_of, split_into_units, unit_spans
from raytrain.tasks.core.windows import windows


class TagOptions(UnitOptions):
    """The options of every task that gives each unit one tag."""

    overlapping: Literal["error", "longest"] = "error"
    """Whether a record with entities that overlap is a bad row, or keeps the longest of them."""


class EntityOptions(TagOptions):
    """The options of `ner`, which reads a long text in overlapping windows."""

    overlap: float = Field(default=0.25, ge=0, le=0.75)
    """The share of a window that the next one repeats."""


class EntityRecognition(EntityTask, DistillableTask, PredictsThroughLogits):
    """Gives each unit a BIO tag. An example has the position of each unit that it owns in `at`, and their `tags`."""

    Options: ClassVar[type[Section]] = EntityOptions
    options: TagOptions  # all that `sentscore` shares
    head = "AutoModelForTokenClassification"
    properties = TaskProperties(
        scoring="whole entities, exact span and type; tags read as conlleval and seqeval's default mode read them"
    )

    def expressible(self, entities: list[Span]) -> list[Span]:
        if all(first[1] <= second[0] for first, second in itertools.pairwise(entities)):
            return entities
        if self.options.overlapping == "error":
            raise BadRow(
                "two entities overlap, which one tag for each word cannot express; set the task to spans to learn "
                "both, or options.overlapping to longest to keep the outer one"
            )
        kept = []
        taken = np.zeros(max(end for _, end, _ in entities), dtype=bool)
        for start, end, kind in sorted(entities, key=lambda span: span[0] - span[1]):
            if not (taken[start] or taken[end - 1]):  # a longer one cannot lie between these
                taken[start:end] = True
                kept.append((start, end, kind))
        return sorted(kept)

    @functools.cached_property
    def tags(self) -> list[str]:
        return self.output_names or ["O", *(f"{prefix}-{kind}" for kind in self.labels for prefix in "BI")]

    @functools.cached_property
    def _tag_ids(self) -> dict[str, int]:
        return {tag: number for number, tag in enumerate(self.tags)}

    def with_outputs(self, names: Sequence[str]) -> Self:
        if not all(map(is_tag, names)):
            raise InputError(f"This model's labels are not entity tags: expected {TAG_FORMS}.")
        kinds = {kind: 0 for name in names for _, _, kind in spans_of([name])}
        return dataclasses.replace(self, label_counts=kinds, output_names=list(names))

    def head_config(self) -> dict[str, Any]:
        return label_config(self.tags)

    def encode(self, records: Sequence[Record]) -> list[Encoded]:
        return list(map(self._encode, records, split_into_units(self.tokenizer, records, self.units)))

    def _encode(self, record: Record, text: UnitText) -> Encoded:
        tags = tags_of(runs_of(record.answer or [], text.spans), len(text.spans))
        gold = np.array([self._tag_ids.get(tag, IGNORE) for tag in tags], dtype=np.int32)
        tokens = len(text.ids) + self.tokenizer.max_length - self.tokenizer.max_content_length()
        warning = self.warning_about_edges(record, text.spans)
        return Encoded(record, self.in_windows(text.ids, text.firsts, gold), tokens, caution=warning)

    def in_windows(self, ids: np.ndarray, firsts: np.ndarray, gold: np.ndarray) -> list[Example]:
        """Cut a text into examples. `firsts` has the first token of each unit, and `gold` its tag."""
        room = self.tokenizer.max_content_length()
        overlap = cast(EntityOptions, self.options).overlap
        examples = []
        for window in windows(len(ids), room, int(room * overlap)):
            owned = slice(*np.searchsorted(firsts, [window.owns_from, window.owns_to]))
            positions = (firsts[owned] - window.start + self.tokenizer.prefix_length).astype(np.int32)
            examples.append(
                self.tokenizer.add_special_tokens(ids[window.start : window.end])
                | {"at": positions, "tags": gold[owned]}
            )
        return examples

    def collate(self, examples: Sequence[Example], rng: np.random.Generator) -> Batch:
        rows = [np.full(len(example["input_ids"]), IGNORE) for example in examples]
        for row, example in zip(rows, examples, strict=True):
            row[example["at"]] = example["tags"]
        labels = pad(rows, IGNORE)
        positions = np.concatenate([row * labels.shape[1] + example["at"] for row, example in enumerate(examples)])
        answers = {"labels": labels, "positions": torch.from_numpy(positions).long()}
        return Batch(self.inputs(examples), answers, int((labels != IGNORE).sum()))

    def loss(self, model: Any, batch: Batch) -> torch.Tensor:
        return self.row_losses(self.logits(model, batch), batch).sum()

    def logits(self, model: Any, batch: Batch) -> torch.Tensor:
        return self.forward(model, batch.inputs).flatten(0, 1)[batch.answers["positions"]].float()

    def forward_by_logits(self, model: Any, inputs: Mapping[str, torch.Tensor]) -> torch.Tensor:
        ids = inputs["input_ids"]
        positions = torch.ones_like(ids).flatten().cumsum(dim=0) - 1
        return self.logits(model, unanswered(inputs, positions=positions)).view(*ids.shape, -1)

    def row_losses(self, logits: torch.Tensor, batch: Batch) -> torch.Tensor:
        return cross_entropy(logits, batch.answers["labels"].flatten()[batch.answers["positions"]], reduction="none")

    def distillation(self, settings: Distill) -> Distillation:
        return TagDistillation(self, settings)

    @property
    def blank_answer(self) -> list[Span]:
        return []

    def rows_in(self, example: Example) -> int:
        return len(example["at"])

    def rows_of(self, item: Encoded, outputs: Sequence[np.ndarray]) -> np.ndarray:
        """Return a row for each unit, from the window that owns it."""
        return np.concatenate([output[example["at"]] for example, output in zip(item.examples, outputs, strict=True)])

    def _log_probabilities(self, item: Encoded, outputs: Sequence[np.ndarray]) -> np.ndarray:
        logits = self.rows_of(item, outputs)
        return np.asarray(log_softmax(logits, axis=1)) if len(logits) else logits

    def best_tags(self, item: Encoded, outputs: Sequence[np.ndarray]) -> np.ndarray:
        """Return the number of each unit's tag.

        A word's tag is chosen alone. Finer units are many to an entity, and one stray tag would break it, so they get
        the likeliest valid sequence.
        """
        logits = self.rows_of(item, outputs)
        if self.units == "words":
            return np.asarray(logits.argmax(axis=1))
        bound = inside_a_syllable(item.record.text, unit_spans(self.tokenizer, item.record, self.units))
        return best_valid_tags(logits, self.tags, bound)

    def decode(self, item: Encoded, outputs: Sequence[np.ndarray]) -> dict[str, Any]:
        record = item.record
        places = unit_spans(self.tokenizer, record, self.units)
        rows = np.arange(len(places))
        if record.extra is not None:  # a word that was given has the tag of its first unit
            words = np.array(record.extra, dtype=np.int64).reshape(-1, 2)
            rows = _first_units(words, places)
            places = words
        best = self.best_tags(item, outputs)[rows]
        probabilities = np.exp(self._log_probabilities(item, outputs)[rows, best]).tolist()
        spans = spans_of([self.tags[tag] for tag in best.tolist()])
        starts, ends = places.T.tolist()
        entities = []
        for first, after, kind in spans:
            start, end = starts[first], ends[after - 1]
            score = sum(probabilities[first:after]) / (after - first)
            if start < end or record.extra is not None:
                entities.append(
                    {"label": kind, "start": start, "end": end, "text": record.text[start:end], "score": score}
                )
        if record.extra is None:
            return {"entities": entities}
        return {"entities": entities, "tags": tags_of(spans, len(places))}

    def summed_loss(self, item: Encoded, outputs: Sequence[np.ndarray]) -> tuple[float, int]:
        tags = np.concatenate([example["tags"] for example in item.examples])
        known = np.flatnonzero(tags != IGNORE)
        return -float(self._log_probabilities(item, outputs)[known, tags[known]].sum()), len(known)

    def surprises(self, item: Encoded, outputs: Sequence[np.ndarray]) -> list[float]:
        """Return the highest loss of a unit outside the entities, and of one inside them.

        Most units are outside, so a model is far surer of that tag. Ranked together, missing entities would never show.
        """
        tags = np.concatenate([example["tags"] for example in item.examples])
        known = np.flatnonzero(tags != IGNORE)
        losses = -self._log_probabilities(item, outputs)[known, tags[known]]
        is_outside = np.array([tag.rpartition("/")[2] == "O" for tag in self.tags])[tags[known]]
        return [float(losses[which].max(initial=0)) for which in (is_outside, ~is_outside)]


class TagDistillation(Distillation):
    """Unless both have words for units, each of the student's units learns from the teacher's unit that it is in."""

    def soft_targets(
        self, item: Encoded, teacher: Task, teacher_item: Encoded, outputs: Sequence[Any]
    ) -> list[np.ndarray]:
        student = self._task
        assert isinstance(student, EntityRecognition) and isinstance(teacher, EntityRecognition)
        if student.units == teacher.units == "words":
            return super().soft_targets(item, teacher, teacher_item, outputs)
        ours, theirs = (unit_spans(task.tokenizer, item.record, task.units) for task in (student, teacher))
        rows = self._teacher_rows(teacher, teacher_item, outputs)
        targets = _on_other_units(rows.numpy(), theirs, ours, student.tags)
        return [part.flatten() for part in np.split(targets, np.cumsum(self._row_counts(item.examples))[:-1])]


def _on_other_units(logits: np.ndarray, theirs: np.ndarray, ours: np.ndarray, tags: Sequence[str]) -> np.ndarray:
    """Return, for each of our units, the logits of the one of theirs that it starts in or before.

    An entity begins only at the first of our units that share one of theirs and cover a character. Later ones are
    inside it, and earlier ones outside, as are those after their last.
    """
    sources = np.searchsorted(theirs[:, 1], ours[:, 0], side="right")
    filled = ours[:, 0] < ours[:, 1]
    rows = logits[sources.clip(max=len(logits) - 1)] if len(logits) else np.zeros((len(ours), len(tags)), np.float32)
    later = np.append(-1, np.maximum.accumulate(np.where(filled, sources, -1)))[:-1] == sources
    earlier = ~filled & ~later
    past = sources == len(logits)
    least = rows.min(axis=1)

    def move(which: np.ndarray, column: int, target: int) -> None:
        rows[which, target] = np.logaddexp(rows[which, target], rows[which, column])
        rows[which, column] = least[which]

    outside = 0
    for column, tag in enumerate(tags):  # each O is followed by the B and the I of each of its types
        if tag == "O" or tag.endswith("/O"):
            outside = column
        elif (column - outside) % 2:
            move(later, column, column + 1)
            move(earlier | past, column, outside)
            move(past, column + 1, outside)
    return np.asarray(rows)


def _first_units(words: np.ndarray, units: np.ndarray) -> np.ndarray:
    """Return, for each word, the first of its units that covers a character or, if none does, the last."""
    covering = np.searchsorted(units[:, 1], words[:, 0], side="right")
    return np.minimum(covering, np.searchsorted(units[:, 0], words[:, 1], side="right") - 1).clip(min=0)
