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
    rows: int = 0
    numbers: int = 0
    nonzero: int = 0
    total: float = 0

    def add(self, answer: Any) -> None:
        self.rows += 1
        if _is_number(answer):
            self.numbers += 1
            self.nonzero += float(answer) != 0
            self.total += float(answer)

    def is_sum(self, answer: Any) -> bool:
        return self.numbers > 1 and _shows(answer, self.total)

    def is_summary(self, answer: Any) -> bool:
        """Whether it is the sum, the mean or the count."""
        is_mean = self.numbers > 1 and _shows(answer, self.total / self.numbers)
        return self.is_sum(answer) or is_mean or (self.rows > 2 and _shows(answer, self.rows))


def without_totals(rows: Iterable[Row], text: Column, answer: Column | None) -> Iterator[Row]:
    """A row with a caption such as Total is passed over if its number bears that out. In doubt it is only noted."""
    whole, section, doubt = _Tally(), _Tally(), None
    for row, is_last in _marking_the_last(rows):
        if not row.cells:
            yield row
            continue
        words, cell = text.find(row.cells), answer.find(row.cells) if answer else None
        captioned = whole.rows > 1 and _is_caption(words or next(iter(row.cells.values())))
        if captioned:
            is_no_answer = cell in (None, "") or (_is_number(cell) and not whole.numbers)
            # Among classes that are 0 and 1, a sum or a mean of that size is chance.
            is_summary = cell not in ("0", "1") and (whole.is_summary(cell) or section.is_summary(cell))
            if is_summary or not words or (is_last and is_no_answer):
                yield Row(row.where, note="passed over, as it is a total of the rows above")
                section = _Tally()
                continue
        if is_last and _is_number(cell) and (captioned or (whole.nonzero > 2 and whole.is_sum(cell))):
            doubt = Row(
                row.where, note="the last row looks like a total of those above; it is kept, so remove it if so"
            )
        whole.add(cell)
        section.add(cell)
        yield row
    if doubt:
        yield doubt


def _marking_the_last(rows: Iterable[Row]) -> Iterator[tuple[Row, bool]]:
    held = None
    for row in rows:
        if held:
            yield held, False
        held = row
    if held:
        yield held, True


def _is_caption(cell: Any) -> bool:
    return isinstance(cell, str) and len(cell) < 64 and _CAPTION.fullmatch(cell) is not None


def _is_number(cell: Any) -> bool:
    return isinstance(cell, str) and len(cell) < 64 and _NUMBER.fullmatch(cell) is not None


def _shows(cell: Any, value: float) -> bool:
    """Whether the cell is this value, which it may have rounded to its own decimal places."""
    if not _is_number(cell):
        return False
    places = len(cell.strip().partition(".")[2])
    return math.isclose(float(cell), value, rel_tol=1e-9, abs_tol=0.51 / 10**places if places > 1 else 1e-9)
