"""The JSON and JSON Lines exports of annotation tools, which are told apart by the shape of a file's first records."""

import itertools
from collections.abc import Iterator, Sequence

from pydantic import ValidationError

from raytrain.config.data import ReadOptions
from raytrain.data.io.formats.annotations import Annotated
from raytrain.data.io.formats.json_files import JSONL, read_json, read_jsonl
from raytrain.data.io.formats.registry import FORMATS, Format
from raytrain.data.io.sources import Source
from raytrain.data.records import BadRow, Column, Row, TaskSchema

_HEAD_RECORDS = 100
_HEAD_CHARACTERS = 5_000_000


def read_export(source: Source, reading: ReadOptions, wanted: Sequence[Column], schema: TaskSchema) -> Iterator[Row]:
    """Yield the plain records of a tool's export, which may be a JSON array even if its extension is `.jsonl`."""
    if source.suffix in JSONL.suffixes and not _is_array(source, reading):
        return read_jsonl(source, reading, wanted, schema)
    return read_json(source, reading, wanted, schema)


def with_annotations(rows: Iterator[Row], source: Source, reading: ReadOptions, schema: TaskSchema) -> Iterator[Row]:
    """Yield the rows as `Annotated` if an annotation tool wrote them, and otherwise as they are."""
    head = _take_head(rows)
    export = _export_format(head, reading, schema)
    if export and _is_read_as_plain_records(export, reading, schema):
        if export.name != "doccano" and schema.answers:
            advice = f"Set data.format: {export.name} to leave out cancelled and rejected work."
            yield Row(source.name, note=f"read as plain records, though an annotation tool wrote it. {advice}")
        export = None
    for row in itertools.chain(head, rows):
        yield _annotate(row, export, source, reading, schema) if export and row.cells else row


def _is_array(source: Source, reading: ReadOptions) -> bool:
    with source.open(reading.encoding) as stream:
        return stream.read(100).lstrip().startswith("[")


def _take_head(rows: Iterator[Row]) -> list[Row]:
    head = []
    size = 0
    for row in itertools.islice(rows, _HEAD_RECORDS):
        head.append(row)
        size += len(repr(row.cells))
        if size > _HEAD_CHARACTERS:
            break
    return head


def _export_format(head: list[Row], reading: ReadOptions, schema: TaskSchema) -> Format | None:
    """Return the tool that the job names, or else the first that recognises these rows."""
    if reading.format and FORMATS[reading.format].tool:
        return FORMATS[reading.format]
    records = [row.cells for row in head if row.cells]
    for candidate in FORMATS.values():
        if candidate.tool and candidate.tool.is_export(records, schema):
            return candidate
    return None


def _is_read_as_plain_records(export: Format, reading: ReadOptions, schema: TaskSchema) -> bool:
    if reading.format:
        return reading.format != export.name
    # The first release read these files as plain records, and could not read Label Studio's spans at all.
    return reading.rules == 1 and not (export.name == "label_studio" and schema.takes_spans)


def _annotate(row: Row, export: Format, source: Source, reading: ReadOptions, schema: TaskSchema) -> Row:
    assert export.tool
    try:
        row = Row(row.where, export.tool.cells_of(row.cells, reading))
        return export.tool.annotate(row, source.name, schema)
    except BadRow as reason:
        return Row(row.where, problem=str(reason))
    except ValidationError as error:
        path = ".".join(str(part) for part in error.errors()[0]["loc"] if "[" not in str(part))
        fault = f"the annotation is not as {export.name} writes it, at {path or 'its top'}"
        return Annotated(row.where, row.cells, fault=fault)
