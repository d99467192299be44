"""Named entities, in texts of any length.

Corpora come split into words and served text comes raw. Both are cut into the same *units* (runs of letters and
digits, and single other signs), joined by spaces and tokenized, so the model meets the same pieces either way. It tags
the first piece of each unit. Entities are kept as character spans throughout.
"""

import bisect
import dataclasses
import itertools
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, Literal, Self

import numpy as np
import regex
import torch
from pydantic import Field
from scipy.special import log_softmax
from torch.nn.functional import cross_entropy

from raytrain.config.data import Reading
from raytrain.config.section import Section
from raytrain.data.records import BadRow, Column, Encoded, Example, Record, as_text
from raytrain.data.tags import TAG_FORMS, Span, is_tag, spans_of, tags_of
from raytrain.errors import InputError
from raytrain.tasks.base import Scores, Task, label_config
from raytrain.tasks.batch import IGNORE, Batch, pad
from raytrain.tasks.counting import Counts
from raytrain.tasks.windows import windows

_UNIT = regex.compile(r"(?V1)[\w--[\p{Han}\p{Hiragana}\p{Katakana}_]]+|\X(?<!\s)")


class EntityOptions(Section):
    overlap: float = Field(default=0.25, ge=0, le=0.75)
    """The share of a window that the next one repeats."""


class EntityParameters(Section):
    ignore_labels: tuple[str, ...] = ()
    aggregation_strategy: Literal["simple", "first", "average", "max"] | None = None
    """Accepted for clients that always send it. A word's tag is that of its first piece."""
    stride: int | None = None
    """Likewise. Windows overlap as they did in training."""


