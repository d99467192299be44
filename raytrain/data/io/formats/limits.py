"""How large a cell, a row or a document may be. No reader holds much more than this in memory before it refuses."""

from collections.abc import Iterator
from typing import TextIO

from raytrain.errors import InputError

CELL_CHARACTERS = 50_000_000
ROW_CHARACTERS = 64_000_000
"""This counts a row as it is stored, with room for the quotes and escapes of the largest cell."""
ROW_VALUES = 5_000_000
DOCUMENT_CHARACTERS = 10_000_000
SENTENCE_TOKENS = 500_000
JSON_BYTES = 256 << 20
DEPTH = 100


def limit_error(where: str, what: str, limit: int, unit: str = "characters", advice: str = "") -> InputError:
    """Return the error that says that `what`, such as "a cell", is too large."""
    return InputError(f"{where}: {what} is over the limit of {limit:,} {unit}. {advice}".rstrip())


def long_row_error(where: str) -> InputError:
    return limit_error(where, "a row", ROW_CHARACTERS, advice=f"A cell may have {CELL_CHARACTERS:,}.")


def read_table_lines(stream: TextIO, name: str) -> Iterator[tuple[int, str]]:
    """Yield each line of a table with its number, and refuse one that is longer than a row may be."""
    for number, line in enumerate(iter(lambda: stream.readline(ROW_CHARACTERS + 1), ""), 1):
        if len(line) > ROW_CHARACTERS:
            raise long_row_error(f"{name}:{number}")
        yield number, line


def read_text_lines(stream: TextIO, name: str, advice: str = "") -> Iterator[tuple[int, str]]:
    """Yield each line of plain text with its number, and refuse one that is longer than a document may be."""
    for number, line in enumerate(iter(lambda: stream.readline(DOCUMENT_CHARACTERS + 2), ""), 1):
        if len(line) > DOCUMENT_CHARACTERS and len(line.removesuffix("\n").removesuffix("\r")) > DOCUMENT_CHARACTERS:
            raise limit_error(f"{name}:{number}", "a line", DOCUMENT_CHARACTERS, advice=advice)
        yield number, line
