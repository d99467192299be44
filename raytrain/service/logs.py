"""`raytrain logs`: the story of a run in words, from its events and from what the queue has recorded of it."""

import itertools
import re
import time
from collections.abc import Iterator
from typing import NamedTuple

from raytrain.distributed.health_warnings import warning_for
from raytrain.runs import events
from raytrain.runs.descriptions import describe_event
from raytrain.runs.jsonl import backwards
from raytrain.runs.layout import STOP
from raytrain.runs.logs import EVENTS, RAY_LOG
from raytrain.runs.status import stages_in
from raytrain.service.attempts import Attempt, attempt_numbers, read_attempt
from raytrain.service.listing import ListedRun, find_listed
from raytrain.service.submission import read_submission
from raytrain.storage import Location
from raytrain.storage.growing import GrowingFile
from raytrain.storage.retries import in_parallel
from raytrain.sweep.state import TRIALS, SweepState
from raytrain.wording import counted

_PROGRESS_SECONDS = 10
_TAIL_BYTES = 16 << 10
_COLOURS = re.compile(r"\x1b\[[\d;]*m")


class LogLine(NamedTuple):
    time: float
    text: str

    def __str__(self) -> str:
        return f"{time.strftime('%Y-%m-%d %H:%M:%S', time.localtime(self.time))}  {self.text}"


def log_lines(folder: Location, follow: bool = False, last: int | None = None) -> Iterator[LogLine]:
    """Yield a run's log, or its `last` lines, and then how it stands. With `follow`, go on until it has ended."""
    reader = LogReader(folder)
    shown = None
    shown_at = 0.0
    while True:
        run = find_listed(folder)  # this comes first, so that no line is missed at the end
        yield from reader.new_lines(last)
        last = None
        if run is None:
            return
        is_due = run.workers and time.monotonic() - shown_at > _PROGRESS_SECONDS
        if (run.state, run.message) != shown or is_due:
            shown = run.state, run.message
            shown_at = time.monotonic()
            yield LogLine(time.time() if run.is_active or not run.updated else run.updated, describe_run(run))
        if not (follow and run.is_active):
            return
        time.sleep(0.5 if folder.path else 3)


def ray_output(folder: Location, follow: bool = False) -> Iterator[str]:
    """Yield what Ray and the workers have printed, for the run or for each of its stages."""
    offsets: dict[str, int] = {}
    while True:
        run = find_listed(folder)
        for stage in stages_in(folder) or [""]:
            log = GrowingFile(folder / stage / RAY_LOG)
            text = log.read_part(offsets.get(stage, 0), log.size).rpartition(b"\n")[0]
            if text:
                offsets[stage] = offsets.get(stage, 0) + len(text) + 1
                yield from _COLOURS.sub("", text.decode(errors="replace")).split("\n")
        if not (follow and run and run.is_active):
            return
        time.sleep(0.5 if folder.path else 3)


def ray_output_tail(folder: Location) -> str:
    """Return the end of what Ray and the workers have printed for the run, or for its latest stage that has any."""
    logs = (GrowingFile(folder / stage / RAY_LOG) for stage in reversed(stages_in(folder) or [""]))
    tails = (log.read_part(max(log.size - _TAIL_BYTES, 0), log.size) for log in logs if log.size)
    return _COLOURS.sub("", next(tails, b"").decode(errors="replace"))


def describe_run(run: ListedRun) -> str:
    """Return one line on how a run stands."""
    parts = [f"{run.name}/{run.stage}: {run.state}" if run.stage else f"{run.name}: {run.state}"]
    if run.trials:
        parts += [f"{count:,} {state}" for state, count in run.trials.items()]
    elif run.total_steps:
        parts.append(f"step {run.step:,}/{run.total_steps:,}")
    if run.workers:
        parts.append(counted(run.workers, "worker"))
    return ", ".join(parts) + (f": {run.message}" if run.message else "")


class LogReader:
    """Reads a run's lines in the order of their times, and each only once."""

    def __init__(self, folder: Location) -> None:
        self._folder = folder
        self._offsets: dict[str, int] = {}
        self._seen: set[LogLine] = set()
        self._complete: set[str | int] = set()
        """The trials and attempts that had ended when they were last read."""

    def new_lines(self, last: int | None = None) -> list[LogLine]:
        from_queue = [line for line in self._queue_lines() if line not in self._seen]
        self._seen.update(from_queue)
        from_events = in_parallel(lambda part: self._event_lines(*part, last), self._parts(last), threads=16)
        lines = sorted([*from_queue, *itertools.chain(*from_events)], key=lambda line: line.time)
        return lines[-last:] if last else lines

    def _parts(self, last: int | None) -> list[tuple[str, Location]]:
        """Return the name and the folder of each stage or trial that may have new events, or the run itself."""
        sweep = SweepState.read(self._folder)
        if sweep is None:
            return [(stage, self._folder / stage) for stage in stages_in(self._folder)] or [("", self._folder)]
        trials = [trial for _, trial in sweep.trials()]
        ended = [trial.name for trial in trials if trial.has_ended]
        if last:  # each has a line at least, and later trials mostly end later
            self._complete.update(ended[:-last])
        names = [name for name in (self._folder / TRIALS).folders() if name not in self._complete]
        self._complete.update(trial.name for trial in trials if trial.status == "finished")
        return [(name, self._folder / TRIALS / name) for name in names if not name.startswith(".")]

    def _event_lines(self, part: str, folder: Location, last: int | None) -> list[LogLine]:
        lines: list[LogLine] = []
        start = self._offsets.get(part, 0)
        for end, stored in backwards(GrowingFile(folder / EVENTS), quietly=True):
            self._offsets[part] = max(self._offsets.get(part, 0), end)
            if end <= start or len(lines) == last:
                break
            event = events.parse_event(stored)
            if text := _describe(event):
                lines.append(LogLine(event.time, f"{part} step {event.step:,}: {text}".lstrip()))
        return lines[::-1]

    def _queue_lines(self) -> Iterator[LogLine]:
        if submission := read_submission(self._folder):
            yield LogLine(submission.time, f"submitted by {submission.owner}")
        if request := (self._folder / STOP).read_json():
            yield LogLine(request["time"], f"asked to stop by {request['by']}")
        for number in attempt_numbers(self._folder):
            if number not in self._complete and (attempt := read_attempt(self._folder, number)):
                yield from _attempt_lines(attempt)
                if attempt.ending and attempt.ending != "crashed":  # a crash may yet be ruled a failure
                    self._complete.add(number)


def _attempt_lines(attempt: Attempt) -> Iterator[LogLine]:
    yield LogLine(attempt.started, f"attempt {attempt.number} started, as the Ray job {attempt.job}")
    yield from (LogLine(moment, f"warning: {text}") for moment, text in attempt.warnings)
    if attempt.ending:
        detail = f": {attempt.message}" if attempt.message and attempt.ending != "stopped" else ""
        yield LogLine(attempt.ended, f"attempt {attempt.number} ended ({attempt.ending}){detail}")


def _describe(event: events.Event) -> str | None:
    """Add the events that a live view shows in other ways."""
    match event:
        case events.Started() | events.Finished() | events.RunStopped():
            return event.kind
        case events.RunFailed():
            return f"failed: {event.message}"
        case events.Saved():
            return "saved a checkpoint"
    return describe_event(event) or warning_for(event)
