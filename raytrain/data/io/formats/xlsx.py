"""Excel workbooks. A cell is the text that Excel shows in it."""

import datetime
import functools
import itertools
import re
import warnings
import zipfile
import zlib
from collections.abc import Iterator, Sequence
from contextlib import closing
from typing import Any, NamedTuple
from xml.etree import ElementTree

from raytrain.config.data import ReadOptions
from raytrain.config.validation import some
from raytrain.data.io.formats.delimited import HEADER_WITHIN_LINES
from raytrain.data.io.formats.number_formats import format_general, format_number, format_time
from raytrain.data.io.formats.registry import Format
from raytrain.data.io.sources import Source
from raytrain.data.records import Column, Row, TaskSchema, fold
from raytrain.errors import InputError

MAX_UNPACKED_BYTES = 200 << 20
MAX_COMPRESSION_RATIO = 200
"""Real sheets shrink about tenfold."""

_SMALL_BYTES = 10 << 20
_STREAMED_PARTS = re.compile(
    r"xl/(worksheets/[^/]+|sharedStrings.xml|calcChain.xml|(pivotCache|externalLinks)/.*)", re.I
)
_PARTS_WITH_ROWS = re.compile(r"xl/(worksheets/[^/]+|sharedStrings.xml)", re.I)
_ROWS_IN_A_SHEET = 1 << 20
_COMPOUND_FILE = b"\xd0\xcf\x11\xe0"
_DAMAGE_ERRORS = (
    zipfile.BadZipFile, zlib.error, SyntaxError, LookupError, ValueError, TypeError, AttributeError, RuntimeError
)  # fmt: skip


class _Table(NamedTuple):
    sheet: Any
    names: list[str]
    header_row: int
    """The row is counted from 1. It is 0 if the sheet has no header."""


def read_xlsx(source: Source, reading: ReadOptions, wanted: Sequence[Column], schema: TaskSchema) -> Iterator[Row]:
    import openpyxl

    with source.path.open("rb") as file:
        if file.read(4) == _COMPOUND_FILE:
            raise InputError(f"{source.name} has a password, or is an old .xls file. Save it as a plain .xlsx.")
        try:
            with zipfile.ZipFile(file) as archive:
                _refuse_large(source, archive)
                warnings.filterwarnings("ignore", module="openpyxl")  # about what it would lose in saving the file
                with closing(openpyxl.load_workbook(file, read_only=True, data_only=True, keep_links=False)) as book:
                    table = _find_table(source, book, reading, wanted)
                    numbers = schema.answers if schema.kind == "number" else ()
                    yield from _rows(source, table, archive, wanted, numbers)
        except _DAMAGE_ERRORS:
            raise InputError(f"{source.name} is damaged, or is not an Excel workbook.") from None


def _refuse_large(source: Source, archive: zipfile.ZipFile) -> None:
    """Refuse a workbook that is over a limit. No part is unpacked beyond its stated size, so sizes can be trusted."""
    parts = [part for part in archive.infolist() if not part.filename.startswith(("xl/media/", "xl/embeddings/"))]
    advice = "Save the sheet as CSV."
    if sum(part.file_size for part in parts) > MAX_UNPACKED_BYTES:
        raise InputError(f"{source.name} unpacks to over {MAX_UNPACKED_BYTES >> 20} MB, which is the limit. {advice}")
    for part in (part for part in parts if part.file_size > _SMALL_BYTES):
        if part.file_size > MAX_COMPRESSION_RATIO * part.compress_size:
            raise InputError(
                f"{source.name} unpacks to over {MAX_COMPRESSION_RATIO} times its size, which is the limit. {advice}"
            )
        if not _STREAMED_PARTS.fullmatch(part.filename):
            raise InputError(f"{source.name} has over {_SMALL_BYTES >> 20} MB of styles or the like. {advice}")
        if _PARTS_WITH_ROWS.fullmatch(part.filename):  # a row, or a shared string, is parsed whole
            with archive.open(part) as stream:
                for block in iter(functools.partial(stream.read, _SMALL_BYTES), b""):
                    if len(block) == _SMALL_BYTES and b"row>" not in block and b"si>" not in block:
                        raise InputError(f"{source.name} has a row of over {_SMALL_BYTES >> 20} MB. {advice}")


def _find_table(source: Source, book: Any, reading: ReadOptions, wanted: Sequence[Column]) -> _Table:
    """Find the one sheet that has the wanted columns, and its header."""
    titles = some([sheet.title for sheet in book.worksheets])
    if reading.sheet is None:
        sheets = [sheet for sheet in book.worksheets if sheet.sheet_state == "visible"]
    else:
        sheets = [sheet for sheet in book.worksheets if fold(sheet.title) == fold(reading.sheet)]
        if not sheets:
            raise InputError(f"{source.name} has no sheet {reading.sheet!r}. Set data.sheet to one of {titles}.")
    heads = {sheet: head for sheet in sheets if (head := _first_rows(sheet))}
    if not heads:
        raise InputError(f"{source.name} has nothing in the first {HEADER_WITHIN_LINES} rows of the sheet.")
    required = [column for column in wanted if column.required]
    tables = [
        _Table(sheet, *found) for sheet, head in heads.items() if (found := _find_header(head, required, reading))
    ]
    if len(tables) > 1:
        fitting = some([table.sheet.title for table in tables])
        raise InputError(f"{source.name} has several sheets that could be meant: {fitting}. Name one in data.sheet.")
    if not tables:
        sheet, head = next(iter(heads.items()))
        fullest_row = max(head.values(), key=lambda row: sum(map(bool, row)))
        names = [name for name in reading.columns or fullest_row if name]
        column = next((each for each in required if each.find(dict.fromkeys(names, "")) is None), required[0])
        raise InputError(
            f"{source.name}, sheet {sheet.title}: {column.absent_from(names)}, or list the columns in data.columns "
            f"if it has no header. The sheets are {titles}."
        )
    (table,) = tables
    folded = [fold(name) for name in table.names]
    if twice := [name for column in wanted for name in column.names if folded.count(fold(name)) > 1]:
        raise InputError(f"{source.name}: two columns are called {twice[0]!r}. Rename one.")
    return table


