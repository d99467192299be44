"""Parquet. Numbers and booleans come out as text, as they do from JSON."""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any

from raytrain.config.data import ReadOptions
from raytrain.data.io.class_names import class_names, with_class_names
from raytrain.data.io.formats import limits
from raytrain.data.io.formats.json_files import row_from_object
from raytrain.data.io.formats.registry import Format
from raytrain.data.io.sources import Source
from raytrain.data.records import ANSWER_KEYS, Column, Row, TaskSchema
from raytrain.errors import InputError

_BATCH_BYTES = 256 << 20


def read_parquet(source: Source, reading: ReadOptions, wanted: Sequence[Column], schema: TaskSchema) -> Iterator[Row]:
    """Yield the rows, with names in place of the numbers of each `ClassLabel` column that `datasets` wrote.

    The column of labels keeps its numbers, and its names go into `Row.label_names`.
    """
    import pyarrow as pa
    import pyarrow.parquet as pq

    try:
        with pq.ParquetFile(source.path) as file:
            names = {} if reading.rules == 1 else class_names(file.schema_arrow.metadata)
            label_names = _take_label_names(names, wanted)
            for number, item in enumerate(_parquet_rows(source, file), 1):
                row = row_from_object(f"{source.name}, row {number}", with_class_names(item, names))
                yield dataclasses.replace(row, label_names=label_names) if label_names else row
    except MemoryError:  # Parquet is unpacked a page at a time, and only then can a cell be measured
        limit = f"{limits.CELL_CHARACTERS:,} characters"
        raise InputError(f"{source.name} does not unpack in memory. Is a cell over the limit of {limit}?") from None
    except pa.ArrowException as error:
        raise InputError(f"{source.name} is not a readable Parquet file: {error}") from None


def _take_label_names(names: dict[str, Any], wanted: Sequence[Column]) -> tuple[str, ...]:
    """Remove the names of the label column from `names`, and return them.

    What a number among the labels means depends on the task and on the job, so it is named later. A group stays a
    number too, so that a split does not depend on its name.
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
    """Yield the rows, reading them in smaller batches where they may be large."""
    for number in range(file.num_row_groups):
        group = file.metadata.row_group(number)
        chunks = [group.column(index) for index in range(group.num_columns)]
        rows = max(group.num_rows, 1)
        where = f"{source.name}, row group {number + 1}"
        if any(chunk.num_values > limits.ROW_VALUES * rows for chunk in chunks):
            raise limits.limit_error(where, "a row", limits.ROW_VALUES, "values")
        if any(chunk.total_uncompressed_size > (4 * limits.CELL_CHARACTERS + 1024) * rows for chunk in chunks):
            raise limits.limit_error(where, "a cell", limits.CELL_CHARACTERS)
        largest = max([1, *(_row_bytes(chunk, rows) for chunk in chunks)])
        batch_size = min(max(_BATCH_BYTES // largest, 1), 512)
        for batch in file.iter_batches(batch_size, [number], use_threads=False):
            if batch.num_rows == 1 and batch.nbytes > 4 * limits.ROW_CHARACTERS:
                raise limits.long_row_error(where)
            yield from batch.to_pylist()


def _row_bytes(chunk: Any, rows: int) -> int:
    """Estimate a row's largest size. A repeated value is stored once, in the dictionary, so that counts in full."""
    packed = chunk.data_page_offset - chunk.dictionary_page_offset if chunk.has_dictionary_page else 0
    dictionary = max(packed, 0) * chunk.total_uncompressed_size // max(chunk.total_compressed_size, 1)
    return int(dictionary + (chunk.total_uncompressed_size + 8 * chunk.num_values) // rows)


PARQUET = Format("parquet", read_parquet, suffixes=(".parquet",))
