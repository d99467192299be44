"""Printing to the terminal, and formatting values for it."""

import re
import sys
from collections.abc import Iterable
from typing import IO

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from raytrain.errors import RaytrainError, Stopped
from raytrain.wording import number

_CONTROL = re.compile(r"[\x00-\x09\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
_PIPE_WIDTH = 160


def console(file: IO[str] | None = None, stderr: bool = False) -> Console:
    """Return a console that reads nothing as markup, since labels and paths are users' text."""
    result = Console(file=file, stderr=stderr, markup=False, highlight=False, emoji=False)
    if not result.is_terminal:
        result.width = _PIPE_WIDTH
    return result


def plain(text: str, style: str = "") -> Text:
    """Return the text with its control characters escaped, so that the terminal shows them and does not obey them."""
    return Text(_CONTROL.sub(lambda sign: repr(sign[0])[1:-1], text), style)


def print_line(text: str, style: str = "") -> None:
    console().print(plain(text, style), soft_wrap=True)


def print_plainly(text: str) -> None:
    """Print a line as `print_line` does, but unstyled and much faster. What the locale cannot encode is escaped."""
    encoding = sys.stdout.encoding
    print(plain(text).plain.encode(encoding, "backslashreplace").decode(encoding), flush=True)


def print_data(parts: Iterable[str]) -> None:
    """Print data exactly, in UTF-8, to a pipe or a file. On a terminal, escape its control characters."""
    for part in parts:
        if sys.stdout.isatty():
            cells = re.sub(r"\r\n\Z", "\n", part).split("\t")
            print("\t".join(plain(cell).plain for cell in cells), end="")
        else:
            sys.stdout.buffer.write(part.encode())
    sys.stdout.flush()


def table(headings: list[str], rows: Iterable[list[str]]) -> Table:
    result = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for position, heading in enumerate(headings):
        result.add_column(plain(heading), justify="right" if position else "left", overflow="fold")
    for row in rows:
        result.add_row(*map(plain, row))
    return result


def show_error(error: RaytrainError) -> None:
    opening = Text() if isinstance(error, Stopped) else Text("Error: ", "bold red")
    console(stderr=True).print(Text.assemble(opening, plain(str(error))), soft_wrap=True)


def warning(text: str) -> Text:
    return Text.assemble(("Warning: ", "yellow"), plain(text))


def mean_and_spread(mean: float | None, spread: float | None) -> str:
    if mean is None:
        return ""
    return number(mean) if spread is None else f"{number(mean)} ± {number(spread)}"
