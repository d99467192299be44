"""The driver's record of a run. It alone writes the logs and the status, and publishes checkpoints and the model."""

import dataclasses
import itertools
import logging
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from raytrain.config.job import Job
from raytrain.errors import StorageError
from raytrain.runs import manifest, totals
from raytrain.runs.jsonl import Line, each_line
from raytrain.runs.layout import DRAFTS, OUTCOMES, PROVENANCE, RESULT, STATUS
from raytrain.runs.logs import EVENTS, METRICS, Logs
from raytrain.runs.status import Status
from raytrain.storage import Location
from raytrain.storage.location import without_nan
from raytrain.storage.retries import briefly

RESULT_FORMAT = 1
STALLED = "no step for"
"""How the message of a run that has stalled begins. Its last speed is then no longer shown."""

_UPLOAD_BYTES_PER_SECOND = 200_000  # each upload rewrites a log, so the longer it is, the less often that is done
_RECENT_STEPS = 50


class Callback:
    """Someone who follows a run. This one only logs warnings."""

    def divert(self, log: Path) -> bool:
        """Send whatever else this process prints to a file from now on, and say whether that was done."""
        return False

    def note(self, text: str) -> None: ...
    def warn(self, text: str) -> None:
        logging.getLogger("raytrain").warning(text)

    def status(self, status: Status) -> None: ...
    def event(self, line: Line) -> None: ...


