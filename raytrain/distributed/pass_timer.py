"""The timing of a worker's passes through the model, from which the coordinator tells a hung worker from a busy one."""

import math
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from raytrain.training.group import Activity

_DECAY = 0.99
"""The factor by which the record of the longest pass shrinks with each later pass."""
_COMPILED_PASS_SECONDS = 24.0
"""A compiled model may stop to compile again at any new shape, so its passes never count as shorter than this."""
_FREEZE_SECONDS = 5.0
"""If the heartbeat's thread has not read the timer for this long, the whole process was frozen."""


class PassTimer:
    """A timer that the training thread tells of each pass, and that the heartbeat's thread reads."""

    def __init__(self, compiled: bool, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock = clock
        self._min_seconds = _COMPILED_PASS_SECONDS if compiled else 0.0
        self._activity: Activity = "step"
        self._since = clock()
        self._in_pass = False
        self._longest: dict[Activity, float] = {}
        self._read_at = math.inf

    def begin_pass(self) -> None:
        self.end_pass()
        self._in_pass = True

    def end_pass(self) -> None:
        """End the current pass, if there is one. Also call this on any other sign of progress, such as a collective."""
        now = self._now()
        if self._in_pass:
            longest = max(now - self._since, self._longest.get(self._activity, 0) * _DECAY, self._min_seconds)
            self._longest = self._longest | {self._activity: longest}  # a copy, since a heartbeat may hold the old one
        self._since = now
        self._in_pass = False

    @contextmanager
    def busy_with(self, activity: Activity) -> Iterator[None]:
        """Count the passes inside the block as those of `activity`."""
        self.end_pass()
        before = self._activity
        self._activity = activity
        try:
            yield
        finally:
            self.end_pass()
            self._activity = before

    def heartbeat_fields(self, waiting: float = 0.0) -> dict[str, Any]:
        """Return the timer's fields of a heartbeat. `waiting` is how long the worker has been waiting for others."""
        activity = self._activity
        now = self._now()
        self._read_at = now
        if waiting:
            self._since = now
        computing = max(now - self._since, 0.0)
        return {"waiting": waiting, "computing": computing, "activity": activity, "longest_passes": self._longest}

    def _now(self) -> float:
        """Return the time. After a freeze the pass is timed anew, or a worker that wakes up would count as hung."""
        now = self._clock()
        if now - self._read_at > _FREEZE_SECONDS:
            self._since = now
            self._read_at = now
        return now
