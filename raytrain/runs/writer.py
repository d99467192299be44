"""The driver's record of a run."""

import dataclasses
import itertools
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from raytrain.config.job import Job
from raytrain.errors import StorageError
from raytrain.process import current_owner
from raytrain.runs import manifest
from raytrain.runs.callbacks import Callback, CallbackList
from raytrain.runs.events import (
    CURRENT_STEP,
    Entry,
    Event,
    Extended,
    Finished,
    GroupChanged,
    OutputReady,
    Resumed,
    RunFailed,
    RunStopped,
    Saved,
    Started,
    StepMetrics,
)
from raytrain.runs.layout import CHECKPOINTS, DRAFTS, OUTCOMES, PROVENANCE, RESULT, STATUS
from raytrain.runs.logs import METRICS, Logs, read_steps
from raytrain.runs.result import RESULT_FORMAT
from raytrain.runs.status import Status
from raytrain.runs.tensorboard import TensorBoardCallback
from raytrain.runs.totals import Totals
from raytrain.storage import Location
from raytrain.storage.location import parse_json, without_nan
from raytrain.storage.retries import brief_retries

STALLED = "no step for"
"""How the message of a run that has stalled begins. Its last speed is then no longer shown."""

_UPLOAD_BYTES_PER_SECOND = 200_000  # each upload rewrites a log, so the longer it is, the less often that is done
_RECENT_STEPS = 50


