"""Turning Ctrl-C and SIGTERM into a request to stop."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from raytrain.errors import Stopped

RESUMABLE = 75
"""The exit status with which a task under Slurm says that it was told to stop, and should be run again."""

_open: list["StopSignal"] = []
"""The stop signals whose `handled` blocks the main thread is in, the outermost first."""


class StopSignal:
    """A request to stop. Nested `handled` blocks share it, so one that comes too late for a stage stops the next."""

    def __init__(self) -> None:
        self._received = False
        self._enclosing: list[StopSignal] = []

    def received(self) -> bool:
        return any(each._received for each in (self, *self._enclosing))

    def send(self) -> None:
        """Ask for a stop at the next chance to save. Any thread may call this."""
        self._received = True

    @contextmanager
    def handled(self, at_once: bool) -> Iterator[None]:
        """Handle SIGINT and SIGTERM within the block, if this is the main thread.

        With `at_once`, a signal raises `Stopped`. Otherwise the first is only noted, so that the run can save.
        """
        if threading.current_thread() is not threading.main_thread():
            yield
            return
        self._enclosing = list(_open)
        if at_once and self.received():
            raise Stopped("Stopped.")
        interrupted = False

        def handle(_number: int, _frame: object) -> None:
            nonlocal interrupted
            again = self._received
            for each in (self, *self._enclosing):
                each.send()
            if at_once or again:
                interrupted = True
                raise KeyboardInterrupt  # the one exception that Ray lets out of a wait

        before = {number: signal.signal(number, handle) for number in (signal.SIGINT, signal.SIGTERM)}
        _open.append(self)
        try:
            yield
        except Stopped:
            raise
        except BaseException as error:
            # A library that is interrupted while it loads may raise an error of its own, such as ImportError.
            if interrupted or isinstance(error, KeyboardInterrupt):
                raise Stopped("Stopped.") from None
            raise
        finally:
            _open.pop()
            for number, handler in before.items():
                signal.signal(number, handler or signal.SIG_DFL)
