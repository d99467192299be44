"""How the threads of a replica share its models and the interpreter."""

import copy
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

_QUICK_SWITCH_SECONDS = 1e-4


class FairLock:
    """A lock that is given in the order in which it was asked for.

    Only its holder runs a model, since tasks put hooks on models and draw from torch's one generator.
    """

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._asked = self._finished = 0
        self._since = 0.0

    def __enter__(self) -> None:
        with self._changed:
            place, self._asked = self._asked, self._asked + 1
            self._changed.wait_for(lambda: self._finished == place)
            self._since = time.monotonic()

    def __exit__(self, *_: object) -> None:
        with self._changed:
            self._finished += 1
            self._changed.notify_all()

    @property
    def wanted(self) -> bool:
        """Whether another waits while one holds it."""
        return self._asked > self._finished + 1

    def give_way(self, seconds: float, device: torch.device) -> None:
        """Let those who wait go first, if this turn has lasted so long. A seeded draw then goes on where it was."""
        if self.wanted and time.monotonic() - self._since >= seconds:
            with torch.random.fork_rng([device] if device.type == "cuda" else []):
                torch.seed()  # or the others would draw from this one's seed
                self.__exit__()
                self.__enter__()


def interruptible(module: Any, after_a_token: Callable[[], bool]) -> Any:
    """The same weights, with a `generate` that calls this after each token, and stops if it says so."""
    if not hasattr(module, "generate"):
        return module

    def generate(*arguments: Any, stopping_criteria: Any = None, **keys: Any) -> Any:
        criteria = [*(stopping_criteria or ()), lambda *_, **__: after_a_token()]
        return module.generate(*arguments, stopping_criteria=criteria, **keys)

    twin = copy.copy(module)
    twin.generate = generate
    return twin


class _LongWork:
    """A forward pass lets go of the interpreter hundreds of times. Beside a thread that runs plain Python, it would
    wait 5 ms to get it back each time, so the interpreter switches sooner while there is such a thread.
    """

    def __init__(self) -> None:
        self._lock, self._threads, self._usual = threading.Lock(), 0, sys.getswitchinterval()

    @contextmanager
    def __call__(self) -> Iterator[None]:
        self._count(1)
        try:
            yield
        finally:
            self._count(-1)

    def _count(self, change: int) -> None:
        with self._lock:
            self._threads += change
            sys.setswitchinterval(_QUICK_SWITCH_SECONDS if self._threads else self._usual)


long_work = _LongWork()
