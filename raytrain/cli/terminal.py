"""Printing to the terminal, and formatting values for it."""

import math
import re
import sys
from collections.abc import Iterable
from typing import IO

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from raytrain.errors import RaytrainError, Stopped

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


def number(value: float | None) -> str:
    if value is None or math.isnan(value):
        return "NaN"
    return f"{value:.4f}" if abs(value) < 100 else f"{value:,.1f}"


def duration(seconds: float) -> str:
    minutes = seconds / 60
    hours = seconds / 3600
    if hours >= 48:
        return f"{hours // 24:.0f} d {hours % 24 // 1:.0f} h"
    if hours >= 1:
        return f"{hours // 1:.0f} h {minutes % 60 // 1:02.0f} min"
    return f"{minutes // 1:.0f} min {seconds % 60 // 1:02.0f} s" if minutes >= 1 else f"{seconds:.0f} s"


def counted(count: int, noun: str) -> str:
    """Return the count with its noun, as in "1 step" and "2 steps"."""
    return f"1 {noun}" if count == 1 else f"{count:,} {noun}s"


def mean_and_spread(mean: float | None, spread: float | None) -> str:
    if mean is None:
        return ""
    return number(mean) if spread is None else f"{number(mean)} ± {number(spread)}"
