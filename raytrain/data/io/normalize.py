"""The clean-up that rows of every format get: totals are dropped, lists are parsed and numbered labels are named."""

from collections.abc import Iterable, Iterator, Mapping

from raytrain.config.data import ReadOptions
from raytrain.data.cells import parse_cell
from raytrain.data.io.total_rows import without_totals
from raytrain.data.labels import warn_of_label_columns, with_named_labels
from raytrain.data.records import BadRow, Column, Row


def normalize_rows(rows: Iterator[Row], columns: Mapping[str, Column], reading: ReadOptions) -> Iterator[Row]:
    """Return the rows, cleaned up for a task's `columns`. Under the first release's rules, only `data.labels` acts."""
    answer = columns.get("answer")
    if reading.rules != 1:
        if answer or any(column.key == "data.label_columns" for column in columns.values()):
            rows = without_totals(rows, next(iter(columns.values())), answer)
        for column in columns.values():
            if column.holds in ("text", "document"):
                rows = _with_sentence_lists(rows, column)
        if answer and answer.holds == "classes":
            rows = warn_of_label_columns(rows, answer)
    if answer and (reading.rules != 1 or reading.labels):
        rows = with_named_labels(rows, answer, reading)
    return rows


def _with_sentence_lists(rows: Iterable[Row], column: Column) -> Iterator[Row]:
    """Parse each text that is a printed list of quoted sentences. A text such as `[1]` has no quotes, and stays."""
    for row in rows:
        cell = column.find(row.cells)
        if isinstance(cell, str) and cell.startswith(("['", '["', "array([")):
            try:
                sentences = parse_cell(cell)
            except BadRow as reason:
                row = Row(row.where, problem=str(reason))
            else:
                if isinstance(sentences, list) and all(isinstance(sentence, str) for sentence in sentences):
                    row = row.with_cell(column, sentences)
        yield row
