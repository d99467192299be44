"""Retrying a request until a deadline, and the conditions that end the retries sooner."""

import contextvars
import math
import os
import random
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from typing import Self, TypeVar

from raytrain.errors import InputError
from raytrain.storage.notices import warn
from raytrain.storage.stores import S3, Store

DEFAULT_SECONDS = 300
NEVER_REACHED_SECONDS = 20
"""An address that this process has never reached is more likely to be wrong than to be down."""
ATTEMPTS_FOR_A_PART = 4
TRANSIENT_STATUSES = (408, 429, 500, 502, 503, 504)

_FIRST_PAUSE_SECONDS = 0.05
_LONGEST_PAUSE_SECONDS = 5.0
_WARN_AFTER_SECONDS = 5

T = TypeVar("T")
Item = TypeVar("Item")
Condition = Callable[[], bool]

_conditions: contextvars.ContextVar[tuple[Condition, ...]] = contextvars.ContextVar("conditions", default=())


@dataclass(frozen=True)
class RetryLimits:
    """How long and how often a request may be tried. Either may be infinite."""

    seconds: float
    """The time is counted from the first failure."""
    attempts: float

    @classmethod
    def from_environment(cls, store: Store) -> Self:
        """Read the limits for a store. `AWS_MAX_ATTEMPTS` takes the place of the default deadline."""
        attempts = _number_from_environment("AWS_MAX_ATTEMPTS", math.inf) if store == S3 else math.inf
        return cls(
            _number_from_environment(store.retry_seconds, DEFAULT_SECONDS if attempts == math.inf else math.inf),
            attempts,
        )


def retry(request: Callable[[], T], patience: Callable[[Exception], float], limits: RetryLimits, what: str) -> T:
    """Call `request` until it succeeds, with exponential backoff. The last error is raised as it is.

    `patience` returns for how many seconds an error is worth retrying. `what` completes "Cannot ..." in a warning.
    """
    first_failure = math.inf
    pause = _FIRST_PAUSE_SECONDS
    warned = False
    attempts = 0
    while True:
        attempts += 1
        try:
            return request()
        except Exception as error:
            now = time.monotonic()
            first_failure = min(first_failure, now)
            seconds_left = first_failure + min(limits.seconds, patience(error)) - now
            if seconds_left <= 0 or attempts >= limits.attempts:
                raise
            if not warned and now - first_failure > _WARN_AFTER_SECONDS:
                warned = True
                span = f" for up to {seconds_left:.0f} s more" if seconds_left < math.inf else ""
                warn(f"Cannot {what} ({type(error).__name__}). Trying again{span}.")
            time.sleep(min(random.uniform(pause / 2, pause), seconds_left))
            pause = min(2 * pause, _LONGEST_PAUSE_SECONDS)
            if not _may_retry():
                raise


def retrying_while(condition: Condition) -> AbstractContextManager[None]:
    """In this block, retry only while `condition` returns True. It may raise, and may make requests of its own."""
    return _with_conditions((condition, *_conditions.get()))


def brief_retries(seconds: float = 2) -> AbstractContextManager[None]:
    """Limit all the retries in a block to a few seconds together, for tidying up after a failure or a signal."""
    deadline = time.monotonic() + seconds
    return retrying_while(lambda: time.monotonic() < deadline)


def in_parallel(function: Callable[[Item], T], items: Iterable[Item], threads: int) -> list[T]:
    """Map a function over items in threads. Once a call fails or the caller is interrupted, the rest stop retrying."""
    finished = threading.Event()
    with retrying_while(lambda: not finished.is_set()), ThreadPoolExecutor(threads) as pool:
        try:
            calls = [pool.submit(contextvars.copy_context().run, function, item) for item in items]
            for call in wait(calls, return_when=FIRST_EXCEPTION).done:
                call.result()
            return [call.result() for call in calls]
        finally:
            finished.set()
            pool.shutdown(cancel_futures=True)


def _may_retry() -> bool:
    """Ask each condition. Its own requests are retried under the other conditions, so that it does not recurse."""
    conditions = _conditions.get()
    for condition in conditions:
        with _with_conditions(tuple(other for other in conditions if other is not condition)):
            if not condition():
                return False
    return True


@contextmanager
def _with_conditions(conditions: tuple[Condition, ...]) -> Iterator[None]:
    token = _conditions.set(conditions)
    try:
        yield
    finally:
        _conditions.reset(token)


def _number_from_environment(name: str, default: float) -> float:
    text = os.environ.get(name)
    if not text:
        return default
    if not text.replace(".", "", 1).isdecimal():
        raise InputError(f"The environment variable {name} is {text!r}. Set it to a number.")
    return float(text)
