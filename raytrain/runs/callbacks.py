"""Callbacks, through which the terminal, TensorBoard, experiment trackers and users' own code follow a run."""

import logging
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path

from raytrain.config.job import Job
from raytrain.runs.events import Event, StepMetrics
from raytrain.runs.status import Status


class Callback:
    """Follows a run. Override any of the `on_` methods, which are called on the driver, in one thread.

    They are given only what has been committed and logged. An exception from one of them fails the run.
    """

    def on_start(self, job: Job, folder: str) -> None:
        """The run or the stage in `folder` starts or resumes. `job` has its defaults filled in."""

    def on_step(self, metrics: StepMetrics) -> None:
        """A step has been made. After a `resumed` event, the steps since the checkpoint come again."""

    def on_event(self, event: Event) -> None:
        """Something has happened, such as an evaluation, a save or the loss of a worker."""

    def on_status(self, status: Status) -> None:
        """This is called often, whether or not the status has changed."""

    def on_end(self, status: Status) -> None:
        """The state is now `finished`, `stopped` or `failed`, or `interrupted` if this driver has lost its lease."""

    # Messages for the user go to a single callback: the terminal's, or else a plain `Callback`.

    def note(self, text: str) -> None:
        """Say what the driver is busy with."""

    def warn(self, text: str) -> None:
        logging.getLogger("raytrain").warning(text)

    def divert(self, log: Path) -> bool:
        """Send whatever else this process prints to a file from now on, and return whether that was done."""
        return False


class CallbackList(Callback):
    """Calls several callbacks in turn. `console` comes last, and it alone is given the messages for the user."""

    def __init__(self, callbacks: Sequence[Callback], console: Callback) -> None:
        self._callbacks = [*callbacks, console]
        self._console = console

    def on_start(self, job: Job, folder: str) -> None:
        for callback in self._callbacks:
            callback.on_start(job, folder)

    def on_step(self, metrics: StepMetrics) -> None:
        for callback in self._callbacks:
            callback.on_step(metrics)

    def on_event(self, event: Event) -> None:
        for callback in self._callbacks:
            callback.on_event(event)

    def on_status(self, status: Status) -> None:
        for callback in self._callbacks:
            callback.on_status(status)

    def on_end(self, status: Status) -> None:
        """Every callback gets to close what it has opened, even if an earlier one raises."""
        with ExitStack() as stack:
            for callback in reversed(self._callbacks):
                stack.callback(callback.on_end, status)

    def note(self, text: str) -> None:
        self._console.note(text)

    def warn(self, text: str) -> None:
        self._console.warn(text)

    def divert(self, log: Path) -> bool:
        return self._console.divert(log)