class EntityRecognition(Task):
    """A record's `answer` is its entities as character spans; `extra` is its words' spans, if it came in words."""

    Options: ClassVar[type[Section]] = EntityOptions
    Parameters = EntityParameters
    head = "AutoModelForTokenClassification"
    metrics: ClassVar[tuple[str, ...]] = ("f1", "precision", "recall", "macro_f1", "loss")
    scoring = "whole entities, exact span and type; tags read as conlleval and seqeval's default mode read them"

    def default_format(self, suffix: str) -> str | None:
        usual = super().default_format(suffix)
        return "conll" if usual in (None, "tsv", "text") else usual  # tagged corpora go by any extension

    def columns(self, reading: Reading, labelled: bool) -> dict[str, Column]:
        columns = {"text": Column.named("data.text", reading.text, "tokens", "words", "text").holding("document")}
        if labelled:
            names = ("tags", "ner_tags", "entities", "spans", "labels", "label")
            columns["answer"] = Column.named("data.label", reading.label, *names)
        return columns

    def parse(self, cells: Mapping[str, Any], labelled: bool) -> Record:
        text, answer = cells["text"], cells.get("answer")
        if isinstance(text, str) and isinstance(answer, str):
            text, answer = text.split(), answer.split()
        if not isinstance(text, list):
            text = as_text(text, required=labelled)
            return Record(text, answer=_character_spans(answer, text) if labelled else None)
        words = [as_text(word, "token", required=False) for word in text]
        ends = itertools.accumulate(len(word) + 1 for word in words)
        spans = [[end - len(word) - 1, end - 1] for word, end in zip(words, ends, strict=True)]
        entities = [[spans[a][0], spans[b - 1][1], kind] for a, b, kind in _tagged(answer, words)] if labelled else None
        return Record(" ".join(words), answer=entities, extra=spans)

    def labels_in(self, record: Record) -> list[str]:
        return [kind for _, _, kind in record.answer]

    @property
    def tags(self) -> list[str]:
        return self.output_names or ["O", *(f"{prefix}-{kind}" for kind in self.labels for prefix in "BI")]

    def with_outputs(self, names: Sequence[str]) -> Self:
        if not all(map(is_tag, names)):
            raise InputError(f"This model's labels are not entity tags: expected {TAG_FORMS}.")
        kinds = {kind: 0 for name in names for _, _, kind in spans_of([name])}
        return dataclasses.replace(self, label_counts=kinds, output_names=list(names))

    def check(self, config: Any) -> None:
        if not self.labels:
            raise InputError("The data has no entities: every tag is O. Is the tag in the last column?")

    def head_config(self) -> dict[str, Any]:
        return label_config(self.tags)

    def encode(self, records: Sequence[Record]) -> list[Encoded]:
        units = [_units(record) for record in records]
        texts = [[record.text[a:b] for a, b in spans] for record, spans in zip(records, units, strict=True)]
        pieces = self.tokenizer.ids_and_spans([" ".join(text) for text in texts])
        return [self._encode(*parts) for parts in zip(records, units, texts, pieces, strict=True)]

    def _encode(
        self, record: Record, units: list[tuple[int, int]], texts: list[str], pieces: tuple[np.ndarray, np.ndarray]
    ) -> Encoded:
        ids, starts = pieces[0], pieces[1][:, 0]
        owners = np.searchsorted(np.cumsum([len(text) + 1 for text in texts]) - 1, starts, side="right")
        silent = np.setdiff1d(np.arange(len(units)), owners)  # a unit that yields no piece still needs its tag
        slots = np.searchsorted(owners, silent)
        ids, owners = np.insert(ids, slots, self.tokenizer.unknown_id), np.insert(owners, slots, silent)
        firsts = np.searchsorted(owners, np.arange(len(units)))
        index = {tag: number for number, tag in enumerate(self.tags)}
        tags = tags_of(_in_positions(record.answer or [], units), len(units))
        gold = np.array([index.get(tag, IGNORE) for tag in tags], dtype=np.int32)
        specials = self.tokenizer.max_length - self.tokenizer.room()
        return Encoded(record, self.in_windows(ids, firsts, gold), len(ids) + specials)

    def in_windows(self, ids: np.ndarray, firsts: np.ndarray, gold: np.ndarray) -> list[Example]:
        """`firsts` has the first piece of each unit, and `gold` its tag."""
        room, examples = self.tokenizer.room(), []
        for window in windows(len(ids), room, int(room * self.options.overlap)):
            owned = (firsts >= window.owns_from) & (firsts < window.owns_to)
            positions = (firsts[owned] - window.start + self.tokenizer.prefix_length).astype(np.int32)
            examples.append(
                self.tokenizer.frame(ids[window.start : window.end]) | {"at": positions, "tags": gold[owned]}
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
        logits: torch.Tensor = model(**batch.inputs).logits.flatten(0, 1)[batch.answers["positions"]].float()
        return logits

    def row_losses(self, logits: torch.Tensor, batch: Batch) -> torch.Tensor:
        return cross_entropy(logits, batch.answers["labels"].flatten()[batch.answers["positions"]], reduction="none")

    @property
    def blank_answer(self) -> list[Span]:
        return []

    def rows_in(self, example: Example) -> int:
        return len(example["at"])

    def rows_of(self, item: Encoded, outputs: Sequence[np.ndarray]) -> np.ndarray:
        """One for each unit, from the window that owns it."""
        return np.concatenate([output[example["at"]] for example, output in zip(item.examples, outputs, strict=True)])

    def _log_chances(self, item: Encoded, outputs: Sequence[np.ndarray]) -> np.ndarray:
        logits = self.rows_of(item, outputs)
        return np.asarray(log_softmax(logits, axis=1)) if len(logits) else logits

    def best_tags(self, item: Encoded, outputs: Sequence[np.ndarray]) -> np.ndarray:
        return np.asarray(self.rows_of(item, outputs).argmax(axis=1))

    def decode(self, item: Encoded, outputs: Sequence[np.ndarray]) -> dict[str, Any]:
        record, units = item.record, _units(item.record)
        words = units if record.extra is None else record.extra
        first_units = [bisect.bisect_left(units, (start,)) for start, _ in words]
        names, best = self.tags, self.best_tags(item, outputs)[first_units]
        chances = np.exp(self._log_chances(item, outputs)[first_units, best])
        spans = spans_of([names[tag] for tag in best])
        entities = []
        for first, after, kind in spans:
            start, end = words[first][0], words[after - 1][1]
            score = float(chances[first:after].mean())
            entities.append({"label": kind, "start": start, "end": end, "text": record.text[start:end], "score": score})
        return {"entities": entities} | ({} if record.extra is None else {"tags": tags_of(spans, len(words))})

    def reply(self, item: Encoded, outputs: Sequence[np.ndarray], parameters: Any) -> Any:
        return [
            {"entity_group": entity["label"], "word": entity["text"]}
            | {k: entity[k] for k in ("score", "start", "end")}
            for entity in self.decode(item, outputs)["entities"]
            if entity["label"] not in parameters.ignore_labels
        ]

    def judge(self, item: Encoded, outputs: Sequence[np.ndarray]) -> Any:
        gold = [tuple(entity) for entity in item.record.answer]
        found = [(entity["start"], entity["end"], entity["label"]) for entity in self.decode(item, outputs)["entities"]]
        tags = np.concatenate([example["tags"] for example in item.examples])
        known = np.flatnonzero(tags != IGNORE)
        loss = -float(self._log_chances(item, outputs)[known, tags[known]].sum())
        kinds = [sorted(kind for _, _, kind in spans) for spans in (gold, found, set(gold) & set(found))]
        wanted, given = ({(start, end): kind for start, end, kind in spans} for spans in (gold, found))
        return [*kinds, loss, len(known), [[wanted.get(span), given.get(span)] for span in wanted | given]]

    def confusions(self, outcomes: Sequence[Any]) -> list[tuple[str | None, str | None]]:
        """An entity with wrong edges is one missed and one spurious."""
        return [(gold, given) for outcome in outcomes for gold, given in outcome[5]]

    def score(self, outcomes: Sequence[Any]) -> Scores:
        counts = Counts()
        counts.add(*([kind for outcome in outcomes for kind in outcome[part]] for part in range(3)))
        loss = sum(outcome[3] for outcome in outcomes) / max(sum(outcome[4] for outcome in outcomes), 1)
        metrics = counts.micro() | {"macro_f1": counts.macro_f1(), "loss": loss}
        return Scores({name: metrics[name] for name in self.metrics}, counts.per_label())


def _units(record: Record) -> list[tuple[int, int]]:
    """A word that is empty, or all spaces, is one unit, so that every word has a first."""
    words = [(0, len(record.text))] if record.extra is None else record.extra
    units: list[tuple[int, int]] = []
    for start, end in words:
        found = [match.span() for match in _UNIT.finditer(record.text, start, end)]
        units += found if found or record.extra is None else [(start, end)]
    return units


def _in_positions(entities: Sequence[Span], units: list[tuple[int, int]]) -> list[Span]:
    """Each character span as the run of units that it touches."""
    starts, ends = [start for start, _ in units], [end for _, end in units]
    runs = [(bisect.bisect_right(ends, start), bisect.bisect_left(starts, end), kind) for start, end, kind in entities]
    return [run for run in runs if run[0] < run[1]]


def _tagged(tags: Any, words: list[str]) -> list[Span]:
    if not words:
        raise BadRow("there are no tokens")
    if not isinstance(tags, list) or len(tags) != len(words):
        raise BadRow(f"{len(words)} tokens need a list of {len(words)} tags")
    if not all(isinstance(tag, str) and is_tag(tag) for tag in tags):
        raise BadRow(f"a tag is not {TAG_FORMS}; tag numbers need their names")
    return spans_of(tags)


def _character_spans(entities: Any, text: str) -> list[list[Any]]:
    """From `{start, end, label}` objects or `[start, end, label]` lists."""
    spans: list[list[Any]] = []
    for entity in entities or []:
        try:
            start, end, kind = (entity["start"], entity["end"], entity["label"]) if isinstance(entity, dict) else entity
            start, end = int(start), int(end)
        except (KeyError, TypeError, ValueError):
            raise BadRow("an entity needs a start, an end and a label") from None
        covered = text[start:end]
        if not 0 <= start < end <= len(text) or not covered.strip():
            raise BadRow(f"the entity at {start} to {end} covers no text")
        start += len(covered) - len(covered.lstrip())
        spans.append([start, start + len(covered.strip()), as_text(kind, "entity's label").strip()])
    spans.sort()
    if any(first[1] > second[0] for first, second in itertools.pairwise(spans)):
        raise BadRow("two entities overlap, which one tag for each word cannot express")
    return spans
