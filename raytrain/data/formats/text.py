"""Plain text: one record for each line, paragraph or file."""

import itertools
from collections.abc import Iterator, Sequence

from raytrain.config.data import Reading
from raytrain.data.records import Column, Row
from raytrain.data.sources import Source
from raytrain.errors import InputError

MAX_DOCUMENT_CHARACTERS = 10_000_000


def read_text(source: Source, reading: Reading, wanted: Sequence[Column]) -> Iterator[Row]:
    """Rows have `text`, `file` and `folder`. For a file that was found in a folder, that is also its `label`."""
    about = source.place | ({"label": source.place["folder"]} if source.listed else {})
    for number, text in _units(source, reading):
        if len(text) > MAX_DOCUMENT_CHARACTERS:
            raise InputError(
                f"{source.name}:{number}: one record is over {MAX_DOCUMENT_CHARACTERS:,} characters. "
                "Set data.unit to line or paragraph, or break the text up."
            )
        yield Row(f"{source.name}:{number}", {"text": text, wanted[0].names[0]: text} | about)


def _units(source: Source, reading: Reading) -> Iterator[tuple[int, str]]:
    unit = source.unit(reading.unit)
    with source.open(reading.encoding) as stream:
        if unit == "file":
            yield 1, stream.read(MAX_DOCUMENT_CHARACTERS + 1)
            return
        lines = enumerate(iter(lambda: stream.readline(MAX_DOCUMENT_CHARACTERS + 2), ""), 1)
        for filled, run in itertools.groupby(lines, key=lambda numbered: bool(numbered[1].strip())):
            if filled and unit == "line":
                yield from ((number, line.removesuffix("\n")) for number, line in run)
            elif filled:
                numbers, texts = zip(*run, strict=True)
                yield numbers[0], "".join(texts).removesuffix("\n")
