"""What the tasks that find entities share: reading them, the units that suit them, and scoring them."""

import dataclasses
import itertools
import math
import re
from abc import abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, ClassVar, Literal, NamedTuple, Self

from raytrain.config.data import ReadOptions
from raytrain.config.section import Section
from raytrain.data.cells import parse_cell
from raytrain.data.entities import entities_in
from raytrain.data.io.formats import FORMAT_OF_SUFFIX
from raytrain.data.records import BadRow, Column, Encoded, Record, as_text
from raytrain.data.tags import TAG_FORMS, Span, is_tag, spans_of
from raytrain.errors import InputError
from raytrain.metrics.classification import Counts
from raytrain.tasks.core.capabilities import (
    NEVER,
    Auditable,
    Confusion,
    CustomReplies,
    OptionsFromData,
    ReportsConfusions,
    Review,
)
from raytrain.tasks.core.task import Scores
from raytrain.tasks.core.units import Units, inexact, unit_spans

# The share of train's entities that may end inside a unit before finer units are taken, which cost time and accuracy.
_TOLERATED: dict[Units, float] = {"words": 0.01, "pieces": 0.05}

Labelled = tuple[Any, str]
"""A place, such as the span of an entity, with its label."""

_LIST_OF_WORDS = re.compile(r"""\s*(?:array\()?\[\s*['"]""")


class UnitOptions(Section):
    """The option that every task which finds entities has."""

    units: Units | None = None
    """An entity starts and ends at the edge of one of these. By default they are the coarsest that suit train."""


class EntityParameters(Section):
    """What an HTTP request for entities may set."""

    ignore_labels: tuple[str, ...] = ()
    aggregation_strategy: Literal["simple", "first", "average", "max"] | None = None
    """This is ignored, and accepted for clients that always send it. Entities are put together as in training."""
    stride: int | None = None
    """This is ignored too. Windows overlap as they did in training."""


class SpanOutcome(NamedTuple):
    """The outcome of a record with entities or relations. It is stored as a list."""

    gold: list[str]
    """The label of each gold entity. `predicted` and `correct` are lists of labels too."""
    predicted: list[str]
    correct: list[str]
    loss: float
    targets: int
    """The number of targets that the loss is summed over."""
    confusions: Sequence[list[str | None]] = ()

    @classmethod
    def of(cls, gold: Sequence[Labelled], predicted: Sequence[Labelled], loss: float, targets: int) -> Self:
        """Compare what was predicted with the gold answers."""
        correct = set(gold) & set(predicted)
        return cls(_labels(gold), _labels(predicted), _labels(correct), loss, targets, _confused(gold, predicted))

    @classmethod
    def read(cls, stored: Sequence[Any]) -> Self:
        """Read the start of a list, to which a subclass of the task may have added more."""
        return cls(*stored[: len(cls._fields)])


