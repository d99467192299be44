"""Labels that a file gives as numbers, as vectors of 0s and 1s, or written in several ways."""

import itertools
import re
import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from raytrain.config.data import ReadOptions
from raytrain.config.validation import some
from raytrain.data.cells import parse_cell
from raytrain.data.records import BadRow, Column, Row, fold
from raytrain.errors import InputError

_INTEGER = re.compile(r"(-?(?:0|[1-9][0-9]{0,17}))(?:\.0*|,00?)?")
_NUMBERS = re.compile(r"\s*+-?\d++(?:\.0*+)?+(?:[,;|\s]++-?\d++(?:\.0*+)?+)++\s*+")
_DIAGNOSIS_CODE = re.compile(r"\d{3}\.\d*[1-9]")
_INVISIBLE = dict.fromkeys(map(ord, "\u00ad\u200b\u200e\u200f\u2060\ufeff"))
_BITS = {"0": False, "1": True, "false": False, "true": True}
_FLAGS = _BITS | {"": False, "n": False, "no": False, "y": True, "yes": True, "x": True}
_UNDECIDED_ROWS = 200


def plain_number(cell: str) -> str:
    """Turn `1.0` into `1`, undoing what a data frame does to a column with an empty cell. Other cells stay."""
    integer = _INTEGER.fullmatch(cell)
    return integer[1] if integer else cell


def is_flag_set(cell: Any) -> bool:
    """Return whether a cell in a label's own column gives the row that label."""
    if isinstance(cell, str | None):
        flag = plain_number((cell or "").strip().lower())
        if flag in _FLAGS:
            return _FLAGS[flag]
    raise BadRow("a label's own cell must be 1 or 0, true or false, yes or no, or x or empty")


class LabelNormalizer:
    """Maps labels that no person would tell apart, such as `1` and `1.0` or `true` and `TRUE`, to one form."""

    def __init__(self, labels: Sequence[str]) -> None:
        self._are_codes = any(map(_DIAGNOSIS_CODE.match, labels))  # in ICD-9, 250.0 is not 250.00
        self._canonical: dict[str, str] = {}
        for label in sorted(labels, key=lambda label: (len(label), label)):
            self._canonical.setdefault(self._key(label), label)

    def canonical(self, label: str) -> str:
        """Return the shortest known form of a label, or the label itself if none is known."""
        return self._canonical.get(self._key(label), label)

    def _key(self, label: str) -> str:
        label = " ".join(unicodedata.normalize("NFC", label).translate(_INVISIBLE).split())
        if label.lower() in _BITS:
            return label.lower()
        return label if self._are_codes else plain_number(label)


def with_named_labels(rows: Iterable[Row], column: Column, reading: ReadOptions) -> Iterator[Row]:
    """Yield the rows, with names in place of the numbers and vectors in their column of labels."""
    rows = iter(rows)
    width = 0
    if column.holds in ("class", "classes"):
        head, width = _vector_width(rows, column, reading)
        if width and not any(_label_names(row, reading) for row in head):
            reason = (
                f"the labels are vectors of {width}, so each is named by its place from 0; name them in data.labels"
            )
            yield Row(next(row.where for row in head if row.cells), note=reason)
        rows = itertools.chain(head, rows)
    for row in rows:
        names = _label_names(row, reading)
        if row.cells and (names or column.holds in ("class", "classes")):
            try:
                cell = column.find(row.cells)
                named = None if cell is None else _with_names(cell, column, names, width)
                if named is not cell:
                    row = row.with_cell(column, named)
            except BadRow as reason:
                row = Row(row.where, problem=str(reason))
        yield row


def _label_names(row: Row, reading: ReadOptions) -> Sequence[str]:
    """Return the job's names for the labels, or else the file's. If both have the same, the file knows their order."""
    return row.label_names if not reading.labels or set(row.label_names) == set(reading.labels) else reading.labels


def _vector_width(rows: Iterator[Row], column: Column, reading: ReadOptions) -> tuple[list[Row], int]:
    """Read rows until it is clear whether the labels are vectors. Return those rows, and the vectors' length or 0.

    `[0, 1]` may be a vector or the numbers of two labels. Any other cell settles that.
    """
    head = []
    width = 0
    for row in itertools.islice(rows, _UNDECIDED_ROWS):
        head.append(row)
        try:
            cell = _parse_list(column.find(row.cells), column)
        except BadRow:
            continue
        if cell in (None, ""):
            continue
        bits = _bits(cell)
        width = len(bits)
        if sorted(bits) != [False, True] or column.holds == "class":
            break
        if len(_label_names(row, reading)) > 2:
            return head, 0
    return head, width


