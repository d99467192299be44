"""What the tasks that find entities share: reading them, the units that suit them, and scoring them."""

import dataclasses
import itertools
import re
from abc import abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, Literal, Self

from raytrain.config.data import ReadOptions
from raytrain.config.section import Section
from raytrain.data.cells import structured
from raytrain.data.entities import entities_in
from raytrain.data.io.formats import FORMAT_OF_SUFFIX
from raytrain.data.records import BadRow, Column, Encoded, Record, as_text
from raytrain.data.tags import TAG_FORMS, Span, is_tag, spans_of
from raytrain.errors import InputError
from raytrain.metrics.classification import Counts
from raytrain.tasks.core.task import Scores, Task
from raytrain.tasks.core.units import Units, inexact, unit_spans

# The share of train's entities that may end inside a unit before finer units are taken, which cost time and accuracy.
_TOLERATED: dict[Units, float] = {"words": 0.01, "pieces": 0.05}

_LIST_OF_WORDS = re.compile(r"""\s*(?:array\()?\[\s*['"]""")


class UnitOptions(Section):
    units: Units | None = None
    """At whose edges an entity can start and end. By default, the coarsest that suit the training data."""


class EntityParameters(Section):
    ignore_labels: tuple[str, ...] = ()
    aggregation_strategy: Literal["simple", "first", "average", "max"] | None = None
    """Accepted for clients that always send it. Entities are put together as the model was trained."""
    stride: int | None = None
    """Likewise. Windows overlap as they did in training."""


class EntityTask(Task):
    """A record's `answer` is its entities as character spans; `extra` is its words' spans, if it came in words."""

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
        text, answer = cells["text"], structured(cells.get("answer"))
        in_words = _are_tags(answer) or (self.rules > 1 and not _are_spans(answer))
        if in_words and isinstance(text, str) and _LIST_OF_WORDS.match(text):
            text = structured(text)
        if isinstance(text, str) and (isinstance(answer, str) or _are_tags(answer)):
            text = text.split()
        if not isinstance(text, list):
            text = as_text(text, required=labelled)
            return self._with_spans(text, answer) if labelled else Record(text)
        words = [as_text(word, "token", required=False) for word in text]
        ends = itertools.accumulate(len(word) + 1 for word in words)
        spans = [[end - len(word) - 1, end - 1] for word, end in zip(words, ends, strict=True)]
        entities = [[spans[a][0], spans[b - 1][1], kind] for a, b, kind in _tagged(answer, words)] if labelled else None
        return Record(" ".join(words), answer=entities, extra=spans)

    def _with_spans(self, text: str, cell: Any) -> Record:
        entities, shifted = entities_in(cell, text, self.rules)
        given = sorted({(each.start, each.end, label) for each in entities for label in each.labels})
        kept = self.expressible(given)
        dropped = "an entity that overlaps a longer one was left out" if len(kept) < len(given) else None
        mended = "; ".join(filter(None, (shifted, dropped))) or None
        return Record(text, answer=[list(span) for span in kept], mended=mended)

    def expressible(self, entities: list[Span]) -> list[Span]:
        """Those of a record's sorted entities that the task can hold together."""
        return entities

    def labels_in(self, record: Record) -> list[str]:
        return [kind for _, _, kind in record.answer]

    @property
    def units(self) -> Units:
        return self.options.units or "words"

    def traits_in(self, record: Record) -> list[str]:
        traits = ["entity"] * len(record.answer)
        if self.rules > 1 and record.answer and record.extra is None and not self.options.units:
            for units in _TOLERATED:
                if not (count := inexact(record.answer, unit_spans(self.tokenizer, record, units))):
                    break
                traits += [f"inside {units}"] * count
        return traits

    def with_traits(self, counts: Mapping[str, int]) -> Self:
        if self.rules == 1 or self.options.units:
            return self
        total = counts.get("entity", 0)
        fitting = (units for units, share in _TOLERATED.items() if counts.get(f"inside {units}", 0) <= share * total)
        return dataclasses.replace(self, options=self.options.model_copy(update={"units": next(fitting, "characters")}))

    def check(self, config: Any) -> None:
        if not self.labels:
            raise InputError("The data has no entities: every tag is O. Is the tag in the last column?")

    def caution_about_edges(self, record: Record, spans: Any) -> str | None:
        if not record.answer or record.extra is not None or not inexact(record.answer, spans):
            return None
        return (
            f"have an entity that starts or ends inside one of the model's {self.units}, and is learnt wider than it "
            "is (see options.units)"
        )

    def reply(self, item: Encoded, outputs: Sequence[Any], parameters: Any) -> Any:
        return [
            {"entity_group": entity["label"], "word": entity["text"]}
            | {k: entity[k] for k in ("score", "start", "end")}
            for entity in self.decode(item, outputs)["entities"]
            if entity["label"] not in parameters.ignore_labels
        ]

    @abstractmethod
    def summed_loss(self, item: Encoded, outputs: Sequence[Any]) -> tuple[float, int]:
        """A labelled record's loss, and the number of targets that it is summed over."""

    def judge(self, item: Encoded, outputs: Sequence[Any]) -> Any:
        gold = [tuple(entity) for entity in item.record.answer]
        found = [(entity["start"], entity["end"], entity["label"]) for entity in self.decode(item, outputs)["entities"]]
        right = set(gold) & set(found)
        kinds = [sorted(kind for _, _, kind in spans) for spans in (gold, found, right)]
        mistaken = confused(*([((a, b), kind) for a, b, kind in spans] for spans in (gold, found)))
        return [*kinds, *self.summed_loss(item, outputs), mistaken]

    def confusions(self, outcomes: Sequence[Any]) -> list[tuple[str | None, str | None]]:
        """An entity with wrong edges is one missed and one spurious."""
        return [(gold, given) for outcome in outcomes for gold, given in outcome[5]]

    def score(self, outcomes: Sequence[Any]) -> Scores:
        return pooled_scores(outcomes)


def format_of_annotations(suffix: str) -> str:
    """Tagged corpora go by any extension."""
    usual = FORMAT_OF_SUFFIX.get(suffix)
    return "conll" if usual is None or usual in ("tsv", "text") else usual


def pooled_scores(outcomes: Sequence[Any]) -> Scores:
    """An outcome starts with the labels that are gold, given and both, then a summed loss and its number of targets."""
    counts = Counts()
    counts.add(*([kind for outcome in outcomes for kind in outcome[part]] for part in range(3)))
    loss = sum(outcome[3] for outcome in outcomes) / max(sum(outcome[4] for outcome in outcomes), 1)
    micro = counts.micro()
    return Scores({"f1": micro["f1"]} | micro | {"macro_f1": counts.macro_f1(), "loss": loss}, counts.per_label())


def confused(gold: Sequence[tuple[Any, str]], given: Sequence[tuple[Any, str]]) -> list[list[str | None]]:
    """Each gold label with the one that was given at its place, from pairs of a place and a label."""
    places: dict[Any, tuple[list[str], list[str]]] = {}
    for side, answers in enumerate((gold, given)):
        for place, label in answers:
            places.setdefault(place, ([], []))[side].append(label)
    pairs: list[list[str | None]] = []
    for wanted, found in places.values():
        missed, spurious = [each for each in wanted if each not in found], [e for e in found if e not in wanted]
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
