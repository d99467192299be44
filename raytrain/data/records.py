"""The shapes that data takes: a row of a file, a record of a task, an example for a model."""

import dataclasses
import json
import unicodedata
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, Protocol, Self, runtime_checkable

import numpy as np

from raytrain.config.data import ReadOptions

Example = dict[str, np.ndarray]
"""One row of model input: one-dimensional arrays, `input_ids` among them."""


ANSWER_KEYS = ("data.label", "data.target")
"""The keys of the columns that hold what is to be learnt."""

Holds = Literal["text", "document", "class", "classes", "number"]
"""What a column is for, where that decides how it is read.

A `text` may be a list of sentences. A `document` keeps a file's own line ends, as answers give offsets into it.
A `class`, or several `classes`, may be numbers or a vector. A `number` stays one even if its file has a name for it.
"""


class BadRow(Exception):
    """Why a row cannot be used. The reason never quotes the row's text, since it ends up in logs."""


@dataclass(frozen=True)
class Row:
    where: str
    cells: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    problem: str | None = None
    """Set if the row could not be read."""
    note: str | None = None
    """Set if the row is not data, such as a title, and was passed over."""
    label_names: Sequence[str] = ()
    """What the file itself calls the numbers in the column of labels."""

    def with_cell(self, column: "Column", value: Any) -> "Row":
        return dataclasses.replace(self, cells={**self.cells, column.names[0]: value})


@dataclass(frozen=True)
class Column:
    """A column that a task reads, under the first of `names` that a row has."""

    key: str
    names: tuple[str, ...]
    required: bool = True
    holds: Holds | None = None

    @classmethod
    def named(cls, key: str, chosen: str | None, *defaults: str, required: bool = True) -> "Column":
        return cls(key, (chosen,) if chosen else defaults, required)

    def or_named(self, name: str) -> "Column":
        return dataclasses.replace(self, names=(*self.names, name))

    def holding(self, holds: Holds) -> "Column":
        return dataclasses.replace(self, holds=holds)

    def find(self, cells: Mapping[str, Any]) -> Any:
        for name in self.names:
            if (value := _look_up(cells, name)) is not None:
                return value
        return None

    def absent_from(self, names: Iterable[str]) -> str:
        # In a file with no header, the "names" are somebody's text.
        shown = [name if len(name) <= 32 and name.count(" ") < 3 else "..." for name in list(names)[:12]]
        return f"no {self.names[0]!r} among {', '.join(shown) or 'no columns'}; name the right column in {self.key}"


@dataclass(frozen=True)
class Record:
    """One unit of a task. Every field is a JSON value."""

    text: str
    pair: str | None = None
    answer: Any = None
    """The label, number or entities; None in unlabelled data."""
    extra: Any = None
    """Whatever else the task needs."""
    mended: str | None = dataclasses.field(default=None, compare=False)
    """A fault of its row that was put right. It is counted, and not stored."""

    def unlabelled(self) -> "Record":
        return dataclasses.replace(self, answer=None)

    def to_json(self) -> str:
        return json.dumps([self.text, self.pair, self.answer, self.extra], ensure_ascii=False)

    @classmethod
    def from_json(cls, text: str | bytes) -> "Record":
        return cls(*json.loads(text))


@dataclass(frozen=True)
class Encoded:
    """A record's examples: one, or several if it is cut into windows."""

    record: Record
    examples: list[Example]
    tokens: int = 0
    """Its length before any cut."""
    truncated: bool = False
    caution: str | None = None
    """What keeps the model from learning this record as it is, worded to follow "12 records"."""


@dataclass(frozen=True)
class CorpusEncoding:
    """How a language model's documents become one run of tokens. It travels to nodes that need no torch for it."""

    tokenizer: str
    """As `tokenizers` writes it."""
    before: tuple[int, ...]
    after: tuple[int, ...]


class Parser(Protocol):
    """The part of a task that reading needs."""

    @property
    def rules(self) -> int: ...
    def default_format(self, suffix: str) -> str | None: ...
    def columns(self, reading: ReadOptions, labelled: bool) -> dict[str, Column]: ...
    def parse(self, cells: Mapping[str, Any], labelled: bool) -> Record: ...


class Encoder(Parser, Protocol):
    """The part of a task that tokenizing needs."""

    @property
    def labels(self) -> tuple[str, ...]: ...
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
class Student(Protocol):
    """The part of a `DistillableTask` that tokenizing needs."""

    @property
    def blank_answer(self) -> Any: ...


def packed(task: Encoder, examples: list[Example]) -> list[Example]:
    """Return the examples as the task trains on them."""
    return task.pack(examples) if isinstance(task, Packer) else examples


def fold(name: str) -> str:
    """Column names match whatever their case, the spaces around them and the way that their accents are stored."""
    return unicodedata.normalize("NFC", name).strip().casefold()


def as_text(value: Any, what: str = "text", required: bool = True) -> str:
    """A cell as text. A list of sentences or paragraphs is joined by line breaks."""
    if isinstance(value, list) and all(isinstance(part, str) for part in value):
        value = "\n".join(value)
    if not isinstance(value, str | None):
        raise BadRow(f"the {what} is a {'list' if isinstance(value, list) else 'nested object'}, not text")
    text = value or ""
    if required and not text.strip():
        raise BadRow(f"the {what} is empty")
    try:
        text.encode()
    except UnicodeEncodeError:
        raise BadRow(f"the {what} holds half of a surrogate pair, which is not a character") from None
    return text


def _look_up(cells: Any, name: str) -> Any:
    """A cell by name, or by a dotted path into nested JSON such as `info.0.score`."""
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