def _parse_list(cell: Any, column: Column) -> Any:
    if column.holds == "classes" and isinstance(cell, str) and _NUMBERS.fullmatch(cell):
        return re.split(r"[,;|\s]+", cell.strip())
    return parse_cell(cell)


def _bits(cell: Any) -> list[bool]:
    """Return the cell as booleans if it is a list of two or more 0s and 1s, and otherwise an empty list."""
    if not isinstance(cell, list) or len(cell) < 2:
        return []
    bits = [_BITS.get(plain_number(item)) if isinstance(item, str) else None for item in cell]
    return [] if None in bits else list(map(bool, bits))


def _with_names(cell: Any, column: Column, names: Sequence[str], width: int) -> Any:
    if column.holds == "number":
        if cell == "-1":
            raise _no_label_error(names)
        return cell
    if not column.holds and isinstance(cell, str) and _NUMBERS.fullmatch(cell):  # tags with spaces between them
        return " ".join(_name_of_number(number, names) for number in cell.split())
    items = _parse_list(cell, column)
    bits = _bits(items) if column.holds else []
    if width and items not in ("", []):
        if len(bits) != width:
            raise BadRow(f"the labels are not a vector of {width} 0s and 1s, as those above are")
        if names and len(names) != width:
            raise BadRow(
                f"the labels are a vector of {width}, and there are {len(names)} names for them in data.labels"
            )
        return {name: "1" for name, bit in zip(names or map(str, range(width)), bits, strict=True) if bit}
    if len(set(bits)) < len(bits):
        raise BadRow("the labels are a vector of 0s and 1s, and those above are not")
    if not names:
        return cell
    return [_name_in_item(item, names) for item in items] if isinstance(items, list) else _name_of_number(cell, names)


def _name_in_item(item: Any, names: Sequence[str]) -> Any:
    """Name the number in an item of a list, which is a label, a tag, or an entity that has a label."""
    if isinstance(item, dict) and "label" in item:
        return item | {"label": _name_of_number(item["label"], names)}
    if isinstance(item, list) and len(item) == 3:
        start, end, label = item
        return [start, end, _name_of_number(label, names)]
    return _name_of_number(item, names)


def _name_of_number(cell: Any, names: Sequence[str]) -> Any:
    integer = _INTEGER.fullmatch(cell.strip()) if isinstance(cell, str) else None
    if not integer:
        return cell
    number = int(integer[1])
    if number == -1:
        raise _no_label_error(names)
    if not 0 <= number < len(names):
        raise BadRow(f"a label's number is not from 0 to {len(names) - 1}, so it has no name; see data.labels")
    return names[number]


def _no_label_error(names: Sequence[str]) -> BadRow:
    return BadRow(f"the label is -1, which stands for no label, and not for one of {some(names)}")


def warn_of_label_columns(rows: Iterable[Row], column: Column) -> Iterator[Row]:
    """Yield the rows, and then object if the labels seem to be in a column each that the job does not list.

    A record may have no labels, so only the whole file shows this.
    """
    labels: set[str] = set()
    flags: dict[str, bool] | None = None
    where = ""
    present = False
    for row in rows:
        yield row
        if not row.cells or not labels <= _BITS.keys():
            continue
        cell = column.find(row.cells)
        where = where or row.where
        present = present or cell is not None or column.find(dict.fromkeys(row.cells, "")) is not None
        if cell not in (None, ""):
            labels.add(plain_number(cell.strip().lower()) if isinstance(cell, str) else "")
        flags = _flag_columns(row, dict.fromkeys(row.cells, False) if flags is None else flags)
    names = [name for name, is_ever_set in (flags or {}).items() if is_ever_set]
    advice = f"If these columns are each a label, list them in data.label_columns: {some(names)}."
    if not present and len(names) > 1:
        raise InputError(f"{where}: there is no {column.names[0]!r} column. {advice}")
    if flags is not None and not present:
        yield Row(where, note=f"no row of this file has {column.names[0]!r}, so none has a label; see data.label")
    elif len(labels) == 2 and labels <= _BITS.keys():
        yield Row(where, note=f"the only labels are 0 and 1, and 0 counts as a label too. {advice}")


def _flag_columns(row: Row, flags: dict[str, bool]) -> dict[str, bool]:
    """Return the columns that still hold only flags after this row, and whether each was ever set."""
    kept = {}
    for name, was_set in flags.items():
        try:
            kept[name] = is_flag_set(row.cells.get(name)) or was_set
        except BadRow:
            continue
    return kept


def comparable_values(cell: Any) -> set[str]:
    """Return a value, or each of a list, in the form in which a filter compares it: 2020 is 2020.0, and A is a."""
    return {
        plain_number(fold("" if each is None else str(each))) for each in (cell if isinstance(cell, list) else [cell])
    }
