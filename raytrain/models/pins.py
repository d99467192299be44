"""Holding a name that can move, on the hub or in a storage, to the revision that a run began with."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field


@dataclass(frozen=True)
class _Pins:
    known: dict[str, str]
    used: dict[str, str] = field(default_factory=dict)


_scopes: ContextVar[tuple[_Pins, ...]] = ContextVar("scopes", default=())


@contextmanager
def pinned(revisions: Mapping[str, str]) -> Iterator[dict[str, str]]:
    """Within this block, make these names stand for these revisions, and any other for the first that it resolves to.

    The dictionary that is yielded collects each name that is asked for in the block, with its revision.
    """
    pins = _Pins(dict(revisions))
    token = _scopes.set((pins, *_scopes.get()))
    try:
        yield pins.used
    finally:
        _scopes.reset(token)


def revision_of(name: str) -> str | None:
    """Return the revision that a name is held to here, if it is held to any."""
    return next((pins.known[name] for pins in _scopes.get() if name in pins.known), None)


def note(name: str, revision: str) -> None:
    """Record what a name has resolved to."""
    for pins in _scopes.get():
        pins.used[name] = revision
        pins.known.setdefault(name, revision)
