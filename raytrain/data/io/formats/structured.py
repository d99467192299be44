"""JSON, JSON Lines and Parquet. Numbers and booleans come out as text, like any other cell."""

import dataclasses
import json
import re
from collections.abc import Iterator, Sequence
from typing import Any

from raytrain.config.data import ReadOptions
from raytrain.data.io.class_names import class_names, with_class_names
from raytrain.data.io.formats import limits
from raytrain.data.io.sources import Source
from raytrain.data.records import ANSWER_KEYS, Column, Row, fold
from raytrain.errors import InputError

_BATCH_BYTES = 256 << 20
_DECODER = json.JSONDecoder(parse_int=str, parse_float=str, parse_constant=lambda _: None)


def read_jsonl(source: Source, reading: ReadOptions, wanted: Sequence[Column]) -> Iterator[Row]:
    with source.open(reading.encoding) as stream:
        for number, line in limits.rows_of(stream, source.name):
            where = f"{source.name}:{number}"
            if not line.strip():
                continue
            if number == 1 and line.lstrip().startswith("["):
                raise InputError(f"{source.name} holds a JSON array, not one object a line. Set data.format: json.")
            if len(line) > limits.ROW_VALUES and sum(map(line.count, ",[{")) > limits.ROW_VALUES:
                raise limits.over(where, "a row", limits.ROW_VALUES, "commas and brackets")
            try:
                yield _row(where, _DECODER.decode(line))
            except json.JSONDecodeError as error:
                yield Row(where, problem=f"not valid JSON ({error.msg}, column {error.colno})")
            except RecursionError:
                yield Row(where, problem=_too_deep())


def read_json(source: Source, reading: ReadOptions, wanted: Sequence[Column]) -> Iterator[Row]:
    """An array of records, an object of records keyed by id, or either under one key."""
    if _has_one_object_a_line(source, reading):
        yield from read_jsonl(source, reading, wanted)
        return
    with source.open(reading.encoding) as stream:
        stream.buffer.seek(limits.JSON_BYTES)  # a gzipped file is unpacked up to here, and nothing of it is kept
        if stream.buffer.read(1):
            advice = "JSON is read whole, so save it as JSON Lines."
            raise limits.over(source.name, "the file", limits.JSON_BYTES >> 20, "MB", advice)
        stream.seek(0)
        text = stream.read()
    try:
        tree = _DECODER.decode(text) if text.strip() else []
    except json.JSONDecodeError as error:
        raise InputError(f"{source.name}:{error.lineno}: not valid JSON ({error.msg}, column {error.colno}).") from None
    except RecursionError:
        raise InputError(f"{source.name} is {_too_deep()}.") from None
    for number, item in enumerate(_records(source, tree, reading, wanted), 1):
        yield _row(f"{source.name}, record {number}", item)


def read_squad(source: Source, reading: ReadOptions, wanted: Sequence[Column]) -> Iterator[Row]:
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


def read_parquet(source: Source, reading: ReadOptions, wanted: Sequence[Column]) -> Iterator[Row]:
    """The numbers of a `ClassLabel` that `datasets` wrote become its names. Those of the labels keep both."""
    import pyarrow as pa
    import pyarrow.parquet as pq

    try:
        with pq.ParquetFile(source.path) as file:
            names = {} if reading.rules == 1 else class_names(file.schema_arrow.metadata)
            label_names = _take_label_names(names, wanted)
            for number, item in enumerate(_parquet_rows(source, file), 1):
                row = _row(f"{source.name}, row {number}", with_class_names(item, names))
                yield dataclasses.replace(row, label_names=label_names) if label_names else row
    except MemoryError:  # Parquet is unpacked a page at a time, and only then can a cell be measured
        limit = f"{limits.CELL_CHARACTERS:,} characters"
        raise InputError(f"{source.name} does not unpack in memory. Is a cell over the limit of {limit}?") from None
    except pa.ArrowException as error:
        raise InputError(f"{source.name} is not a readable Parquet file: {error}") from None


def _take_label_names(names: dict[str, Any], wanted: Sequence[Column]) -> tuple[str, ...]:
    """What a number among the labels means depends on the task and on the job, so it is left for later.

    A group stays a number too, so that a split does not depend on its name.
    """
    label_names: tuple[str, ...] = ()
    for column in wanted:
        name = column.find({name: name for name in names})
        if column.key in ANSWER_KEYS and isinstance(names.get(name), tuple):
            label_names = names.pop(name)
        elif column.key == "data.split.group":
            names.pop(name, None)
    return label_names


def _parquet_rows(source: Source, file: Any) -> Iterator[dict[str, Any]]:
    """Batches are small where rows may be large."""
    for number in range(file.num_row_groups):
        group = file.metadata.row_group(number)
        chunks, rows = [group.column(index) for index in range(group.num_columns)], max(group.num_rows, 1)
        where = f"{source.name}, row group {number + 1}"
        if any(chunk.num_values > limits.ROW_VALUES * rows for chunk in chunks):
            raise limits.over(where, "a row", limits.ROW_VALUES, "values")
        if any(chunk.total_uncompressed_size > (4 * limits.CELL_CHARACTERS + 1024) * rows for chunk in chunks):
            raise limits.over(where, "a cell", limits.CELL_CHARACTERS)
        largest = max([1, *(_row_bytes(chunk, rows) for chunk in chunks)])
        for batch in file.iter_batches(min(max(_BATCH_BYTES // largest, 1), 512), [number], use_threads=False):
            if batch.num_rows == 1 and batch.nbytes > 4 * limits.ROW_CHARACTERS:
                raise limits.long_row(where)
            yield from batch.to_pylist()


def _row_bytes(chunk: Any, rows: int) -> int:
    """A value that repeats is stored once, in the column's dictionary, so any row may be as large as that is."""
    packed = chunk.data_page_offset - chunk.dictionary_page_offset if chunk.has_dictionary_page else 0
    dictionary = max(packed, 0) * chunk.total_uncompressed_size // max(chunk.total_compressed_size, 1)
    return int(dictionary + (chunk.total_uncompressed_size + 8 * chunk.num_values) // rows)


def _has_one_object_a_line(source: Source, reading: ReadOptions) -> bool:
    with source.open(reading.encoding) as stream:
        first, second = (stream.readline(limits.JSON_BYTES // 16).strip() for _ in range(2))
    return first.startswith("{") and first.endswith("}") and second.startswith("{")


def _records(source: Source, tree: Any, reading: ReadOptions, wanted: Sequence[Column]) -> list[Any]:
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
    try:
        return Row(where, _as_written(item, where, 0))
    except RecursionError:
        return Row(where, problem=_too_deep())


def _too_deep() -> str:
    return f"nested too deeply; the limit is {limits.DEPTH} levels"


def _as_written(value: Any, where: str, depth: int) -> Any:
    if isinstance(value, str) and len(value) > limits.CELL_CHARACTERS:
        raise limits.over(where, "a cell", limits.CELL_CHARACTERS)
    if value is None or isinstance(value, str):
        return value
    if isinstance(value, dict | list | tuple) and depth >= limits.DEPTH:
        raise RecursionError
    if isinstance(value, dict):
        return {key: _as_written(item, where, depth + 1) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_as_written(item, where, depth + 1) for item in value]
    if isinstance(value, bytes):
        return value.decode(errors="surrogateescape")  # refused later, if a task reads this column
    if value != value:  # NaN is how a data frame writes an empty cell
        return None
    return json.dumps(value) if isinstance(value, bool) else str(value)
