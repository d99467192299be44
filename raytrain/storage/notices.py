"""Warnings from storage, which lies too low to know who is watching a run."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

_listener: ContextVar[Callable[[str], None]] = ContextVar("listener", default=logging.getLogger("raytrain").warning)


def warn(text: str) -> None:
    _listener.get()(text)


@contextmanager
def warnings_to(listener: Callable[[str], None]) -> Iterator[None]:
    """Outside such a block, warnings go to the logger `raytrain`."""
    token = _listener.set(listener)
    try:
        yield
    finally:
        _listener.reset(token)