class EntityTask(OptionsFromData, ReportsConfusions, CustomReplies, Auditable):
    """A task that finds entities in a text.

    A record's `answer` is its entities as character spans. If it came in words, its `extra` is their spans.
    """

    options: UnitOptions
    Parameters = EntityParameters
    metrics: ClassVar[tuple[str, ...]] = ("f1", "precision", "recall", "macro_f1", "loss")

    def default_format(self, suffix: str) -> str | None:
        return format_of_annotations(suffix)

    def columns(self, reading: ReadOptions, labelled: bool) -> dict[str, Column]:
        columns = {"text": Column.named("data.text", reading.text, "tokens", "words", "text").holding("document")}
        if labelled:
            names = ("tags", "ner_tags", "entities", "spans", "labels", "label")
            columns["answer"] = Column.named("data.label", reading.label, *names)
        return columns

    def parse(self, cells: Mapping[str, Any], labelled: bool) -> Record:
        text = cells["text"]
        answer = parse_cell(cells.get("answer"))
        in_words = _are_tags(answer) or (self.data_rules > 1 and not _are_spans(answer))
        if in_words and isinstance(text, str) and _LIST_OF_WORDS.match(text):
            text = parse_cell(text)
        if isinstance(text, str) and (isinstance(answer, str) or _are_tags(answer)):
            text = text.split()
        if not isinstance(text, list):
            text = as_text(text, required=labelled)
            return self._with_spans(text, answer) if labelled else Record(text)
        words = [as_text(word, "token", required=False) for word in text]
        ends = itertools.accumulate(len(word) + 1 for word in words)
        spans = [[end - len(word) - 1, end - 1] for word, end in zip(words, ends, strict=True)]
        entities = None
        if labelled:
            entities = [[spans[first][0], spans[after - 1][1], kind] for first, after, kind in _tagged(answer, words)]
        return Record(" ".join(words), answer=entities, extra=spans)

    def _with_spans(self, text: str, cell: Any) -> Record:
        entities, shifted = entities_in(cell, text, self.data_rules)
        given = sorted({(each.start, each.end, label) for each in entities for label in each.labels})
        kept = self.expressible(given)
        dropped = "an entity that overlaps a longer one was left out" if len(kept) < len(given) else None
        mended = "; ".join(filter(None, (shifted, dropped))) or None
        return Record(text, answer=[list(span) for span in kept], mended=mended)

    def expressible(self, entities: list[Span]) -> list[Span]:
        """Return those of a record's sorted entities that the task can predict together."""
        return entities

    def labels_in(self, record: Record) -> list[str]:
        return [kind for _, _, kind in record.answer]

    @property
    def units(self) -> Units:
        return self.options.units or "words"

    def traits_in(self, record: Record) -> list[str]:
        traits = ["entity"] * len(record.answer)
        if self.data_rules > 1 and record.answer and record.extra is None and not self.options.units:
            for units in _TOLERATED:
                count = inexact(record.answer, unit_spans(self.tokenizer, record, units))
                if not count:
                    break
                traits += [f"inside {units}"] * count
        return traits

    def with_traits(self, counts: Mapping[str, int]) -> Self:
        if self.data_rules == 1 or self.options.units:
            return self
        total = counts.get("entity", 0)
        fitting = (units for units, share in _TOLERATED.items() if counts.get(f"inside {units}", 0) <= share * total)
        return dataclasses.replace(self, options=self.options.model_copy(update={"units": next(fitting, "characters")}))

    def check(self, config: Any) -> None:
        if not self.labels:
            raise InputError("The data has no entities: every tag is O. Is the tag in the last column?")

    def warning_about_edges(self, record: Record, spans: Any) -> str | None:
        """Return a warning if an entity of the record starts or ends inside one of these units."""
        if not record.answer or record.extra is not None or not inexact(record.answer, spans):
            return None
        return (
            f"have an entity that starts or ends inside one of the model's {self.units}, and is learnt wider than it "
            "is (see options.units)"
        )

    def reply(self, item: Encoded, outputs: Sequence[Any], parameters: EntityParameters) -> Any:
        return [
            {"entity_group": entity["label"], "word": entity["text"]}
            | {k: entity[k] for k in ("score", "start", "end")}
            for entity in self.decode(item, outputs)["entities"]
            if entity["label"] not in parameters.ignore_labels
        ]

    @abstractmethod
    def summed_loss(self, item: Encoded, outputs: Sequence[Any]) -> tuple[float, int]:
        """Return a labelled record's loss, and the number of targets that it is summed over."""

    def judge(self, item: Encoded, outputs: Sequence[Any]) -> Any:
        gold = [((start, end), kind) for start, end, kind in item.record.answer]
        predicted = [((each["start"], each["end"]), each["label"]) for each in self.decode(item, outputs)["entities"]]
        return list(SpanOutcome.of(gold, predicted, *self.summed_loss(item, outputs)))

    def surprises(self, item: Encoded, outputs: Sequence[Any]) -> list[float]:
        """Return the `surprises` of a record's `Review`."""
        return [self.summed_loss(item, outputs)[0]]

    def review(self, item: Encoded, outputs: Sequence[Any]) -> Review:
        given = set(map(tuple, item.record.answer))
        entities = self.decode(item, outputs)["entities"]
        found = {(each["start"], each["end"], each["label"]): each["score"] for each in entities}
        surprises = self.surprises(item, outputs)
        loss = max(surprises)
        if not set(self.labels_in(item.record)) <= set(self.labels):
            surprises[-1] = NEVER
        spurious = [score for span, score in found.items() if span not in given]
        missed = [-math.expm1(-loss)] if given - found.keys() and not spurious else []
        confidence = max(spurious + missed, default=math.exp(-loss))
        claims = [(span[2], score, span in given) for span, score in found.items()]
        return Review(sorted(map(list, found)), found.keys() != given, surprises, confidence, claims)

    def confusions(self, outcomes: Sequence[Any]) -> list[Confusion]:
        """An entity with wrong edges counts as one that is missed and one that is spurious."""
        return pooled_confusions(outcomes)

    def score(self, outcomes: Sequence[Any]) -> Scores:
        return pooled_scores(outcomes)


