"""JSON, JSON Lines and Parquet. Numbers and booleans come out as text, like any other cell."""

import json
import re
from collections.abc import Iterator, Sequence
from typing import Any

from raytrain.config.data import Reading
from raytrain.data.records import Column, Row, fold
from raytrain.data.sources import Source
from raytrain.errors import InputError

MAX_JSON_BYTES = 256 << 20

_DECODER = json.JSONDecoder(parse_int=str, parse_float=str, parse_constant=lambda _: None)


def read_jsonl(source: Source, reading: Reading, wanted: Sequence[Column]) -> Iterator[Row]:
    with source.open(reading.encoding) as stream:
        for number, line in enumerate(stream, 1):
            where = f"{source.name}:{number}"
            if not line.strip():
                continue
            if number == 1 and line.lstrip().startswith("["):
                raise InputError(f"{source.name} holds a JSON array, not one object a line. Set data.format: json.")
            try:
                yield _row(where, _DECODER.decode(line))
            except json.JSONDecodeError as error:
                yield Row(where, problem=f"not valid JSON ({error.msg}, column {error.colno})")
            except RecursionError:
                yield Row(where, problem="nested too deeply")


def read_json(source: Source, reading: Reading, wanted: Sequence[Column]) -> Iterator[Row]:
    """An array of records, an object of records keyed by id, or either under one key."""
    if _has_one_object_a_line(source, reading):
        yield from read_jsonl(source, reading, wanted)
        return
    too_large = InputError(f"{source.name} is over 256 MB, and JSON is read whole. Save it as JSON Lines.")
    if source.path.stat().st_size > MAX_JSON_BYTES:
        raise too_large
    with source.open(reading.encoding) as stream:
        text = stream.read(MAX_JSON_BYTES + 1)
    if len(text) > MAX_JSON_BYTES:
        raise too_large
    try:
        tree = _DECODER.decode(text) if text.strip() else []
    except json.JSONDecodeError as error:
        raise InputError(f"{source.name}:{error.lineno}: not valid JSON ({error.msg}, column {error.colno}).") from None
    except RecursionError:
        raise InputError(f"{source.name} is nested too deeply.") from None
    for number, item in enumerate(_records(source, tree, reading, wanted), 1):
        yield _row(f"{source.name}, record {number}", item)


def read_squad(source: Source, reading: Reading, wanted: Sequence[Column]) -> Iterator[Row]:
    """A row for each question, with the cells of its paragraph and its article. Flat records pass as they are."""
    for row in read_json(source, reading, wanted):
        yield from _flattened(row, ["paragraphs", "qas"])


def _flattened(row: Row, levels: list[str]) -> Iterator[Row]:
    key = next((key for key in row.cells if fold(key) in levels), None)
    if key is None or not isinstance(row.cells[key], list):
        yield row
        return
    shared = {name: value for name, value in row.cells.items() if name != key}
    for number, item in enumerate(row.cells[key], 1):
        if not isinstance(item, dict):
            yield Row(f"{row.where}.{number}", problem="expected an object with named values")
            continue
        name = item.get("id")
        named = f" (id {name})" if isinstance(name, str) and re.fullmatch(r"[\w.-]{1,64}", name) else ""
        yield from _flattened(Row(f"{row.where}.{number}{named}", shared | item), levels[levels.index(fold(key)) + 1 :])


def read_parquet(source: Source, reading: Reading, wanted: Sequence[Column]) -> Iterator[Row]:
    import pyarrow as pa
    import pyarrow.parquet as pq

    try:
        with pq.ParquetFile(source.path) as file:
            items = (item for batch in file.iter_batches(batch_size=512) for item in batch.to_pylist())
            for number, item in enumerate(items, 1):
                yield _row(f"{source.name}, row {number}", item)
    except pa.ArrowException as error:
        raise InputError(f"{source.name} is not a readable Parquet file: {error}") from None


def _has_one_object_a_line(source: Source, reading: Reading) -> bool:
    with source.open(reading.encoding) as stream:
        first, second = (stream.readline(MAX_JSON_BYTES // 16).strip() for _ in range(2))
    return first.startswith("{") and first.endswith("}") and second.startswith("{")


def _records(source: Source, tree: Any, reading: Reading, wanted: Sequence[Column]) -> list[Any]:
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


def _row(where: str, item: Any) -> Row:
    if not isinstance(item, dict):
        return Row(where, problem="expected an object with named values")
    return Row(where, _as_written(item))


def _as_written(value: Any) -> Any:
    if value is None or isinstance(value, str):
        return value
    if isinstance(value, dict):
        return {key: _as_written(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_as_written(item) for item in value]
    if isinstance(value, bytes):
        return value.decode(errors="surrogateescape")  # refused later, if a task reads this column
    if value != value:  # NaN is how a data frame writes an empty cell
        return None
    return json.dumps(value) if isinstance(value, bool) else str(value)
