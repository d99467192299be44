"""What a file format declares about itself, and the table of all formats."""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from raytrain.config.data import Data, ReadOptions
from raytrain.config.validation import suggest
from raytrain.data.io.formats.annotations import Annotated
from raytrain.data.io.sources import Source
from raytrain.data.records import Column, Row, TaskSchema
from raytrain.errors import InputError

LINE_END = re.compile(rb"\n")


@dataclass(frozen=True)
class AnnotationTool:
    """The functions that turn the JSON records of a tool's export into annotated rows."""

    is_export: Callable[[Sequence[Mapping[str, Any]], TaskSchema], bool]
    """Says whether the tool wrote a file, given its first records."""
    cells_of: Callable[[Mapping[str, Any], ReadOptions], dict[str, Any]]
    """Returns the cells of a record, with its text where a task will look for it."""
    annotate: Callable[[Row, str, TaskSchema], Annotated]
    """Returns a row with its annotations, given those cells and the name of the file."""


@dataclass(frozen=True)
class Format:
    """A file format. The docstring of this package shows how to add one."""

    name: str
    """The value of `data.format` that chooses it, in lower case."""
    read: Callable[[Source, ReadOptions, Sequence[Column], TaskSchema], Iterator[Row]]
    """Yields the rows of a file, given the job's settings, the columns that are wanted and the task's schema."""
    suffixes: tuple[str, ...] = ()
    """The extensions that choose it when the job names no format, in lower case and without `.gz`."""
    record_end: Callable[[Source, ReadOptions], re.Pattern[bytes] | None] | None = None
    """Returns the bytes that end a record. With these, a large corpus file is split by byte range among the nodes."""
    recognizes: Callable[[Source], bool] | None = None
    """Says from its content whether a file with an unknown extension is in this format."""
    may_be_export: bool = False
    """Whether annotation tools write this format, so that a file's first records are tested for each tool's shape."""
    tool: AnnotationTool | None = None
    """This is set if the format is an annotation tool's JSON export."""


FORMATS: dict[str, Format] = {}
FORMAT_OF_SUFFIX: dict[str, str] = {}


def register(new: Format) -> None:
    """Make a format known by its name and its suffixes, none of which may be taken."""
    taken = ({new.name} & FORMATS.keys()) | (set(new.suffixes) & FORMAT_OF_SUFFIX.keys())
    if taken:
        raise ValueError(f"Cannot register {new.name}: another format has {', '.join(sorted(taken))}.")
    FORMATS[new.name] = new
    FORMAT_OF_SUFFIX.update(dict.fromkeys(new.suffixes, new.name))


def format_named(name: str, key: str = "data.format") -> Format:
    """Return a format, or refuse the job's `key` with the nearest name."""
    if name not in FORMATS:
        raise InputError(
            f"{key}: unknown format {name!r:.60}.{suggest(name, FORMATS)} Choose from {', '.join(FORMATS)}."
        )
    return FORMATS[name]


def check_formats(reading: ReadOptions, section: str = "data") -> None:
    """Refuse an unknown format anywhere in a section of the job. This opens no file."""
    if reading.format is not None:
        format_named(reading.format, f"{section}.format")
    if reading.collection and reading.collection.format is not None:
        format_named(reading.collection.format, f"{section}.collection.format")
    if isinstance(reading, Data):
        for name, corpus in reading.mix.items():
            check_formats(corpus, f"{section}.mix.{name}")
