"""Items of work, done in this process or shared out by something that knows a cluster."""

from collections.abc import Callable, Generator, Sequence
from contextlib import closing
from typing import Any

Executor = Callable[[Callable[[], Callable[[Any], Any]], Sequence[Any]], Generator[Any, None, None]]
"""Makes workers with the first argument and has them do the items. Yields each result, and None while it waits."""


def map_serially(make: Callable[[], Callable[[Any], Any]], items: Sequence[Any]) -> Generator[Any, None, None]:
    yield from map(make(), items)


def work_through(
    make: Callable[[], Callable[[Any], Any]],
    left: Callable[[], Sequence[Any]],
    spread: Executor,
    heard: Callable[[int], None],
) -> None:
    """Until nothing is `left`. The driver does what no node could, for want of seeing its disk.

    `heard` is told often how many items are still to do.
    """
    for hands in (spread, map_serially):
        if not (items := left()):
            return
        count = len(items)
        with closing(hands(make, items)) as results:
            for result in results:
                count -= bool(result)
                heard(count)