class RunWriter:
    def __init__(
        self,
        job: Job,
        run: Location,
        total_steps: int,
        callback: Callback,
        may_write: Callable[[], None] = lambda: None,
    ) -> None:
        """`may_write` raises if this driver has lost the run to another."""
        self._run, self._keep, self.callback, self._may_write = run, job.checkpoint.keep, callback, may_write
        self._logs, self._output = Logs(run), run / job.output
        self._recent: deque[Line] = deque(maxlen=_RECENT_STEPS)
        self._damaged: set[str] = set()
        self._published: set[str] = set()
        self._disturbed = True
        self._status_written = self._logs_flushed = float("-inf")
        self.finished: Line | None = None
        self.status = Status(job.path, total_steps)
        self._began = next(each_line(run / METRICS), {"time": 0.0})["time"] if self._logs.size else 0.0
        self._totals = totals.Totals.read(run, self._logs, self._began)
        # The event of a save is written after its manifest, and may have been lost.
        self._totals.checkpoint_step = max(self._totals.checkpoint_step, manifest.newest_step(run / "checkpoints"))
        self._read_recent_steps()
        run.discard_unfinished(0)

    @property
    def ray_log(self) -> Path:
        return self._logs.ray_log

    def record(self, line: Line) -> None:
        """A committed step, an event, or an empty line, which marks a change of group."""
        self._may_write()
        if not line:
            self._disturbed = True
        elif "event" in line:
            self._record_event(line)
        else:
            self._record_step(line)

    def _record_event(self, line: Line) -> None:
        line = {"time": time.time(), "step": self.status.step} | line
        kind = line["event"]
        if kind == "resumed":
            self._damaged |= set(line.setdefault("damaged", {}))
            line["redone"] = max(self.status.step - line["step"], 0)
            if not (line["step"] or line["redone"] or line["damaged"]):
                line = {"time": line["time"], "step": 0, "event": "started"}
            self._go_back_to(line["step"])
        elif kind == "evaluated":
            self._logs.plot(line["step"], {f"dev/{name}": value for name, value in line["metrics"].items()})
        elif kind == "finished":
            self.finished, line = line, {key: line[key] for key in ("time", "step", "event")}
        self._totals.count_event(line)
        self._show_totals()
        carried = {totals.KEY: dataclasses.asdict(self._totals)} if line["event"] in totals.CARRIED_BY else {}
        self._logs.append(EVENTS, line | carried)
        self.callback.event(line)

    def publish(self, draft: manifest.PendingCheckpoint) -> None:
        """Make a worker's files a checkpoint. The logs go first, so that a resumed run's have no gap."""
        checkpoints = self._run / "checkpoints"
        if draft.step < self.status.checkpoint_step or draft.folder in self._published:
            return
        self._published.add(draft.folder)
        if not all((checkpoints / draft.folder / name).is_file() for name in draft.files):
            return  # it was superseded and removed while its worker was cut off
        self._may_write()
        self._logs.flush()
        manifest.publish(checkpoints, draft)
        times = {"seconds": round(draft.seconds, 4), "held_seconds": round(draft.held_seconds, 4)}
        self.record({"event": "saved", "step": draft.step, "folder": draft.folder} | times)
        for name in manifest.superseded(
            manifest.list_checkpoints(checkpoints), draft.folder, self._keep, self._damaged
        ):
            (checkpoints / name / manifest.MANIFEST).delete()
            (checkpoints / name).delete()

    def update(self, state: str, workers: int, message: str = "") -> None:
        """Call often. Stores the status every second or so, and shows it."""
        now, changed = time.monotonic(), (state, message) != (self.status.state, self.status.message)
        self._set(state=state, workers=workers, message=message, updated=time.time(), **self._pace())
        if message.startswith(STALLED):
            self._set(tokens_per_second=None, mfu=None, seconds_left=None)
        if changed or now - self._status_written > (1 if self._run.path else 5):
            self._may_write()
            (self._run / STATUS).write_json(without_nan(dataclasses.asdict(self.status)))
            self._status_written = now
        if not self._run.path and now - self._logs_flushed > max(5, self._logs.size / _UPLOAD_BYTES_PER_SECOND):
            self._may_write()
            self._logs.flush()
            self._logs_flushed = now
        self.callback.status(self.status)

    def complete(self, provenance: dict[str, Any]) -> None:
        """Put the model in place, then write `result.json`, which is what makes a run finished."""
        assert self.finished is not None
        self._may_write()
        (self._run / self.finished["model"]).move_to(self._output)
        if self._output.name == "model":
            (self._output / PROVENANCE).write_json({"format_version": RESULT_FORMAT} | provenance)
        if (outcomes := self._run / f"{self.finished['model']}-{OUTCOMES}").files():
            outcomes.move_to(self._run / OUTCOMES)
        (self._run / DRAFTS).delete()
        self._run.discard_unfinished(0)
        self._logs.flush()
        counts = {key: getattr(self.status, key) for key in ("steps_redone", "preemptions", "goodput")}
        result = {"format_version": RESULT_FORMAT, "name": self.status.name, **self.finished["result"], **counts}
        (self._run / RESULT).write_json(without_nan(result | {"provenance": provenance}))
        self._set(dev=result["metrics"].get("dev", {}))
        with briefly(), suppress(StorageError):  # the result outranks the status
            self.update("finished", 0)

    def abandon(self, state: str, message: str) -> None:
        """Record why the run ends. The status is tried even if the logs cannot be written."""
        try:
            self.record({"event": state, "message": message})
            self._logs.flush()
        finally:
            self.update(state, 0, message)

    def close(self) -> None:
        self._logs.close()

    def _record_step(self, line: Line) -> None:
        if self._disturbed and self._recent:
            line = line | {"paused": round(max(line["time"] - self._recent[-1]["time"], 0), 3)}
        self._disturbed = False
        self._logs.append(METRICS, line)
        self._logs.plot(line["step"], {f"train/{key}": line[key] for key in ("loss", "lr", "grad_norm", "workers")})
        self._began = self._began or line["time"]
        self._totals.count_step(line)
        self._take_in(line)
        self._set(step=line["step"], loss=line["loss"], goodput=self._goodput())

    def _go_back_to(self, step: int) -> None:
        if step > self.status.step:
            lost = f"steps {self.status.step + 1:,} to {step:,}"
            self.callback.warn(f"{self._run / METRICS} has lost {lost}. The model is not affected.")
        self._totals.roll_back(self._logs, step)
        self._logs.roll_back(step)
        self._read_recent_steps()
        self._disturbed = True

    def _read_recent_steps(self) -> None:
        self._recent.clear()
        for line in reversed(list(itertools.islice(self._logs.latest_first(METRICS), _RECENT_STEPS))):
            self._take_in(line)
        if not self._recent:
            self._began = self._totals.paused = 0.0
        last = self._recent[-1] if self._recent else {"step": 0, "loss": None}
        self._set(step=last["step"], loss=last["loss"], goodput=self._goodput())
        self._show_totals()

    def _take_in(self, line: Line) -> None:
        if "paused" in line:
            self._recent.clear()  # the pace before a pause says little about the pace after it
        self._recent.append(line)

    def _goodput(self) -> float | None:
        elapsed = self._recent[-1]["time"] - self._began if self._recent else 0
        return max(1 - self._totals.paused / elapsed, 0) if elapsed > 0 else None

    def _pace(self) -> dict[str, float]:
        if len(self._recent) < 2 or (seconds := self._recent[-1]["time"] - self._recent[0]["time"]) <= 0:
            return {}
        tokens = sum(line["tokens"] for line in self._recent) - self._recent[0]["tokens"]
        left = (self.status.total_steps - self.status.step) * seconds / (len(self._recent) - 1)
        pace: dict[str, float] = {"tokens_per_second": round(tokens / seconds), "seconds_left": round(left)}
        ideal = sum(line.get("ideal_seconds", 0) for line in list(self._recent)[1:])
        return pace | ({"mfu": round(ideal / seconds, 4)} if ideal else {})

    def _show_totals(self) -> None:
        shown = ("preemptions", "steps_redone", "checkpoint_step", "dev")
        self._set(**{key: getattr(self._totals, key) for key in shown})

    def _set(self, **values: Any) -> None:
        self.status = dataclasses.replace(self.status, **values)
