"""Predictions as CSV, TSV or Parquet.

A table's columns come first, but the last prediction may be the only one that is `truncated`, or that has an entity.
So the rows wait in a nameless temporary file until all have been seen.
"""

import csv
import io
import itertools
import json
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from raytrain.data.spreadsheets import escape_formula

Cells = dict[str, Any]

_GROUP_BYTES = 8 << 20


def as_cell(value: Any) -> Any:
    """Turn a list or an object into its JSON, and half of a surrogate pair into its escape."""
    text = json.dumps(value, ensure_ascii=False) if isinstance(value, list | tuple | dict) else value
    return text.encode(errors="backslashreplace").decode() if isinstance(text, str) else text


def delimited(rows: Iterable[Cells], separator: str, scratch: Path | None) -> Iterator[str]:
    """Yield the header and then a line for each row. An object has a column for each of its keys."""
    names: Cells = {}
    with tempfile.TemporaryFile("w+", encoding="ascii", dir=scratch) as waiting:
        for row in map(_flatten, rows):
            names |= dict.fromkeys(row)
            print(json.dumps(row), file=waiting)
        waiting.seek(0)
        lines = ([row.get(name) for name in names] for row in map(json.loads, waiting))
        for cells in itertools.chain([list(names)] if names else [], lines):
            line = io.StringIO()
            csv.writer(line, delimiter=separator).writerow(escape_formula(as_cell(cell)) for cell in cells)
            yield line.getvalue()


def write_parquet(rows: Iterable[Cells], file: Path) -> None:
    """Write the rows with a schema that fits them all, a group of rows at a time."""
    import pyarrow as pa
    import pyarrow.parquet as pq

    with tempfile.TemporaryFile("w+", encoding="ascii", dir=file.parent) as waiting:
        waiting.writelines(f"{json.dumps(row)}\n" for row in rows)

        def groups() -> Iterator[list[Cells]]:
            waiting.seek(0)
            while lines := waiting.readlines(_GROUP_BYTES):
                yield list(map(json.loads, lines))

        schema = pa.schema([])
        for group in groups():
            schema = pa.unify_schemas([schema, pa.schema(pa.infer_type(group))], promote_options="permissive")
        with pq.ParquetWriter(file, schema) as writer:
            for group in groups():
                writer.write_table(pa.Table.from_pylist(group, schema))


def _flatten(row: Cells) -> Cells:
    flat: Cells = {}
    for name, value in row.items():
        if isinstance(value, dict):
            flat |= {f"{name}.{key}": each for key, each in value.items()}
        else:
            flat[name] = value
    return flat
