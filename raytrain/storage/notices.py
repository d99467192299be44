"""Warnings from storage, which lies too low among the layers to know the callbacks of a run."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

_listener: ContextVar[Callable[[str], None]] = ContextVar("listener", default=logging.getLogger("raytrain").warning)


def warn(text: str) -> None:
    """Send a warning to the listener that `warnings_to` has set."""
    _listener.get()(text)


@contextmanager
def warnings_to(listener: Callable[[str], None]) -> Iterator[None]:
    """Send the block's warnings to `listener`. Outside such a block, they go to the logger `raytrain`."""
    token = _listener.set(listener)
    try:
        yield
    finally:
        _listener.reset(token)