def _first_rows(sheet: Any) -> dict[int, list[str]]:
    """Return the rows that could be the header, by their numbers."""
    sheet.reset_dimensions()  # some programs state them wrongly, and rows would be lost
    rows = {}
    for number, row in enumerate(itertools.islice(sheet.iter_rows(), HEADER_WITHIN_LINES), 1):
        texts = [_cell_text(cell).strip() for cell in row]
        if any(texts):
            rows[number] = texts
    return rows


def _find_header(
    head: dict[int, list[str]], required: list[Column], reading: ReadOptions
) -> tuple[list[str], int] | None:
    """Return the names and the number of the first row that names every required column."""
    rows = list(head.items())
    if reading.columns:
        if len(required) == 1:
            rows = rows[:1]  # one matching cell further down a sheet with no header is data
        rows.append((0, list(reading.columns)))
    for number, names in rows:
        if all(column.find(dict.fromkeys(names, "")) is not None for column in required):
            return names[: max(index for index, name in enumerate(names) if name) + 1], number
    return None


def _rows(
    source: Source, table: _Table, archive: zipfile.ZipFile, wanted: Sequence[Column], numbers: Sequence[Column]
) -> Iterator[Row]:
    sheet, names, header = table
    indices = {name: index for index, name in enumerate(names) if name}
    read = {column.find(indices) for column in wanted} - {None}
    as_numbers = {column.find(indices) for column in numbers} - {None}
    merged, uncalculated = _scan_sheet(archive, sheet)
    spanning: dict[int, tuple[int, str]] = {}
    for number, row in enumerate(sheet.iter_rows(max_col=len(names)), 1):
        if number > _ROWS_IN_A_SHEET:
            raise InputError(f"{source.name} has more rows than the {_ROWS_IN_A_SHEET:,} that Excel allows.")
        where = f"{source.name}, sheet {sheet.title}, row {number}"
        texts = {index: _cell_text(row[index], is_quantity=index in as_numbers) for index in indices.values()}
        if number > header and any((number, index) in uncalculated for index in read):
            yield Row(where, problem="a formula has never been calculated; open the workbook in Excel and save it")
        elif number < header and any(cell.value for cell in row):
            yield Row(where, note="passed over, as it is above the header")
        elif number <= header or not any(text.strip() for text in texts.values()):
            continue
        elif header and all(fold(text) == fold(names[index]) for index, text in texts.items()):
            yield Row(where, note="passed over, as it repeats the header")
        else:
            spanning |= {index: (merged[number, index], texts[index]) for index in read if (number, index) in merged}
            for index, (last, text) in spanning.items():
                if number <= last:
                    texts[index] = text
            if any(row[index].data_type == "e" for index in read):
                yield Row(where, problem="a cell shows an error of Excel's, such as #N/A")
            else:
                yield Row(where, {name: texts[index] for name, index in indices.items()})


def _scan_sheet(archive: zipfile.ZipFile, sheet: Any) -> tuple[dict[tuple[int, int], int], set[tuple[int, int]]]:
    """Return the last row of each merged cell, and the formulas that have no result, by row and column.

    openpyxl tells neither while it streams.
    """
    from openpyxl.utils.cell import coordinate_to_tuple, range_boundaries

    merged = {}
    uncalculated = set()
    with archive.open(sheet._worksheet_path) as part:
        for _, element in ElementTree.iterparse(part):
            tag = element.tag.rpartition("}")[2]
            if tag == "mergeCell":
                column, first, _, last = range_boundaries(element.attrib["ref"])
                merged[first, column - 1] = last
            elif tag == "c" and len(element) and element[0].tag.endswith("}f"):
                if not element.findtext("{*}v") and element.get("t") != "str" and "r" in element.attrib:
                    row, column = coordinate_to_tuple(element.attrib["r"])
                    uncalculated.add((row, column - 1))
            elif tag == "row":
                element.clear()
    return merged, uncalculated


def _cell_text(cell: Any, is_quantity: bool = False) -> str:
    """Return what Excel shows. A quantity to be learnt keeps all its digits, and has no currency or percent sign."""
    value = cell.value
    if isinstance(value, bool):
        return str(value).upper()
    if isinstance(value, int | float):
        return format_general(value) if is_quantity else format_number(value, cell.number_format or "General")
    if isinstance(value, datetime.date | datetime.time | datetime.timedelta):
        return format_time(value, cell.number_format or "General")
    return re.sub(r"_x00([01][0-9A-F])_", lambda found: chr(int(found[1], 16)), value or "")  # control characters


XLSX = Format("xlsx", read_xlsx, suffixes=(".xlsx", ".xlsm"))
