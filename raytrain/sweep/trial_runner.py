"""An order under way: an ordinary run in a thread, which is asked again and again how it is doing."""

import dataclasses
import queue
import threading
import traceback
from dataclasses import dataclass

from raytrain.errors import RaytrainError, Stopped, StorageError
from raytrain.pipeline import outages
from raytrain.pipeline.runner import Launcher, execute_run
from raytrain.pipeline.signals import StopSignal
from raytrain.runs.events import Evaluated, Event
from raytrain.runs.status import Status
from raytrain.runs.writer import Callback
from raytrain.sweep.trial_planner import TrialSpec


@dataclass(frozen=True)
class TrialReport:
    name: str
    status: Status | None = None
    step: int = 0
    dev: dict[str, float | None] | None = None
    """Of an evaluation at `step` or, at the end, of the finished model."""
    ending: str | None = None
    """`finished`, `stopped` or `failed`."""
    error: str | None = None
    """Why it failed, or the fault of the storage that stopped it."""


class TrialRunner(Callback):
    def __init__(self, order: TrialSpec, launcher: Launcher) -> None:
        self._order, self._launcher, self.stop = order, launcher, StopSignal()
        self._status: Status | None = None
        self._reports: queue.SimpleQueue[TrialReport] = queue.SimpleQueue()
        self._heard, self._owed = threading.Semaphore(0), False
        self._thread = threading.Thread(target=self._run, daemon=True, name="trial")

    def report(self, seconds: float) -> TrialReport:
        """A call means that the driver has acted on the last report."""
        if self._order.halt.is_file():
            self.stop.send()
        if self._thread.ident is None:
            if self.stop.received():
                return TrialReport(self._order.name, ending="stopped")
            self._thread.start()
        if self._owed:
            self._heard.release()
        try:
            report = self._reports.get(timeout=seconds)
        except queue.Empty:
            report = TrialReport(self._order.name)
        self._owed = report.dev is not None
        return dataclasses.replace(report, status=self._status)

    def on_status(self, status: Status) -> None:
        self._status = status

    def on_event(self, event: Event) -> None:
        """A raced run waits for the verdict on each evaluation, so that where it stops does not depend on timing."""
        if isinstance(event, Evaluated):
            self._reports.put(TrialReport(self._order.name, step=event.step, dev=event.metrics))
            if self._order.raced:
                self._heard.acquire()

    def _run(self) -> None:
        order = self._order
        try:
            result = execute_run(order.run_spec, order.inputs, self, self._launcher, self.stop)
            report = TrialReport(order.name, step=result.steps, dev=result.metrics.get("dev"), ending="finished")
        except Stopped:
            report = TrialReport(order.name, ending="stopped")
        except RaytrainError as error:
            outage = isinstance(error, StorageError) and outages.will_pass(error)
            report = TrialReport(order.name, ending="stopped" if outage else "failed", error=str(error))
        except Exception as error:  # noqa: BLE001 - one trial's bug must not end the others
            report = TrialReport(order.name, ending="failed", error=f"{error!r}\n\n{traceback.format_exc()}")
        self._reports.put(report)
