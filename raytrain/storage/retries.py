"""Trying a request again until a deadline, and the things that cut this short."""

import contextvars
import itertools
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
PASSING_STATUSES = (408, 429, 500, 502, 503, 504)

_FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 0.05, 5.0
_WARN_AFTER_SECONDS = 5

T = TypeVar("T")
Item = TypeVar("Item")
Condition = Callable[[], bool]

_conditions: contextvars.ContextVar[tuple[Condition, ...]] = contextvars.ContextVar("conditions", default=())


@dataclass(frozen=True)
class Limits:
    seconds: float
    """From the first failure."""
    attempts: float

    @classmethod
    def from_environment(cls, store: Store) -> Self:
        """A number of attempts takes the place of the default deadline."""
        attempts = _number("AWS_MAX_ATTEMPTS", math.inf) if store == S3 else math.inf
        return cls(_number(store.retry_seconds, DEFAULT_SECONDS if attempts == math.inf else math.inf), attempts)


def retry(request: Callable[[], T], patience: Callable[[Exception], float], limits: Limits, what: str) -> T:
    """`patience` says for how many seconds an error is worth waiting out. The last error is raised as it is."""
    failed_at, pause, warned = math.inf, _FIRST_PAUSE_SECONDS, False
    for attempt in itertools.count(1):
        try:
            return request()
        except Exception as error:
            failed_at = min(failed_at, now := time.monotonic())
            left = failed_at + min(limits.seconds, patience(error)) - now
            if left <= 0 or attempt >= limits.attempts:
                raise
            if not warned and now - failed_at > _WARN_AFTER_SECONDS:
                warned, span = True, f" for up to {left:.0f} s more" if left < math.inf else ""
                warn(f"Cannot {what} ({type(error).__name__}). Trying again{span}.")
            time.sleep(min(random.uniform(pause / 2, pause), left))
            pause = min(2 * pause, _LONGEST_PAUSE_SECONDS)
            if not _may_retry():
                raise
    raise AssertionError


def retrying_while(condition: Condition) -> AbstractContextManager[None]:
    """In this block, `condition` is asked just before each retry. It may raise, and may make requests of its own."""
    return _under((condition, *_conditions.get()))


def briefly(seconds: float = 2) -> AbstractContextManager[None]:
    """For tidying up after a failure or a signal: all the requests of the block share these few seconds of retries."""
    deadline = time.monotonic() + seconds
    return retrying_while(lambda: time.monotonic() < deadline)


def in_parallel(function: Callable[[Item], T], items: Iterable[Item], threads: int) -> list[T]:
    """Once one call has failed, or the caller is interrupted, the others stop retrying."""
    over = threading.Event()
    with retrying_while(lambda: not over.is_set()), ThreadPoolExecutor(threads) as pool:
        try:
            calls = [pool.submit(contextvars.copy_context().run, function, item) for item in items]
            for call in wait(calls, return_when=FIRST_EXCEPTION).done:
                call.result()
            return [call.result() for call in calls]
        finally:
            over.set()
            pool.shutdown(cancel_futures=True)


def _may_retry() -> bool:
    conditions = _conditions.get()
    for condition in conditions:
        with _under(tuple(other for other in conditions if other is not condition)):
            if not condition():
                return False
    return True


@contextmanager
def _under(conditions: tuple[Condition, ...]) -> Iterator[None]:
    token = _conditions.set(conditions)
    try:
        yield
    finally:
        _conditions.reset(token)


def _number(name: str, default: float) -> float:
    text = os.environ.get(name)
    if not text:
        return default
    if not text.replace(".", "", 1).isdecimal():
        raise InputError(f"The environment variable {name} is {text!r}. Set it to a number.")
    return float(text)
