"""JSON and JSON Lines. Numbers and booleans come out as text, like any other cell."""

import json
from collections.abc import Iterator, Sequence
from typing import Any

from raytrain.config.data import ReadOptions
from raytrain.data.cells import Unquoted
from raytrain.data.io.formats import limits
from raytrain.data.io.formats.registry import LINE_END, Format
from raytrain.data.io.sources import Source
from raytrain.data.records import Column, Row, TaskSchema
from raytrain.errors import InputError

_DECODER = json.JSONDecoder(parse_int=Unquoted, parse_float=Unquoted, parse_constant=lambda _: None)


def read_jsonl(source: Source, reading: ReadOptions, wanted: Sequence[Column], schema: TaskSchema) -> Iterator[Row]:
    with source.open(reading.encoding) as stream:
        for number, line in limits.read_table_lines(stream, source.name):
            where = f"{source.name}:{number}"
            if not line.strip():
                continue
            if number == 1 and line.lstrip().startswith("["):
                raise InputError(f"{source.name} holds a JSON array, not one object a line. Set data.format: json.")
            if len(line) > limits.ROW_VALUES and sum(map(line.count, ",[{")) > limits.ROW_VALUES:
                raise limits.limit_error(where, "a row", limits.ROW_VALUES, "commas and brackets")
            try:
                yield row_from_object(where, _DECODER.decode(line))
            except json.JSONDecodeError as error:
                yield Row(where, problem=f"not valid JSON ({error.msg}, column {error.colno})")
            except RecursionError:
                yield Row(where, problem=_too_deep())


def read_json(source: Source, reading: ReadOptions, wanted: Sequence[Column], schema: TaskSchema) -> Iterator[Row]:
    """Read an array of records or an object of records keyed by id, at the top of the file or under one key."""
    if _has_one_object_a_line(source, reading):
        yield from read_jsonl(source, reading, wanted, schema)
        return
    with source.open(reading.encoding) as stream:
        stream.buffer.seek(limits.JSON_BYTES)  # a gzipped file is unpacked up to here, and nothing of it is kept
        if stream.buffer.read(1):
            advice = "JSON is read whole, so save it as JSON Lines."
            raise limits.limit_error(source.name, "the file", limits.JSON_BYTES >> 20, "MB", advice)
        stream.seek(0)
        text = stream.read()
    try:
        tree = _DECODER.decode(text) if text.strip() else []
    except json.JSONDecodeError as error:
        raise InputError(f"{source.name}:{error.lineno}: not valid JSON ({error.msg}, column {error.colno}).") from None
    except RecursionError:
        raise InputError(f"{source.name} is {_too_deep()}.") from None
    for number, item in enumerate(_find_records(source, tree, reading, wanted), 1):
        yield row_from_object(f"{source.name}, record {number}", item)


def _has_one_object_a_line(source: Source, reading: ReadOptions) -> bool:
    with source.open(reading.encoding) as stream:
        first, second = (stream.readline(limits.JSON_BYTES // 16).strip() for _ in range(2))
    return first.startswith("{") and first.endswith("}") and second.startswith("{")


def _find_records(source: Source, tree: Any, reading: ReadOptions, wanted: Sequence[Column]) -> list[Any]:
    if reading.records:
        tree = Column("data.records", (reading.records,)).find(tree)
    elif isinstance(tree, dict):
        is_label_studio_task = isinstance(tree.get("data"), dict) and tree.keys() & {"annotations", "completions"}
        if isinstance(wanted[0].find(tree), str) or is_label_studio_task:
            return [tree]
        lists = [value for value in tree.values() if isinstance(value, list) and value and isinstance(value[0], dict)]
        tree = lists[0] if len(lists) == 1 else tree
    if isinstance(tree, dict) and all(isinstance(value, dict) for value in tree.values()):
        return list(tree.values())
    if isinstance(tree, list):
        return tree
    raise InputError(f"Cannot find the records in {source.name}. Name the key that holds them in data.records.")


def row_from_object(where: str, item: Any) -> Row:
    """Return the row for a decoded object, with its numbers and booleans as text."""
    if not isinstance(item, dict):
        return Row(where, problem="expected an object with named values")
    try:
        return Row(where, _as_cell(item, where, 0))
    except RecursionError:
        return Row(where, problem=_too_deep())


def _too_deep() -> str:
    return f"nested too deeply; the limit is {limits.DEPTH} levels"


def _as_cell(value: Any, where: str, depth: int) -> Any:
    if isinstance(value, str) and len(value) > limits.CELL_CHARACTERS:
        raise limits.limit_error(where, "a cell", limits.CELL_CHARACTERS)
    if value is None or isinstance(value, str):
        return value
    if isinstance(value, dict | list | tuple) and depth >= limits.DEPTH:
        raise RecursionError
    if isinstance(value, dict):
        return {key: _as_cell(item, where, depth + 1) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_as_cell(item, where, depth + 1) for item in value]
    if isinstance(value, bytes):
        return value.decode(errors="surrogateescape")  # refused later, if a task reads this column
    if value != value:  # NaN is how a data frame writes an empty cell
        return None
    if isinstance(value, bool):
        return Unquoted(json.dumps(value))
    return Unquoted(value) if isinstance(value, int | float) else str(value)


JSONL = Format(
    "jsonl", read_jsonl, suffixes=(".jsonl", ".ndjson"), record_end=lambda source, reading: LINE_END, may_be_export=True
)
JSON = Format("json", read_json, suffixes=(".json",), may_be_export=True)
