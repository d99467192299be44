"""Reading and writing a run's logs: `metrics.jsonl`, `events.jsonl` and `ray.log`."""

import json
from collections.abc import Iterator
from contextlib import ExitStack

from raytrain.runs.events import Entry, Evaluated, Event, Extended, StepMetrics, parse_event
from raytrain.runs.jsonl import backwards, each_line, offset_after, sample_lines
from raytrain.storage import Location
from raytrain.storage.growing import GrowingFile
from raytrain.storage.local import as_storage_error, scratch_folder
from raytrain.storage.location import without_nan

METRICS = "metrics.jsonl"
EVENTS = "events.jsonl"
RAY_LOG = "ray.log"


def read_steps(run: Location) -> Iterator[StepMetrics]:
    """Yield the stored steps of a run in order, without holding them all in memory."""
    return map(StepMetrics.from_json, each_line(run / METRICS))


def sample_steps(run: Location, places: int) -> Iterator[StepMetrics]:
    """Yield a few dozen steps from each of this many places in the log, in order. Its length makes no difference."""
    return map(StepMetrics.from_json, sample_lines(run / METRICS, places))


def read_events(run: Location) -> Iterator[Event]:
    """Yield the stored events of a run in the order in which they happened."""
    return map(parse_event, each_line(run / EVENTS))


def read_evaluations(run: Location) -> list[Evaluated]:
    """Return the latest evaluation of each step, without those of a cool-down that a longer run has replaced."""
    found: dict[int, Evaluated] = {}
    for event in read_events(run):
        if isinstance(event, Evaluated):
            found[event.step] = event
        elif isinstance(event, Extended):
            found = {step: each for step, each in found.items() if step <= event.step}
    return [found[step] for step in sorted(found)]


def read_last_step(run: Location) -> StepMetrics | None:
    return next(_steps_backwards(GrowingFile(run / METRICS)), None)


class Logs:
    """A run's logs, open for writing. Opening reads only their ends, so it is as quick for a long run as a short."""

    def __init__(self, run: Location) -> None:
        self._run = run
        self._closing = ExitStack()
        self._metrics = GrowingFile(run / METRICS)
        self._events = GrowingFile(run / EVENTS)
        self.ray_log = (run.path or self._closing.enter_context(scratch_folder())) / RAY_LOG
        """A local file. For a run in an object store, `flush` copies it there."""
        self._stored_ray_log = GrowingFile(run / RAY_LOG)
        self._ray_bytes_copied = 0
        for log in (self._metrics, self._events):  # a driver that was killed may have left half a line
            log.truncate(next((end for end, _ in backwards(log)), 0))
            if run.path and not log.size:
                log.file.write_from(0, b"")  # so that it can be followed from the start

    @property
    def metrics_bytes(self) -> int:
        return self._metrics.size

    def steps_backwards(self) -> Iterator[StepMetrics]:
        return _steps_backwards(self._metrics)

    def events_backwards(self) -> Iterator[Event]:
        return (parse_event(line) for _, line in backwards(self._events, quietly=True))

    def append(self, entry: Entry) -> None:
        log = self._metrics if isinstance(entry, StepMetrics) else self._events
        log.append(json.dumps(without_nan(entry.to_json())).encode() + b"\n")

    def roll_back(self, step: int) -> None:
        """Drop the metrics of later steps."""
        self._metrics.truncate(offset_after(self._metrics, step))

    def flush(self) -> None:
        """Store all that has been logged, so that it outlasts the loss of this machine or of its power."""
        # The events go first, so that a reader who finds a step also finds the evaluations that came before it.
        self._events.flush()
        self._metrics.flush()
        if self._run.path is None and self.ray_log.is_file():
            with as_storage_error("read", self.ray_log), self.ray_log.open("rb") as stream:
                stream.seek(self._ray_bytes_copied)
                self._stored_ray_log.append(stream.read())
                self._ray_bytes_copied = stream.tell()
            self._stored_ray_log.flush()

    def close(self) -> None:
        self._closing.close()


def _steps_backwards(log: GrowingFile) -> Iterator[StepMetrics]:
    return (StepMetrics.from_json(line) for _, line in backwards(log, quietly=True))
