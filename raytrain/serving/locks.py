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
        self._tickets_given = 0
        self._now_serving = 0
        self._since = 0.0

    def __enter__(self) -> None:
        with self._changed:
            ticket = self._tickets_given
            self._tickets_given += 1
            self._changed.wait_for(lambda: self._now_serving == ticket)
            self._since = time.monotonic()

    def __exit__(self, *_: object) -> None:
        with self._changed:
            self._now_serving += 1
            self._changed.notify_all()

    @property
    def has_waiters(self) -> bool:
        """Return whether another thread waits while one holds the lock."""
        return self._tickets_given > self._now_serving + 1

    def yield_to_waiters(self, seconds: float, device: torch.device) -> None:
        """Let the waiting threads go first if this turn has lasted so long. Seeded sampling then resumes unchanged."""
        if self.has_waiters and time.monotonic() - self._since >= seconds:
            with torch.random.fork_rng([device] if device.type == "cuda" else []):
                torch.seed()  # or the others would draw from this one's seed
                self.__exit__()
                self.__enter__()


def interruptible(module: Any, after_a_token: Callable[[], bool]) -> Any:
    """Return the model with a `generate` that calls `after_a_token` after each token, and stops if that is true.

    The two models share their weights.
    """
    if not hasattr(module, "generate"):
        return module

    def generate(*args: Any, stopping_criteria: Any = None, **kwargs: Any) -> Any:
        criteria = [*(stopping_criteria or ()), lambda *_, **__: after_a_token()]
        return module.generate(*args, stopping_criteria=criteria, **kwargs)

    twin = copy.copy(module)
    twin.generate = generate
    return twin


class _FastThreadSwitching:
    """This makes the interpreter switch threads sooner while some thread is in a long stretch of plain Python.

    A forward pass lets go of the interpreter hundreds of times. Beside such a thread, it would wait 5 ms to get it back
    each time.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._threads = 0
        self._usual = sys.getswitchinterval()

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


fast_thread_switching = _FastThreadSwitching()
