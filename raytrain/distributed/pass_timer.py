"""A worker's account of what it is doing, from which the coordinator tells a hung worker from a busy one."""

import math
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from raytrain.training.group import Activity

_FORGETTING = 0.99
"""What is left of the longest pass after each later one."""
_COMPILED_PASS_SECONDS = 24.0
"""A compiled model may stop to compile again at any new shape, so its passes never count as shorter than this."""
_FREEZE_SECONDS = 5.0
"""If the heartbeat has not looked for this long, the whole process has stood still."""


class PassTimer:
    """The worker's own thread tells it of each pass, and the heartbeat's thread reads it."""

    def __init__(self, compiled: bool, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock, self._least = clock, _COMPILED_PASS_SECONDS if compiled else 0.0
        self._activity: Activity = "step"
        self._since, self._in_a_pass = clock(), False
        self._longest: dict[Activity, float] = {}
        self._looked = math.inf

    def begin_a_pass(self) -> None:
        self.end_a_pass()
        self._in_a_pass = True

    def end_a_pass(self) -> None:
        """Also call this on any other sign of progress, such as the end of a collective."""
        now = self._after_any_freeze()
        if self._in_a_pass:
            longest = max(now - self._since, self._longest.get(self._activity, 0) * _FORGETTING, self._least)
            self._longest = self._longest | {self._activity: longest}
        self._since, self._in_a_pass = now, False

    @contextmanager
    def busy_with(self, activity: Activity) -> Iterator[None]:
        self.end_a_pass()
        before, self._activity = self._activity, activity
        try:
            yield
        finally:
            self.end_a_pass()
            self._activity = before

    def vitals(self, waiting: float = 0.0) -> dict[str, Any]:
        """The fields of a beat. `waiting` is how long the worker has been waiting for others."""
        activity, now = self._activity, self._after_any_freeze()
        self._looked = now
        if waiting:
            self._since = now
        computing = max(now - self._since, 0.0)
        return {"waiting": waiting, "computing": computing, "activity": activity, "longest_passes": self._longest}

    def _after_any_freeze(self) -> float:
        """The time now. A pass is timed anew after a freeze, or a worker that wakes would count as hung."""
        now = self._clock()
        if now - self._looked > _FREEZE_SECONDS:
            self._since = self._looked = now
        return now
