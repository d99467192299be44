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
from typing import Any
from xml.etree import ElementTree

from raytrain.config.data import ReadOptions
from raytrain.config.validation import some
from raytrain.data.io.formats.delimited import HEADER_WITHIN_LINES
from raytrain.data.io.formats.number_formats import plain_number, shown_number, shown_time
from raytrain.data.io.formats.registry import Format
from raytrain.data.io.sources import Source
from raytrain.data.records import Column, Row, TaskSchema, fold
from raytrain.errors import InputError

MAX_UNPACKED_BYTES = 200 << 20
MAX_PACKING = 200
"""Real sheets shrink about tenfold."""

_SMALL_BYTES = 10 << 20
_STREAMED = re.compile(r"xl/(worksheets/[^/]+|sharedStrings.xml|calcChain.xml|(pivotCache|externalLinks)/.*)", re.I)
_ROWS = re.compile(r"xl/(worksheets/[^/]+|sharedStrings.xml)", re.I)
_ROWS_IN_A_SHEET = 1 << 20
_COMPOUND_FILE = b"\xd0\xcf\x11\xe0"
_DAMAGE = (
    zipfile.BadZipFile, zlib.error, SyntaxError, LookupError, ValueError, TypeError, AttributeError, RuntimeError
)  # fmt: skip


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
                    sheet, names, header = _find_table(source, book, reading, wanted)
                    numbers = schema.answers if schema.kind == "number" else ()
                    yield from _rows(source, sheet, archive, names, header, wanted, numbers)
        except _DAMAGE:
            raise InputError(f"{source.name} is damaged, or is not an Excel workbook.") from None


def _refuse_large(source: Source, archive: zipfile.ZipFile) -> None:
    """No part is unpacked beyond the size that the archive states, so the sizes can be trusted."""
    parts = [part for part in archive.infolist() if not part.filename.startswith(("xl/media/", "xl/embeddings/"))]
    advice = "Save the sheet as CSV."
    if sum(part.file_size for part in parts) > MAX_UNPACKED_BYTES:
        raise InputError(f"{source.name} unpacks to over {MAX_UNPACKED_BYTES >> 20} MB, which is the limit. {advice}")
    for part in (part for part in parts if part.file_size > _SMALL_BYTES):
        if part.file_size > MAX_PACKING * part.compress_size:
            raise InputError(
                f"{source.name} unpacks to over {MAX_PACKING} times its size, which is the limit. {advice}"
            )
        if not _STREAMED.fullmatch(part.filename):
            raise InputError(f"{source.name} has over {_SMALL_BYTES >> 20} MB of styles or the like. {advice}")
        if _ROWS.fullmatch(part.filename):  # a row, or a shared string, is parsed whole
            with archive.open(part) as stream:
                for block in iter(functools.partial(stream.read, _SMALL_BYTES), b""):
                    if len(block) == _SMALL_BYTES and b"row>" not in block and b"si>" not in block:
                        raise InputError(f"{source.name} has a row of over {_SMALL_BYTES >> 20} MB. {advice}")


def _find_table(
    source: Source, book: Any, reading: ReadOptions, wanted: Sequence[Column]
) -> tuple[Any, list[str], int]:
    """The sheet, the names of its columns, and the number of the row that has them, which is 0 if none does."""
    titles = some([sheet.title for sheet in book.worksheets])
    if reading.sheet is None:
        sheets = [sheet for sheet in book.worksheets if sheet.sheet_state == "visible"]
    elif not (sheets := [sheet for sheet in book.worksheets if fold(sheet.title) == fold(reading.sheet)]):
        raise InputError(f"{source.name} has no sheet {reading.sheet!r}. Set data.sheet to one of {titles}.")
    heads = {sheet: head for sheet in sheets if (head := _head(sheet))}
    if not heads:
        raise InputError(f"{source.name} has nothing in the first {HEADER_WITHIN_LINES} rows of the sheet.")
    required = [column for column in wanted if column.required]
    tables = [(sheet, *found) for sheet, head in heads.items() if (found := _header(head, required, reading))]
    if len(tables) > 1:
        fitting = some([sheet.title for sheet, _, _ in tables])
        raise InputError(f"{source.name} has several sheets that could be meant: {fitting}. Name one in data.sheet.")
    if not tables:
        sheet, head = next(iter(heads.items()))
        names = [name for name in reading.columns or max(head.values(), key=lambda row: sum(map(bool, row))) if name]
        column = next((each for each in required if each.find(dict.fromkeys(names, "")) is None), required[0])
        raise InputError(
            f"{source.name}, sheet {sheet.title}: {column.absent_from(names)}, or list the columns in data.columns "
            f"if it has no header. The sheets are {titles}."
        )
    folded = [fold(name) for name in tables[0][1]]
    if twice := [name for column in wanted for name in column.names if folded.count(fold(name)) > 1]:
        raise InputError(f"{source.name}: two columns are called {twice[0]!r}. Rename one.")
    return tables[0]


