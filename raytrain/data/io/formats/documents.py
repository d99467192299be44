"""What the readers of whole documents share: a limit, and the cells of a row."""

import re
from collections.abc import Iterator, Sequence

from raytrain.config.data import ReadOptions
from raytrain.data.io.formats.limits import DOCUMENT_CHARACTERS
from raytrain.data.io.sources import Source
from raytrain.data.records import Column, Row
from raytrain.errors import InputError

_BREAKS = {"line": re.compile(r"\n"), "paragraph": re.compile(r"\n{2,}")}


def read_whole_text(source: Source, encoding: str, limit: int = DOCUMENT_CHARACTERS) -> str:
    """Return a file's text with its line ends as they are stored, or refuse it if it is over the limit."""
    with source.open(encoding, newline="") as stream:
        text = stream.read(limit + 1)
    if len(text) > limit:
        raise _too_long(source, limit)
    return text


def _too_long(source: Source, limit: int = DOCUMENT_CHARACTERS) -> InputError:
    return InputError(f"{source.name} has over {limit:,} characters, which is the limit for one document.")


def document_rows(source: Source, text: str, reading: ReadOptions, wanted: Sequence[Column]) -> Iterator[Row]:
    """Yield an extracted text without the spaces that laid it out. It is one row, unless `data.unit` cuts it."""
    if len(text) > DOCUMENT_CHARACTERS:
        raise _too_long(source)
    text = "\n".join(" ".join(line.split()) for line in text.splitlines())
    text = re.sub(r"\n{3,}", "\n\n", text).strip()
    column = wanted[0].names[0]
    if reading.unit not in _BREAKS:
        yield Row(source.name, {"text": text, column: text} | source.document_cells)
        return
    for number, unit in enumerate(filter(None, _BREAKS[reading.unit].split(text)), 1):
        yield Row(f"{source.name}, {reading.unit} {number}", {"text": unit, column: unit} | source.document_cells)
