"""CSV, TSV and their relatives."""

import csv
import itertools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from raytrain.config.data import ReadOptions
from raytrain.data.io.formats import limits
from raytrain.data.io.formats.registry import Format
from raytrain.data.io.sources import Source
from raytrain.data.records import Column, Row, TaskSchema, fold
from raytrain.errors import InputError

HEADER_WITHIN_LINES = 50
_HEADER_CHARACTERS = 1_000_000
_STRAY_QUOTE = "Close or double the stray quote, or set data.quoting: false if quotes are plain text here."


class _BrokenTable(InputError):
    """A fault after which rows can no longer be told apart, so that it is more than one bad row."""


@dataclass(frozen=True)
class _Layout:
    separator: str
    names: list[str]
    header_line: int
    """The line is counted from 1. It is 0 if the file has no header."""
    padded: bool = False
    """Whether a space follows each separator."""


def read_csv(source: Source, reading: ReadOptions, wanted: Sequence[Column], schema: TaskSchema) -> Iterator[Row]:
    return _read(source, reading, wanted, reading.separator or ",;\t|")


def read_tsv(source: Source, reading: ReadOptions, wanted: Sequence[Column], schema: TaskSchema) -> Iterator[Row]:
    return _read(source, reading, wanted, reading.separator or "\t,;|")


def _read(source: Source, reading: ReadOptions, wanted: Sequence[Column], separators: str) -> Iterator[Row]:
    csv.field_size_limit(limits.CELL_CHARACTERS)
    with source.open(reading.encoding, newline="") as stream:
        lines = itertools.islice(limits.read_table_lines(stream, source.name), HEADER_WITHIN_LINES)
        head = [line[:_HEADER_CHARACTERS] for _, line in lines]
    if not any(line.strip() for line in head):
        return
    layout = _find_layout(source, head, reading, wanted, separators)
    for number, line in enumerate(head[: max(layout.header_line - 1, 0)], 1):
        if line.strip(f"{layout.separator} \r\n"):
            yield Row(f"{source.name}:{number}", note="passed over, as it is above the header")
    quoting = reading.quoting
    if quoting is None:
        quoting = layout.separator in ",;" or _uses_quoting(source, reading, layout)
    width = len(layout.names)
    header = [fold(name) for name in layout.names]
    for number, _, cells in _split_rows(source, reading, layout, quoting):
        where = f"{source.name}:{number}"
        if not any(cell.strip() for cell in cells):
            continue
        if layout.header_line and len(cells) == width and _repeats_header(cells, header):
            yield Row(where, note="passed over, as it repeats the header")
        elif any(cell.strip() for cell in cells[width:]):
            hint = f"a cell holds {layout.separator!r} and is not in quotes"
            yield Row(where, problem=f"{len(cells)} cells where {width} are expected; perhaps {hint}")
        else:
            yield Row(where, dict(zip(layout.names, cells, strict=False)))


def _repeats_header(cells: list[str], header: list[str]) -> bool:
    return all(fold(cell) == name for cell, name in zip(cells, header, strict=True))


def _split_rows(
    source: Source, reading: ReadOptions, layout: _Layout, quoting: bool
) -> Iterator[tuple[int, str, list[str]]]:
    """Yield the first line number, the raw text and the cells of each row below the header."""
    raw: list[str] = []
    number = layout.header_line + 1
    characters = values = 0

    def too_large(what: str, limit: int, unit: str = "characters") -> _BrokenTable:
        advice = f"If a quote was left open, it is not one {what}. {_STRAY_QUOTE}" if len(raw) > 1 else ""
        return _BrokenTable(str(limits.limit_error(f"{source.name}:{number}", f"a {what}", limit, unit, advice)))

    def recording_lines(lines: Iterable[tuple[int, str]]) -> Iterator[str]:
        nonlocal characters, values
        for _, line in lines:
            raw.append(line)
            characters += len(line)
            values += line.count(layout.separator) + 1
            if characters > limits.ROW_CHARACTERS:
                raise too_large("row", limits.ROW_CHARACTERS)
            if values > limits.ROW_VALUES:
                raise too_large("row", limits.ROW_VALUES, "separators and line breaks")
            yield line

    with source.open(reading.encoding, newline="") as stream:
        reader = csv.reader(
            recording_lines(itertools.islice(limits.read_table_lines(stream, source.name), layout.header_line, None)),
            delimiter=layout.separator,
            quoting=csv.QUOTE_MINIMAL if quoting else csv.QUOTE_NONE,
            skipinitialspace=layout.padded,
            strict=True,
        )
        try:
            for cells in reader:
                yield number, "".join(raw), cells
                number += len(raw)
                characters = values = 0
                raw.clear()
        except csv.Error as error:
            if "field limit" in str(error):
                raise too_large("cell", limits.CELL_CHARACTERS) from None
            raise _BrokenTable(f"{source.name}:{number}: broken quoting ({error}). {_STRAY_QUOTE}") from None


