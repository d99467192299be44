"""A worker's line to the coordinator, kept up by a thread of its own."""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from raytrain.distributed.messages import Heartbeat, HeartbeatReply
from raytrain.distributed.worker_state import WorkerState

Send = Callable[[Heartbeat], HeartbeatReply | None]
"""Returns None if the coordinator could not be reached."""

_HURRIED_SECONDS = 0.02


class HeartbeatSender:
    def __init__(self, first: Heartbeat, send: Send, kill: Callable[[], None] = lambda: None) -> None:
        """`kill` ends the worker at the coordinator's word. It is called from here, as the worker may be hung."""
        self.worker_state = WorkerState(first)
        """Read it freely; change it inside `changing`."""
        self.vitals: Callable[[], dict[str, Any]] = dict
        """Gives the fields of a beat that change by the moment."""
        self._send, self._kill = send, kill
        self._answered = self._hurry_until = time.monotonic()
        self._lock = threading.Condition()
        self._wake, self._closed = threading.Event(), False
        threading.Thread(target=self._run, daemon=True, name="heartbeat").start()

    @property
    def unanswered_seconds(self) -> float:
        return time.monotonic() - self._answered

    @contextmanager
    def changing(self, urgent: bool = False) -> Iterator[WorkerState]:
        with self._lock:
            yield self.worker_state
        if urgent:  # others may be standing still until the coordinator hears of this, and answers
            self._hurry_until = time.monotonic() + 2
            self._wake.set()

    def wait_until(self, condition: Callable[[WorkerState], object], seconds: float | None = None) -> None:
        with self._lock:
            self._lock.wait_for(lambda: condition(self.worker_state), seconds)

    def close(self) -> None:
        self._closed = True

    def _run(self) -> None:
        while not self._closed:
            with self._lock:
                self.worker_state.set(**self.vitals())
                beat = self.worker_state.beat()
            directive = self._send(beat)
            if directive and directive.kill:
                self._kill()
            with self._lock:
                if directive is not None:
                    self.worker_state.obey(directive)
                    self._answered = time.monotonic()
                self._lock.notify_all()
            interval = self.worker_state.directive.interval
            hurried = self.worker_state.now.phase == "ready" and time.monotonic() < self._hurry_until
            self._wake.wait(max(_HURRIED_SECONDS, interval / 5) if hurried else interval)
            self._wake.clear()
