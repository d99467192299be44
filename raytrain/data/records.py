"""The types that data passes through on its way from a file to a model.

    file --format--> Row --task.parse--> Record --task.encode--> Encoded, which holds one or more Examples

For a line of a CSV file in a classification job, those are:

    Row("train.csv:2", {"text": "Great film", "label": "good"})
    Record(text="Great film", answer="good")
    {"input_ids": array([101, 2307, 2143, 102]), "labels": array([1])}
"""

import dataclasses
import json
import unicodedata
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, Protocol, Self, runtime_checkable

import numpy as np

from raytrain.config.data import ReadOptions

Example = dict[str, np.ndarray]
"""One tokenized input of a model, before padding and batching.

It maps names to one-dimensional arrays. Every example has `input_ids`, and a task adds what its loss needs, such as
`labels`. Keep the keys in a fixed order, since that order is part of the data's fingerprint.
"""


ANSWER_KEYS = ("data.label", "data.target")
"""These job keys name the columns that hold what is to be learnt."""

Holds = Literal["text", "document", "class", "classes", "number"]
"""What a column is for, where that decides how it is read.

A `text` may be a list of sentences. A `document` keeps a file's own line ends, as answers give offsets into it.
A `class`, or several `classes`, may be numbers or a vector. A `number` stays one even if its file has a name for it.
"""


class BadRow(Exception):
    """Raise this to reject a row. The reason must not quote the row's text, since it ends up in logs."""


@dataclass(frozen=True)
class Row:
    """One entry of a file, as a format's reader yields it. It has cells, or else a problem or a note."""

    where: str
    """The row's position, for messages, such as `train.csv:12`."""
    cells: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    """The values by column name. Each is text, None, or a list or mapping of those."""
    problem: str | None = None
    """Why the row cannot be used, if it cannot."""
    note: str | None = None
    """Why the row was passed over, if it is not data, such as a title."""
    label_names: Sequence[str] = ()
    """What the file itself calls the numbers in the column of labels."""

    def with_cell(self, column: "Column", value: Any) -> "Row":
        """Return a copy of the row in which `column` finds `value`."""
        return dataclasses.replace(self, cells={**self.cells, column.names[0]: value})


@dataclass(frozen=True)
class Column:
    """A column that a task reads, under the first of `names` that a row has."""

    key: str
    """The job key that names this column, such as `data.text`. Messages tell the user to set it."""
    names: tuple[str, ...]
    required: bool = True
    holds: Holds | None = None

    @classmethod
    def named(cls, key: str, chosen: str | None, *defaults: str, required: bool = True) -> "Column":
        """Return the column that the job has `chosen` under `key`, or else one that goes by any of `defaults`."""
        return cls(key, (chosen,) if chosen else defaults, required)

    def or_named(self, name: str) -> "Column":
        """Return this column with one more name to fall back on."""
        return dataclasses.replace(self, names=(*self.names, name))

    def holding(self, holds: Holds) -> "Column":
        """Return this column with a statement of what it holds."""
        return dataclasses.replace(self, holds=holds)

    def find(self, cells: Mapping[str, Any]) -> Any:
        """Return this column's cell in a row, or None if the row has none."""
        for name in self.names:
            if (value := _look_up(cells, name)) is not None:
                return value
        return None

    def absent_from(self, names: Iterable[str]) -> str:
        """Return a message that says that this column is not among a file's `names`."""
        # In a file with no header, the "names" are somebody's text.
        shown = [name if len(name) <= 32 and name.count(" ") < 3 else "..." for name in list(names)[:12]]
        return f"no {self.names[0]!r} among {', '.join(shown) or 'no columns'}; name the right column in {self.key}"


AnswerKind = Literal["text", "label", "labels", "number", "entities", "relations"]
"""The kind of answer that a task learns. With `text`, the task needs nothing but texts."""


@dataclass(frozen=True)
class TaskSchema:
    """What a task takes from a file. Readers of annotations use it to pick the answer out of an annotator's work."""

    kind: AnswerKind = "text"
    inputs: tuple[Column, ...] = ()
    answers: tuple[Column, ...] = ()
    """The columns that hold the answer. There are none when a model is to answer the texts."""
    is_named: bool = False
    """Whether the job names the column of the answer."""

    @property
    def takes_spans(self) -> bool:
        return self.kind in ("entities", "relations")


TEXT_ONLY = TaskSchema()


@dataclass(frozen=True)
class Record:
    """One item of a task's data, parsed but not yet tokenized. Every field is a JSON value."""

    text: str
    pair: str | None = None
    """The second text, for tasks that read two."""
    answer: Any = None
    """What the model should learn, such as a label, a number or entities. It is None in unlabelled data."""
    extra: Any = None
    """Anything else that the task needs to encode or to score the record."""
    mended: str | None = dataclasses.field(default=None, compare=False)
    """A fault in the row that `parse` repaired. Such faults are counted and reported, and are not stored."""

    def unlabelled(self) -> "Record":
        return dataclasses.replace(self, answer=None)

    def to_json(self) -> str:
        return json.dumps([self.text, self.pair, self.answer, self.extra], ensure_ascii=False)

    @classmethod
    def from_json(cls, text: str | bytes) -> "Record":
        return cls(*json.loads(text))


