"""Ctrl-C and SIGTERM."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from raytrain.errors import Stopped


class StopSignal:
    def __init__(self) -> None:
        self._received = False

    def received(self) -> bool:
        return self._received

    def send(self) -> None:
        """As if a signal had come."""
        self._received = True

    @contextmanager
    def handled(self, at_once: bool) -> Iterator[None]:
        """With `at_once`, a signal raises `Stopped`. Otherwise the first is only noted, so that the run can save."""
        if threading.current_thread() is not threading.main_thread():
            yield
            return

        def handle(_number: int, _frame: object) -> None:
            again, self._received = self._received, True
            if at_once or again:
                raise KeyboardInterrupt  # the one exception that Ray lets out of a wait

        before = {number: signal.signal(number, handle) for number in (signal.SIGINT, signal.SIGTERM)}
        try:
            yield
        except KeyboardInterrupt:
            raise Stopped("Stopped.") from None
        finally:
            for number, handler in before.items():
                signal.signal(number, handler or signal.SIG_DFL)
