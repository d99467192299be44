"""Running a function over many items, in this process or on a cluster that this package need not know about."""

from collections.abc import Callable, Generator, Sequence
from contextlib import closing
from typing import Any

WorkerFactory = Callable[[], Callable[[Any], Any]]
"""This is called once in each process, and returns the function that is applied to each item there."""

Executor = Callable[[WorkerFactory, Sequence[Any]], Generator[Any, None, None]]
"""An executor applies workers to items. It yields each result, and None now and then while it waits."""


def map_serially(make: WorkerFactory, items: Sequence[Any]) -> Generator[Any, None, None]:
    """Work on the items one by one in this process. This is the simplest `Executor`."""
    yield from map(make(), items)


def process_remaining(
    make: WorkerFactory,
    remaining: Callable[[], Sequence[Any]],
    executor: Executor,
    progress: Callable[[int], None],
) -> None:
    """Give the `remaining` items to the executor, and then do in this process those that still remain.

    A worker returns False for an item that it cannot do, because its node does not see the driver's disk. `progress`
    is called often with the number of items that are still to do.
    """
    for run in (executor, map_serially):
        items = remaining()
        if not items:
            return
        count = len(items)
        with closing(run(make, items)) as results:
            for is_done in results:
                if is_done:
                    count -= 1
                progress(count)