@dataclass(frozen=True)
class Encoded:
    """A tokenized record, as a task's `encode` returns it."""

    record: Record
    examples: list[Example]
    """The model's inputs for the record. There is usually one, and several if a long text is cut into windows."""
    tokens: int = 0
    """The record's length in tokens, before any truncation."""
    truncated: bool = False
    """Whether some of the text was dropped to fit `data.max_length`."""
    caution: str | None = None
    """Why the model cannot learn this record as it is. The warning puts it after a count, as in "12 records"."""


@dataclass(frozen=True)
class CorpusEncoding:
    """How a language model's documents become one stream of tokens. A node needs no torch to apply it."""

    tokenizer: str
    """The tokenizer, in the JSON form of the `tokenizers` library."""
    before: tuple[int, ...]
    """The special tokens that go before each document."""
    after: tuple[int, ...]
    """The special tokens that go after each document."""


class Parser(Protocol):
    """What this package needs from a task in order to turn rows into records.

    Every `Task` has these members. They are a protocol here because `data` lies below `tasks` and cannot import it.
    """

    @property
    def data_rules(self) -> int:
        """The job's `data.rules`. With 1, data is read as the first release read it."""

    def default_format(self, suffix: str) -> str | None:
        """Return the format of a file with this extension, or None if the extension does not tell."""

    def columns(self, reading: ReadOptions, labelled: bool) -> dict[str, Column]:
        """Return the columns to read, by the names that `parse` will find them under. The text comes first."""

    def parse(self, cells: Mapping[str, Any], labelled: bool) -> Record:
        """Return the record for a row's cells, or raise `BadRow`. Unless `labelled`, no answer is expected."""


class Encoder(Parser, Protocol):
    """What this package needs from a task in order to turn records into stored examples. It is not a neural network.

    Data is prepared in two passes. The first parses every record, and counts what `labels_in` and `traits_in` return.
    The second gives those counts to `with_labels` and `with_traits`, and calls `encode` on the task that they return.
    """

    @property
    def labels(self) -> tuple[str, ...]:
        """The labels in the order of the model's outputs. There are none until `with_labels` has been called."""

    @property
    def tokenizer(self) -> Any: ...
    def labels_in(self, record: Record) -> list[str]: ...
    def with_labels(self, counts: Mapping[str, int]) -> Self: ...
    def encode(self, records: Sequence[Record]) -> list[Encoded]: ...
    def signature(self) -> Any: ...


@runtime_checkable
class CorpusEncoder(Protocol):
    """The part of a `CorpusTask` that preparing a corpus needs."""

    def corpus_encoding(self) -> CorpusEncoding | None: ...
    def window(self, max_length: int | None = None) -> tuple[int, int]: ...


@runtime_checkable
class TraitCounter(Protocol):
    """The part of `OptionsFromData` that tokenizing needs."""

    def traits_in(self, record: Record) -> list[str]: ...
    def with_traits(self, counts: Mapping[str, int]) -> Self: ...


@runtime_checkable
class Packer(Protocol):
    """A task that subclasses `PacksExamples`."""

    def pack(self, examples: list[Example]) -> list[Example]: ...


@runtime_checkable
class RecordAdder(Protocol):
    """A task that subclasses `AddsRecords`."""

    def added_records(self) -> list[Record]: ...


@runtime_checkable
class Mixer(Protocol):
    """A task that subclasses `MixesSources`."""

    def for_source(self, name: str) -> Parser: ...


@runtime_checkable
class Student(Protocol):
    """The part of a `DistillableTask` that tokenizing needs."""

    @property
    def blank_answer(self) -> Any: ...


def packed(task: Encoder, examples: list[Example]) -> list[Example]:
    """Return the examples as the task trains on them."""
    return task.pack(examples) if isinstance(task, Packer) else examples


def fold(name: str) -> str:
    """Return a column name in the form in which names are compared: without case, outer spaces or split accents."""
    return unicodedata.normalize("NFC", name).strip().casefold()


def as_text(value: Any, what: str = "text", required: bool = True) -> str:
    """Return a cell as text, or raise `BadRow`. A list of sentences or paragraphs is joined by line breaks."""
    if isinstance(value, list) and all(isinstance(part, str) for part in value):
        value = "\n".join(value)
    if not isinstance(value, str | None):
        raise BadRow(f"the {what} is a {'list' if isinstance(value, list) else 'nested object'}, not text")
    text = str(value or "")
    if required and not text.strip():
        raise BadRow(f"the {what} is empty")
    try:
        text.encode()
    except UnicodeEncodeError:
        raise BadRow(f"the {what} holds half of a surrogate pair, which is not a character") from None
    return text


def _look_up(cells: Any, name: str) -> Any:
    """Return a cell by its name, or by a dotted path into nested JSON such as `info.0.score`."""
    if isinstance(cells, Mapping):
        if name in cells:
            return cells[name]
        for key, value in cells.items():
            if fold(key) == fold(name):
                return value
    elif isinstance(cells, list) and name.isdecimal():
        return cells[int(name)] if int(name) < len(cells) else None
    head, dot, rest = name.partition(".")
    return _look_up(_look_up(cells, head), rest) if dot else None
