"""Overlapping windows over a text that is longer than the model reads."""

from itertools import pairwise
from typing import NamedTuple


class Window(NamedTuple):
    """The positions from `start` to `end` are read. Those from `owns_from` to `owns_to` are answered from it."""

    start: int
    end: int
    owns_from: int
    owns_to: int


def windows(length: int, room: int, overlap: int) -> list[Window]:
    """Return windows of at most `room` positions. A position is owned by the one that gives it most context."""
    if length <= room:
        return [Window(0, length, 0, length)]
    starts = [*range(0, length - room, room - overlap), length - room]
    borders = [0, *((start + room + following) // 2 for start, following in pairwise(starts)), length]
    return [Window(start, start + room, borders[n], borders[n + 1]) for n, start in enumerate(starts)]
