"""The rows of a spreadsheet that sum up the others."""

import math
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from raytrain.data.records import Column, Row

_CAPTION = re.compile(
    r"\s*(?:(?:grand |sub[- ]?)?totals?|sum|average|mean|count|totale|totaal|summe|gesamt|gesamtergebnis|total général"
    r"|итого|合计|总计|合計)(?: ?\(.{1,20}\))?\s*:?\s*",
    re.IGNORECASE,
)
_NUMBER = re.compile(r"\s*[-+]?\d{1,18}(?:\.(\d{0,20}))?(?:[eE][-+]?\d{1,2})?\s*")


@dataclass
class _Tally:
    """Running totals of the answers in a stretch of rows."""

    rows: int = 0
    numbers: int = 0
    nonzero: int = 0
    total: float = 0

    def add(self, answer: Any) -> None:
        self.rows += 1
        if _is_number(answer):
            self.numbers += 1
            if float(answer) != 0:
                self.nonzero += 1
            self.total += float(answer)

    def is_sum(self, answer: Any) -> bool:
        return self.numbers > 1 and _equals_rounded(answer, self.total)

    def is_summary(self, answer: Any) -> bool:
        """Return whether a cell is the sum, the mean or the count of these rows."""
        is_mean = self.numbers > 1 and _equals_rounded(answer, self.total / self.numbers)
        return self.is_sum(answer) or is_mean or (self.rows > 2 and _equals_rounded(answer, self.rows))


def without_totals(rows: Iterable[Row], text: Column, answer: Column | None) -> Iterator[Row]:
    """Turn each row with a caption such as Total into a note, if its number bears the caption out.

    A last row that may be a total is kept, and followed by a note.
    """
    overall = _Tally()
    section = _Tally()
    warning = None
    for row, is_last in _with_is_last(rows):
        if not row.cells:
            yield row
            continue
        text_cell = text.find(row.cells)
        cell = answer.find(row.cells) if answer else None
        captioned = overall.rows > 1 and _is_caption(text_cell or next(iter(row.cells.values())))
        if captioned:
            is_no_answer = cell in (None, "") or (_is_number(cell) and not overall.numbers)
            # Among classes that are 0 and 1, a sum or a mean of that size is chance.
            is_summary = cell not in ("0", "1") and (overall.is_summary(cell) or section.is_summary(cell))
            if is_summary or not text_cell or (is_last and is_no_answer):
                yield Row(row.where, note="passed over, as it is a total of the rows above")
                section = _Tally()
                continue
        if is_last and _is_number(cell) and (captioned or (overall.nonzero > 2 and overall.is_sum(cell))):
            warning = Row(
                row.where, note="the last row looks like a total of those above; it is kept, so remove it if so"
            )
        overall.add(cell)
        section.add(cell)
        yield row
    if warning:
        yield warning


def _with_is_last(rows: Iterable[Row]) -> Iterator[tuple[Row, bool]]:
    previous = None
    for row in rows:
        if previous:
            yield previous, False
        previous = row
    if previous:
        yield previous, True


def _is_caption(cell: Any) -> bool:
    return isinstance(cell, str) and len(cell) < 64 and _CAPTION.fullmatch(cell) is not None


def _is_number(cell: Any) -> bool:
    return isinstance(cell, str) and len(cell) < 64 and _NUMBER.fullmatch(cell) is not None


def _equals_rounded(cell: Any, value: float) -> bool:
    """Return whether a cell holds this value, perhaps rounded to the cell's own decimal places."""
    if not _is_number(cell):
        return False
    places = len(cell.strip().partition(".")[2])
    return math.isclose(float(cell), value, rel_tol=1e-9, abs_tol=0.51 / 10**places if places > 1 else 1e-9)
