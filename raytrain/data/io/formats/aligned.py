"""Texts in one file and their targets in others: line by line or, in folders, file by file."""

import itertools
from collections.abc import Iterator, Sequence
from contextlib import ExitStack

from raytrain.config.data import ReadOptions
from raytrain.data.io.formats import limits
from raytrain.data.io.formats.text import path_cells, read_text
from raytrain.data.io.sources import Source
from raytrain.data.records import TEXT_ONLY, Column, Row
from raytrain.errors import InputError


def read_aligned(source: Source, reading: ReadOptions, wanted: Sequence[Column]) -> Iterator[Row]:
    """Yield rows that have the text under the first wanted column's name, and a list of targets under `target`."""
    sides = [source, *source.partners]
    target_column = reading.target or reading.label or "target"
    shared = path_cells(source, wanted)
    if source.unit(reading.unit) == "line":
        aligned = _aligned_lines(sides, reading)
    else:
        aligned = _aligned_units(sides, reading, wanted)
    for number, (text, *targets) in aligned:
        if text.strip() or any(map(str.strip, targets)):
            yield Row(f"{source.name}:{number}", {wanted[0].names[0]: text, target_column: targets} | shared)


def _aligned_lines(sides: list[Source], reading: ReadOptions) -> Iterator[tuple[int, list[str]]]:
    """Only a line feed ends a line: a stray carriage return on one side must not shift it against the others."""
    with ExitStack() as stack:
        streams = [stack.enter_context(side.open(reading.encoding, newline="\n")) for side in sides]
        readers = [limits.read_text_lines(stream, side.name) for stream, side in zip(streams, sides, strict=True)]
        for number, found in enumerate(itertools.zip_longest(*readers, fillvalue=(0, "")), 1):
            lines = [line for _, line in found]
            if not all(lines) and any(map(str.strip, lines)):
                raise _misaligned(sides[lines.index("")], sides[lines.index(max(lines))], number - 1, "lines")
            yield number, [line.rstrip("\r\n") for line in lines]


def _aligned_units(
    sides: list[Source], reading: ReadOptions, wanted: Sequence[Column]
) -> Iterator[tuple[int, list[str]]]:
    readers = [read_text(side, reading, wanted, TEXT_ONLY) for side in sides]
    for number, rows in enumerate(itertools.zip_longest(*readers), 1):
        if None in rows:
            longer = next(side for side, row in zip(sides, rows, strict=True) if row)
            raise _misaligned(sides[rows.index(None)], longer, number - 1, "paragraphs")
        yield number, [row.cells["text"] for row in rows]


def _misaligned(shorter: Source, longer: Source, count: int, units: str) -> InputError:
    return InputError(f"{shorter.name} ends after {count:,} {units}, and {longer.name} goes on. They must be aligned.")
