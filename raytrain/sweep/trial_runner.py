"""Executing one of a sweep's runs in a thread, and reporting on it whenever the driver asks."""

import dataclasses
import queue
import threading
import traceback
from dataclasses import dataclass

from raytrain.errors import RaytrainError, Stopped, StorageError
from raytrain.pipeline import outages
from raytrain.pipeline.launchers import Launcher
from raytrain.pipeline.runner import execute_run
from raytrain.pipeline.signals import StopSignal
from raytrain.runs.callbacks import Callback
from raytrain.runs.events import Evaluated, Event
from raytrain.runs.status import Status
from raytrain.sweep.trial_planner import TrialSpec


@dataclass(frozen=True)
class TrialReport:
    """What a run tells the driver: an evaluation, its end, or with neither only that it is alive."""

    name: str
    status: Status | None = None
    step: int = 0
    dev: dict[str, float | None] | None = None
    """The scores of an evaluation at `step` or, at the end, those of the finished model."""
    ending: str | None = None
    """How the run ended: `finished`, `stopped` or `failed`."""
    error: str | None = None
    """Why it failed, or the fault of the storage that stopped it."""


class TrialRunner(Callback):
    """Starts a run at the first call of `report`, and turns its events into reports."""

    def __init__(self, spec: TrialSpec, launcher: Launcher) -> None:
        self.stop = StopSignal()
        self._spec = spec
        self._launcher = launcher
        self._status: Status | None = None
        self._reports: queue.SimpleQueue[TrialReport] = queue.SimpleQueue()
        self._acknowledged = threading.Semaphore(0)
        self._last_had_scores = False
        self._thread = threading.Thread(target=self._run, daemon=True, name="trial")

    def report(self, seconds: float) -> TrialReport:
        """Wait up to `seconds` for the next report. A call also says that the driver has acted on the last one."""
        if self._spec.stop_file.is_file():
            self.stop.send()
        if self._thread.ident is None:
            if self.stop.received():
                return TrialReport(self._spec.name, ending="stopped")
            self._thread.start()
        if self._last_had_scores:
            self._acknowledged.release()
        try:
            report = self._reports.get(timeout=seconds)
        except queue.Empty:
            report = TrialReport(self._spec.name)
        self._last_had_scores = report.dev is not None
        return dataclasses.replace(report, status=self._status)

    def on_status(self, status: Status) -> None:
        self._status = status

    def on_event(self, event: Event) -> None:
        """Report an evaluation. A scheduled run waits for the decision, so that timing cannot move where it stops."""
        if isinstance(event, Evaluated):
            self._reports.put(TrialReport(self._spec.name, step=event.step, dev=event.metrics))
            if self._spec.scheduled:
                self._acknowledged.acquire()

    def _run(self) -> None:
        spec = self._spec
        try:
            result = execute_run(spec.run_spec, spec.inputs, self, self._launcher, self.stop)
            report = TrialReport(spec.name, step=result.steps, dev=result.metrics.get("dev"), ending="finished")
        except Stopped:
            report = TrialReport(spec.name, ending="stopped")
        except RaytrainError as error:
            outage = isinstance(error, StorageError) and outages.will_pass(error)
            report = TrialReport(spec.name, ending="stopped" if outage else "failed", error=str(error))
        except Exception as error:  # noqa: BLE001 - one trial's bug must not end the others
            report = TrialReport(spec.name, ending="failed", error=f"{error!r}\n\n{traceback.format_exc()}")
        self._reports.put(report)
