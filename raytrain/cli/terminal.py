"""Where output goes, and how values are written."""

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
    """Labels and paths are users' text, so nothing printed is read as markup."""
    made = Console(file=file, stderr=stderr, markup=False, highlight=False, emoji=False)
    if not made.is_terminal:
        made.width = _PIPE_WIDTH
    return made


def plain(text: str, style: str = "") -> Text:
    """Control characters are shown, not obeyed."""
    return Text(_CONTROL.sub(lambda sign: repr(sign[0])[1:-1], text), style)


def print_line(text: str, style: str = "") -> None:
    console().print(plain(text, style), soft_wrap=True)


def print_data(parts: Iterable[str]) -> None:
    """A pipe or a file gets them exactly, in UTF-8. A terminal is shown their control characters."""
    for part in parts:
        if sys.stdout.isatty():
            cells = re.sub(r"\r\n\Z", "\n", part).split("\t")
            print("\t".join(plain(cell).plain for cell in cells), end="")
        else:
            sys.stdout.buffer.write(part.encode())
    sys.stdout.flush()


def table(headings: list[str], rows: Iterable[list[str]]) -> Table:
    made = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for position, heading in enumerate(headings):
        made.add_column(plain(heading), justify="right" if position else "left", overflow="fold")
    for row in rows:
        made.add_row(*map(plain, row))
    return made


def show_error(error: RaytrainError) -> None:
    opening = Text() if isinstance(error, Stopped) else Text("Error: ", "bold red")
    console(stderr=True).print(Text.assemble(opening, plain(str(error))), soft_wrap=True)


def warning(text: str) -> Text:
    return Text.assemble(("Warning: ", "yellow"), plain(text))


def number(value: float | None) -> str:
    return "NaN" if value is None or value != value else f"{value:.4f}" if abs(value) < 100 else f"{value:,.1f}"


def duration(seconds: float) -> str:
    minutes, hours = seconds / 60, seconds / 3600
    if hours >= 48:
        return f"{hours // 24:.0f} d {hours % 24 // 1:.0f} h"
    if hours >= 1:
        return f"{hours // 1:.0f} h {minutes % 60 // 1:02.0f} min"
    return f"{minutes // 1:.0f} min {seconds % 60 // 1:02.0f} s" if minutes >= 1 else f"{seconds:.0f} s"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def mean_and_spread(mean: float | None, spread: float | None) -> str:
    return "" if mean is None else number(mean) + ("" if spread is None else f" ± {number(spread)}")
