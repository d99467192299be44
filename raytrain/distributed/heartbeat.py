"""The thread that sends a worker's heartbeats to the coordinator."""

import threading
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from raytrain.distributed.messages import Failure, Heartbeat, HeartbeatReply
from raytrain.distributed.worker_state import WorkerState

Send = Callable[[Heartbeat], HeartbeatReply | None]
"""A function that sends one heartbeat. It returns None if the coordinator could not be reached."""

_FAST_INTERVAL_SECONDS = 0.02
_FAST_PERIOD_SECONDS = 2.0
"""For this long after an urgent change, a worker that is between views sends its heartbeats faster."""
_FAILURE_REPORT_SECONDS = 30.0


class HeartbeatSender:
    """A worker's `WorkerState`, with its lock and a thread that keeps it in step with the coordinator."""

    def __init__(self, first: Heartbeat, send: Send, kill: Callable[[], None] = lambda: None) -> None:
        """`kill` ends the worker when the coordinator says so. This thread calls it, since the worker may be hung."""
        self.state = WorkerState(first)
        """Read this freely, but change it only inside `updating`."""
        self.live_fields: Callable[[], dict[str, Any]] = dict
        """A function that gives the fields of a heartbeat that change from moment to moment."""
        self._send = send
        self._kill = kill
        self._answered_at = time.monotonic()
        self._fast_until = self._answered_at
        self._lock = threading.Condition()
        self._wake = threading.Event()
        self._closed = False
        threading.Thread(target=self._run, daemon=True, name="heartbeat").start()

    @property
    def unanswered_seconds(self) -> float:
        """The time since the coordinator last replied."""
        return time.monotonic() - self._answered_at

    @contextmanager
    def updating(self, urgent: bool = False) -> Iterator[WorkerState]:
        """Lock the state for a change. An `urgent` one is sent at once, since other workers may be waiting for it."""
        with self._lock:
            yield self.state
        if urgent:
            self._fast_until = time.monotonic() + _FAST_PERIOD_SECONDS
            self._wake.set()

    def wait_until(self, condition: Callable[[WorkerState], object], seconds: float | None = None) -> None:
        """Wait until the condition holds or the time is up. It is tested again after each heartbeat."""
        with self._lock:
            self._lock.wait_for(lambda: condition(self.state), seconds)

    @contextmanager
    def reporting_failure(self) -> Iterator[None]:
        """Wrap the whole life of a worker, and stop the heartbeats when it ends.

        The coordinator hears of an exception before Ray Train does, and decides whether the run goes on.
        """
        try:
            yield
        except Exception as error:
            with self.updating(urgent=True) as state:
                state.set(failure=Failure(type(error).__name__, str(error), state.current.step, traceback.format_exc()))
            self.wait_until(lambda state: state.reply.release, _FAILURE_REPORT_SECONDS)
            raise
        finally:
            self.close()

    def close(self) -> None:
        self._closed = True

    def _run(self) -> None:
        while not self._closed:
            with self._lock:
                self.state.set(**self.live_fields())
                heartbeat = self.state.next_heartbeat()
            reply = self._send(heartbeat)
            if reply and reply.kill:
                self._kill()
            with self._lock:
                if reply is not None:
                    self.state.apply(reply)
                    self._answered_at = time.monotonic()
                self._lock.notify_all()
            interval = self.state.reply.interval
            if self.state.current.phase == "ready" and time.monotonic() < self._fast_until:
                interval = max(_FAST_INTERVAL_SECONDS, interval / 5)
            self._wake.wait(interval)
            self._wake.clear()