def _head(sheet: Any) -> dict[int, list[str]]:
    sheet.reset_dimensions()  # some programs state them wrongly, and rows would be lost
    rows = enumerate(itertools.islice(sheet.iter_rows(), HEADER_WITHIN_LINES), 1)
    return {number: texts for number, row in rows if any(texts := [_shown(cell).strip() for cell in row])}


def _header(head: dict[int, list[str]], required: list[Column], reading: ReadOptions) -> tuple[list[str], int] | None:
    """The first row that names every column that the task needs."""
    rows = list(head.items())
    if reading.columns:
        rows = [*rows[: 1 if len(required) == 1 else None], (0, list(reading.columns))]
    for number, names in rows:
        if all(column.find(dict.fromkeys(names, "")) is not None for column in required):
            return names[: max(place for place, name in enumerate(names) if name) + 1], number
    return None


def _rows(
    source: Source,
    sheet: Any,
    archive: zipfile.ZipFile,
    names: list[str],
    header: int,
    wanted: Sequence[Column],
    numbers: Sequence[Column],
) -> Iterator[Row]:
    places = {name: place for place, name in enumerate(names) if name}
    read, as_numbers = ({column.find(places) for column in columns} - {None} for columns in (wanted, numbers))
    merged, uncalculated = _survey(archive, sheet)
    spanning: dict[int, tuple[int, str]] = {}
    for number, row in enumerate(sheet.iter_rows(max_col=len(names)), 1):
        if number > _ROWS_IN_A_SHEET:
            raise InputError(f"{source.name} has more rows than the {_ROWS_IN_A_SHEET:,} that Excel allows.")
        where = f"{source.name}, sheet {sheet.title}, row {number}"
        texts = {place: _shown(row[place], is_quantity=place in as_numbers) for place in places.values()}
        if number > header and any((number, place) in uncalculated for place in read):
            yield Row(where, problem="a formula has never been calculated; open the workbook in Excel and save it")
        elif number < header and any(cell.value for cell in row):
            yield Row(where, note="passed over, as it is above the header")
        elif number <= header or not any(text.strip() for text in texts.values()):
            continue
        elif header and all(fold(text) == fold(names[place]) for place, text in texts.items()):
            yield Row(where, note="passed over, as it repeats the header")
        else:
            spanning |= {place: (merged[number, place], texts[place]) for place in read if (number, place) in merged}
            for place, (last, text) in spanning.items():
                texts[place] = text if number <= last else texts[place]
            if any(row[place].data_type == "e" for place in read):
                yield Row(where, problem="a cell shows an error of Excel's, such as #N/A")
            else:
                yield Row(where, {name: texts[place] for name, place in places.items()})


def _survey(archive: zipfile.ZipFile, sheet: Any) -> tuple[dict[tuple[int, int], int], set[tuple[int, int]]]:
    """The last row of each merged cell, and the formulas with no result. openpyxl tells neither while it streams."""
    from openpyxl.utils.cell import coordinate_to_tuple, range_boundaries

    merged, uncalculated = {}, set()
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


def _shown(cell: Any, is_quantity: bool = False) -> str:
    """A quantity to be learnt keeps all its digits, and has no sign of a currency or a percentage."""
    value = cell.value
    if isinstance(value, bool):
        return str(value).upper()
    if isinstance(value, int | float):
        return plain_number(value) if is_quantity else shown_number(value, cell.number_format or "General")
    if isinstance(value, datetime.date | datetime.time | datetime.timedelta):
        return shown_time(value, cell.number_format or "General")
    return re.sub(r"_x00([01][0-9A-F])_", lambda found: chr(int(found[1], 16)), value or "")  # control characters


XLSX = Format("xlsx", read_xlsx, suffixes=(".xlsx", ".xlsm"))