def _find_layout(
    source: Source, head: list[str], reading: ReadOptions, wanted: Sequence[Column], separators: str
) -> _Layout:
    """Find the separator and the header, which is the first line that names every column that the task needs."""
    required = [column for column in wanted if column.required]
    lines = [(number, line) for number, line in enumerate(head, 1) if line.strip()]
    for (number, line), separator in itertools.product(lines, separators):
        padded = separator in line and line.count(separator) == line.count(f"{separator} ")
        names = _split_line(line, separator, padded)
        folded = [fold(name) for name in names]
        if all(any(fold(name) in folded for name in column.names) for column in required):
            if reading.columns and len(required) == 1 and number != lines[0][0]:
                break  # one matching cell further down a file with no header is data
            if twice := [name for column in wanted for name in column.names if folded.count(fold(name)) > 1]:
                raise InputError(f"{source.name}:{number}: two columns are called {twice[0]!r}. Rename one.")
            return _Layout(separator, [name.strip() for name in names], number, padded)

    def score(separator: str) -> int:
        widths = [len(_split_line(line, separator)) for _, line in lines]
        return widths.count(len(reading.columns)) if reading.columns else widths[0]

    separator = max(separators, key=score)
    names = list(reading.columns or _split_line(lines[0][1], separator))
    for column in required:
        if column.find(dict.fromkeys(names, "")) is None:
            advice = "" if reading.columns else ", or list the columns in data.columns if the file has no header"
            raise InputError(f"{source.name}: {column.absent_from(names)}{advice}.")
    return _Layout(separator, names, 0)


def _split_line(line: str, separator: str, padded: bool = False) -> list[str]:
    return next(csv.reader([line], delimiter=separator, skipinitialspace=padded))


def _uses_quoting(source: Source, reading: ReadOptions, layout: _Layout) -> bool:
    """Return whether a program that quotes cells wrote this file.

    It must read cleanly with quoting, and show a reason for it: a quoted cell that needs its quotes, or quotes on
    every row. Otherwise a text that merely opens with a quote would lose it, or swallow the rows below.
    """
    needed = False
    rows = quoted_rows = 0
    width = len(layout.names)
    separator = layout.separator
    try:
        for _, raw, cells in _split_rows(source, reading, layout, quoting=True):
            if cells:
                rows += 1
            if '"' not in raw:
                continue
            lines = raw.rstrip("\r\n").split("\n")
            if len(lines) > 1 and width > 1 and all(line.count(separator) == width - 1 for line in lines):
                return False  # each line is a whole row by itself
            quoted = {cell for cell in set(cells) if '"{}"'.format(cell.replace('"', '""')) in raw}
            if any('"' in cell and cell not in quoted for cell in cells):
                return False  # a program that quotes would have quoted this cell
            needed = needed or any(set(cell) & {separator, '"', "\n"} for cell in quoted)
            if quoted:
                quoted_rows += 1
    except _BrokenTable:
        return False
    return needed or quoted_rows == rows


CSV = Format("csv", read_csv, suffixes=(".csv",))
TSV = Format("tsv", read_tsv, suffixes=(".tsv", ".tab"))