def format_of_annotations(suffix: str) -> str:
    """Return the format of a file of annotations. CoNLL files go by any extension."""
    usual = FORMAT_OF_SUFFIX.get(suffix)
    return "conll" if usual is None or usual in ("tsv", "text") else usual


def pooled_scores(outcomes: Sequence[Any]) -> Scores:
    """Compute precision, recall and F1 over the `SpanOutcome` of every record."""
    read = [SpanOutcome.read(outcome) for outcome in outcomes]
    counts = Counts()
    for outcome in read:
        counts.add(outcome.gold, outcome.predicted, outcome.correct)
    loss = sum(outcome.loss for outcome in read) / max(sum(outcome.targets for outcome in read), 1)
    micro = counts.micro()
    return Scores({"f1": micro["f1"]} | micro | {"macro_f1": counts.macro_f1(), "loss": loss}, counts.per_label())


def pooled_confusions(outcomes: Sequence[Any]) -> list[Confusion]:
    """Join the confusions in the `SpanOutcome` of every record."""
    return [(gold, predicted) for outcome in outcomes for gold, predicted in SpanOutcome.read(outcome).confusions]


def _labels(answers: Iterable[Labelled]) -> list[str]:
    return sorted(label for _, label in answers)


def _confused(gold: Sequence[Labelled], predicted: Sequence[Labelled]) -> list[list[str | None]]:
    """Pair each gold label with the one that was predicted at its place."""
    places: dict[Any, tuple[list[str], list[str]]] = {}
    for side, answers in enumerate((gold, predicted)):
        for place, label in answers:
            places.setdefault(place, ([], []))[side].append(label)
    pairs: list[list[str | None]] = []
    for wanted, found in places.values():
        missed = [label for label in wanted if label not in found]
        spurious = [label for label in found if label not in wanted]
        pairs += [[label, label] for label in wanted if label in found]
        pairs += map(list, itertools.zip_longest(missed, spurious))
    return pairs


def _are_tags(cell: Any) -> bool:
    return isinstance(cell, list) and bool(cell) and all(isinstance(each, str) and is_tag(each) for each in cell)


def _are_spans(cell: Any) -> bool:
    return isinstance(cell, list | dict) and not (isinstance(cell, list) and cell and isinstance(cell[0], str))


def _tagged(tags: Any, words: list[str]) -> list[Span]:
    tags = tags.split() if isinstance(tags, str) else tags
    if not words:
        raise BadRow("there are no tokens")
    if not isinstance(tags, list) or len(tags) != len(words):
        raise BadRow(f"{len(words)} tokens need a list of {len(words)} tags")
    if not _are_tags(tags):
        raise BadRow(f"a tag is not {TAG_FORMS}; tag numbers need their names")
    return spans_of(tags)