class RunWriter:
    """The one writer of a run's logs and status. It publishes checkpoints and the model, and calls the callbacks.

    Call `start`, then `record`, `publish` and `update` as the run goes on, then `complete` or `abandon`, and `close`.
    """

    def __init__(
        self,
        job: Job,
        run: Location,
        total_steps: int,
        callback: Callback,
        may_write: Callable[[], None] = lambda: None,
    ) -> None:
        """`may_write` raises if this driver has lost the run to another."""
        self._job = job
        self._run = run
        self._may_write = may_write
        self._logs = Logs(run)
        self._tensorboard = TensorBoardCallback(run)
        self.callback: Callback = CallbackList([self._tensorboard], console=callback)
        worker_seconds = (parse_json((run / STATUS).read()) or {}).get("worker_seconds", 0.0)
        self.status = Status(job.path, total_steps, owner=current_owner(), worker_seconds=worker_seconds)
        self._slots_held = 0
        self._counted_at = time.monotonic()
        self.finished: OutputReady | None = None
        """The report that the output is ready, once it has come."""
        self._ending: dict[str, str] = {"state": "interrupted"}
        self._recent_steps: deque[StepMetrics] = deque(maxlen=_RECENT_STEPS)
        self._damaged_checkpoints: set[str] = set()
        self._published_checkpoints: set[str] = set()
        self._group_changed = True
        self._status_written_at = float("-inf")
        self._logs_flushed_at = float("-inf")
        self._first_step_time = next((metrics.time for metrics in read_steps(run)), 0.0)
        self._totals = Totals.read(run, self._logs, self._first_step_time)
        # The event of a save is written after its manifest, and may have been lost.
        self._totals.checkpoint_step = max(self._totals.checkpoint_step, manifest.newest_step(run / CHECKPOINTS))
        self._read_recent_steps()
        run.discard_unfinished(0)

    @property
    def ray_log(self) -> Path:
        return self._logs.ray_log

    def start(self) -> None:
        self.callback.on_start(self._job, str(self._run))
        self.update("starting", 0)

    def record(self, entry: Entry) -> None:
        """Log a committed step or an event, and pass it on to the callbacks."""
        self._may_write()
        if isinstance(entry, StepMetrics):
            self._record_step(entry)
        elif isinstance(entry, GroupChanged):
            self._group_changed = True
        else:
            self._record_event(entry)

    def publish(self, pending: manifest.PendingCheckpoint) -> None:
        """Make a worker's files a checkpoint. The logs are stored first, so that a resumed run's have no gap."""
        checkpoints = self._run / CHECKPOINTS
        if pending.step < self.status.checkpoint_step or pending.folder in self._published_checkpoints:
            return
        self._published_checkpoints.add(pending.folder)
        if not all((checkpoints / pending.folder / name).is_file() for name in pending.files):
            return  # it was superseded and removed while its worker was cut off
        self._may_write()
        self._flush()
        manifest.publish(checkpoints, pending)
        self.record(
            Saved(
                step=pending.step,
                folder=pending.folder,
                seconds=round(pending.seconds, 4),
                held_seconds=round(pending.held_seconds, 4),
            )
        )
        folders = manifest.list_checkpoints(checkpoints)
        keep = self._job.checkpoint.keep
        cooldown_after = self._job.train.last_step_before_cooldown(self.status.total_steps)
        for name in manifest.superseded(folders, pending.folder, keep, self._damaged_checkpoints, cooldown_after):
            manifest.remove(checkpoints / name)

    def hold(self, slots: int) -> None:
        """Note how many slots the run holds, where that is more than its workers: some may be loading or labelling."""
        self._count_worker_seconds()
        self._slots_held = slots

    def update(self, state: str, workers: int, message: str = "") -> None:
        """Set the status and show it. Call this often: it stores the status only every second or so."""
        now = time.monotonic()
        changed = (state, message, workers) != (self.status.state, self.status.message, self.status.workers)
        self._count_worker_seconds()
        self._set_status(state=state, workers=workers, message=message, updated=time.time(), **self._speed())
        if message.startswith(STALLED):
            self._set_status(tokens_per_second=None, mfu=None, seconds_left=None)
        if changed or now - self._status_written_at > (1 if self._run.path else 5):
            self._may_write()
            (self._run / STATUS).write_json(without_nan(dataclasses.asdict(self.status)))
            self._status_written_at = now
        upload_interval = max(5, self._logs.metrics_bytes / _UPLOAD_BYTES_PER_SECOND)
        if not self._run.path and now - self._logs_flushed_at > upload_interval:
            self._may_write()
            self._flush()
            self._logs_flushed_at = now
        self.callback.on_status(self.status)

    def complete(self, provenance: dict[str, Any]) -> None:
        """Put the output in place, then write `result.json`, which is what makes a run finished."""
        assert self.finished is not None
        self._may_write()
        output = self._run / self._job.output
        (self._run / self.finished.draft).move_to(output)
        if output.name == "model":
            (output / PROVENANCE).write_json({"format_version": RESULT_FORMAT} | provenance)
        outcomes = self._run / f"{self.finished.draft}-{OUTCOMES}"
        if outcomes.files():
            outcomes.move_to(self._run / OUTCOMES)
        (self._run / DRAFTS).delete()
        self._run.discard_unfinished(0)
        self._flush()
        result = {
            "format_version": RESULT_FORMAT,
            "name": self.status.name,
            **self.finished.summary.result_keys(),
            "steps_redone": self.status.steps_redone,
            "preemptions": self.status.preemptions,
            "goodput": self.status.goodput,
            "provenance": provenance,
        }
        (self._run / RESULT).write_json(without_nan(result))
        self._ending = {"state": "finished", "message": ""}
        scores = self.finished.summary.scores
        self._set_status(dev=scores.metrics.get("dev", {}) if scores else {})
        with brief_retries(), suppress(StorageError):  # the result outranks the status
            self.update("finished", 0)

    def abandon(self, state: str, message: str) -> None:
        """Record why the run has `stopped` or `failed`. The status is tried even if the logs cannot be written."""
        try:
            self._may_write()
            if self._ending["state"] != "finished":
                self._ending = {"state": state, "message": message}
            self.record(RunStopped(message=message) if state == "stopped" else RunFailed(message=message))
            self._flush()
        finally:
            self.update(state, 0, message)

    def close(self) -> None:
        try:
            self._set_status(**self._ending)
            self.callback.on_end(self.status)
        finally:
            self._logs.close()

    def _record_step(self, metrics: StepMetrics) -> None:
        if self._group_changed and self._recent_steps:
            paused = max(metrics.time - self._recent_steps[-1].time, 0)
            metrics = dataclasses.replace(metrics, paused=round(paused, 3))
        self._group_changed = False
        self._logs.append(metrics)
        self._first_step_time = self._first_step_time or metrics.time
        self._totals.count_step(metrics)
        self._add_recent_step(metrics)
        self._set_status(step=metrics.step, loss=metrics.loss, goodput=self._goodput())
        self.callback.on_step(metrics)

    def _record_event(self, event: Event) -> None:
        step = self.status.step if event.step == CURRENT_STEP else event.step
        event = dataclasses.replace(event, time=event.time or time.time(), step=step)
        if isinstance(event, Resumed):
            event = self._resume(event)
        elif isinstance(event, Extended):
            self._roll_back(event.step)
        elif isinstance(event, OutputReady):
            self.finished = event
            event = Finished(time=event.time, step=event.step)
        self._totals.count_event(event)
        self._copy_totals_to_status()
        if isinstance(event, Saved | Resumed):
            event = dataclasses.replace(event, totals=dataclasses.asdict(self._totals))
        self._logs.append(event)
        if isinstance(event, Extended):  # before the folder takes the longer job
            self._flush()
        self.callback.on_event(event)

    def _resume(self, event: Resumed) -> Resumed | Started:
        """Roll the logs back to the step that the workers go on from, and return the event to log."""
        self._damaged_checkpoints.update(event.damaged)
        redone = max(self.status.step - event.step, 0)
        if event.step > self.status.step:
            lost = f"steps {self.status.step + 1:,} to {event.step:,}"
            self.callback.warn(f"{self._run / METRICS} has lost {lost}. The model is not affected.")
        self._roll_back(event.step)
        if event.step or redone or event.damaged:
            return dataclasses.replace(event, redone=redone)
        return Started(time=event.time, step=0)

    def _roll_back(self, step: int) -> None:
        self._totals.roll_back(self._logs, step)
        self._logs.roll_back(step)
        self._read_recent_steps()
        self._group_changed = True

    def _count_worker_seconds(self) -> None:
        now = time.monotonic()
        seconds = (now - self._counted_at) * max(self._slots_held, self.status.workers)
        self._counted_at = now
        self._set_status(worker_seconds=self.status.worker_seconds + seconds)

    def _flush(self) -> None:
        self._logs.flush()
        self._tensorboard.flush()

    def _read_recent_steps(self) -> None:
        self._recent_steps.clear()
        for metrics in reversed(list(itertools.islice(self._logs.steps_backwards(), _RECENT_STEPS))):
            self._add_recent_step(metrics)
        if self._recent_steps:
            last = self._recent_steps[-1]
            self._set_status(step=last.step, loss=last.loss, goodput=self._goodput())
        else:
            self._first_step_time = 0.0
            self._totals.paused = 0.0
            self._set_status(step=0, loss=None, goodput=None)
        self._copy_totals_to_status()

    def _add_recent_step(self, metrics: StepMetrics) -> None:
        if metrics.paused is not None:
            self._recent_steps.clear()  # the speed before a pause says little about the speed after it
        self._recent_steps.append(metrics)

    def _goodput(self) -> float | None:
        elapsed = self._recent_steps[-1].time - self._first_step_time
        return max(1 - self._totals.paused / elapsed, 0) if elapsed > 0 else None

    def _speed(self) -> dict[str, float]:
        """Return the fields of the status that follow from the speed of the recent steps."""
        if len(self._recent_steps) < 2:
            return {}
        first, *later = self._recent_steps
        seconds = later[-1].time - first.time
        if seconds <= 0:
            return {}
        tokens = sum(metrics.tokens for metrics in later)
        seconds_left = (self.status.total_steps - self.status.step) * seconds / len(later)
        speed: dict[str, float] = {"tokens_per_second": round(tokens / seconds), "seconds_left": round(seconds_left)}
        ideal_seconds = sum(metrics.ideal_seconds or 0 for metrics in later)
        if ideal_seconds:
            speed["mfu"] = round(ideal_seconds / seconds, 4)
        return speed

    def _copy_totals_to_status(self) -> None:
        self._set_status(
            preemptions=self._totals.preemptions,
            steps_redone=self._totals.steps_redone,
            checkpoint_step=self._totals.checkpoint_step,
            dev=self._totals.dev,
        )

    def _set_status(self, **values: Any) -> None:
        self.status = dataclasses.replace(self.status, **values)
