"""Annotation tools that export JSON or JSON Lines, told apart by the shape of a file's first records."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Protocol

from pydantic import ValidationError

from raytrain.config.data import ReadOptions
from raytrain.data.io.formats import doccano, label_studio, prodigy
from raytrain.data.io.formats.annotations import Annotated, Need
from raytrain.data.io.sources import Source
from raytrain.data.records import BadRow, Row

_RECORDS_GLANCED_AT = 100
_CHARACTERS_GLANCED_AT = 5_000_000


class Tool(Protocol):
    def is_export(self, head: Sequence[Mapping[str, Any]], need: Need) -> bool: ...
    def cells_of(self, item: Mapping[str, Any], reading: ReadOptions) -> dict[str, Any]: ...
    def annotated(self, row: Row, source: str, need: Need) -> Annotated: ...


TOOLS: dict[str, Tool] = {"prodigy": prodigy, "label_studio": label_studio, "doccano": doccano}


def as_export(rows: Iterator[Row], source: Source, reading: ReadOptions, need: Need) -> Iterator[Row]:
    """The rows as the tool that wrote them meant them, or as they are if none did."""
    head = _head(rows)
    rows, items = itertools.chain(head, rows), [row.cells for row in head if row.cells]
    if reading.format in TOOLS:
        name: str | None = reading.format
    else:
        name = next((name for name, tool in TOOLS.items() if tool.is_export(items, need)), None)
        # The first release read these files as plain records, and could not read Label Studio's spans at all.
        is_as_before = reading.rules == 1 and not (name == "label_studio" and need.takes_spans)
        if name and (reading.format or is_as_before):
            if name != "doccano" and need.answers:
                advice = f"Set data.format: {name} to leave out cancelled and rejected work."
                yield Row(source.name, note=f"read as plain records, though an annotation tool wrote it. {advice}")
            name = None
    for row in rows:
        yield _annotated(row, name, source, reading, need) if name and row.cells else row


def _head(rows: Iterator[Row]) -> list[Row]:
    head, size = [], 0
    for row in itertools.islice(rows, _RECORDS_GLANCED_AT):
        head.append(row)
        size += len(repr(row.cells))
        if size > _CHARACTERS_GLANCED_AT:
            break
    return head


def _annotated(row: Row, name: str, source: Source, reading: ReadOptions, need: Need) -> Row:
    try:
        row = Row(row.where, TOOLS[name].cells_of(row.cells, reading))
        return TOOLS[name].annotated(row, source.name, need)
    except BadRow as reason:
        return Row(row.where, problem=str(reason))
    except ValidationError as error:
        place = ".".join(str(part) for part in error.errors()[0]["loc"] if "[" not in str(part))
        return Annotated(
            row.where, row.cells, fault=f"the annotation is not as {name} writes it, at {place or 'its top'}"
        )
