"""From a file's rows as they were written to rows as they were meant, whatever the format."""

from collections.abc import Iterable, Iterator, Mapping

from raytrain.config.data import ReadOptions
from raytrain.data.cells import structured
from raytrain.data.io.total_rows import without_totals
from raytrain.data.labels import watching_for_label_columns, with_named_labels
from raytrain.data.records import BadRow, Column, Row


def interpreted(rows: Iterator[Row], columns: Mapping[str, Column], reading: ReadOptions) -> Iterator[Row]:
    """`columns` are a task's. Under the first release's rules, only `data.labels` changes anything."""
    answer = columns.get("answer")
    if reading.rules != 1:
        if answer or any(column.key == "data.label_columns" for column in columns.values()):
            rows = without_totals(rows, next(iter(columns.values())), answer)
        for column in columns.values():
            if column.holds in ("text", "document"):
                rows = _with_listed_sentences(rows, column)
        if answer and answer.holds == "classes":
            rows = watching_for_label_columns(rows, answer)
    if answer and (reading.rules != 1 or reading.labels):
        rows = with_named_labels(rows, answer, reading)
    return rows


def _with_listed_sentences(rows: Iterable[Row], column: Column) -> Iterator[Row]:
    """A text such as `[1]` has no quotes, and stays a text."""
    for row in rows:
        cell = column.find(row.cells)
        if isinstance(cell, str) and cell.startswith(("['", '["', "array([")):
            try:
                parts = structured(cell)
            except BadRow as reason:
                row = Row(row.where, problem=str(reason))
            else:
                if isinstance(parts, list) and all(isinstance(part, str) for part in parts):
                    row = row.with_cell(column, parts)
        yield row
