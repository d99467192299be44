"""Turning Ctrl-C, SIGTERM and `raytrain stop` into a request to stop."""

import _thread
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from raytrain.errors import Stopped

RESUMABLE = 75
"""The exit status with which a task under Slurm says that it was told to stop, and should be run again."""

_open: ContextVar[tuple["StopSignal", ...]] = ContextVar("open", default=())
"""The stop signals whose blocks this thread is in, the outermost first."""


class StopSignal:
    """A request to stop. Nested `handled` blocks share it, so one that comes too late for a stage stops the next."""

    def __init__(self) -> None:
        self._received = False
        self._enclosing: tuple[StopSignal, ...] = ()
        self._is_at_once = False
        """Whether the main thread is in this signal's block, and the innermost `handled` block there is `at_once`."""

    def received(self) -> bool:
        return any(each._received for each in (self, *self._enclosing))

    def send(self) -> None:
        """Ask for a stop at the next chance to save. Any thread may call this."""
        self._received = True

    def interrupt(self) -> None:
        """Do from any thread what a first SIGTERM would: `send`, and end at once any work that has nothing to save."""
        self.send()
        if self._is_at_once:
            _thread.interrupt_main(signal.SIGTERM)

    @contextmanager
    def shared(self) -> Iterator[None]:
        """Let the `handled` blocks within this one, in this thread, receive whatever is sent here."""
        token = _open.set((*_open.get(), self))
        try:
            yield
        finally:
            _open.reset(token)

    @contextmanager
    def handled(self, at_once: bool) -> Iterator[None]:
        """Handle SIGINT and SIGTERM within the block, if this is the main thread.

        With `at_once`, a signal raises `Stopped`. Otherwise the first is only noted, so that the run can save.
        """
        self._enclosing = _open.get()
        if threading.current_thread() is not threading.main_thread():
            yield
            return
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
        modes_before = {each: each._is_at_once for each in (self, *self._enclosing)}
        for each in modes_before:
            each._is_at_once = at_once
        try:
            with self.shared():
                yield
        except Stopped:
            raise
        except BaseException as error:
            # A library that is interrupted while it loads may raise an error of its own, such as ImportError.
            if interrupted or isinstance(error, KeyboardInterrupt):
                raise Stopped("Stopped.") from None
            raise
        finally:
            for each, was_at_once in modes_before.items():
                each._is_at_once = was_at_once
            for number, handler in before.items():
                signal.signal(number, handler or signal.SIG_DFL)
