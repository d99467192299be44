"""A run's logs, read as a stream and thinned to the few hundred points that a chart can show."""

import itertools
import math
from collections import defaultdict
from dataclasses import dataclass, field

from raytrain.runs.events import Extended, Resumed, WorkerHung, WorkerLeft, WorkerLost, WorkersDiverged, WorkerYielded
from raytrain.runs.logs import read_evaluations, read_events, read_last_step, read_steps, sample_steps
from raytrain.storage import Location

MARKS = {
    WorkerLost.kind: "worker lost",
    WorkerLeft.kind: "left on notice",
    WorkerYielded.kind: "worker given up to the queue",
    WorkerHung.kind: "worker hung",
    WorkersDiverged.kind: "workers' weights differed",
    Resumed.kind: "resumed",
    Extended.kind: "made longer",
}
"""The kinds of event that a chart marks, each with its label."""
_POINTS = 600
_WHOLE_STEPS = 30_000


@dataclass
class History:
    """The curves of a run. Each maps steps to values, and has at most a few points in any span of `width` steps."""

    width: int
    dev: dict[int, float | None]
    marks: list[tuple[int, str]]
    """The step and the kind of each event that is in `MARKS`."""
    loss: dict[int, float | None] = field(default_factory=dict)
    """The mean loss of each span."""
    workers: dict[int, int] = field(default_factory=dict)
    """The number of workers at both ends of each span, and where it was lowest and highest."""
    best: tuple[int, float | None] | None = None
    """The step and the score of the best evaluation so far."""
    seconds: dict[str, float] = field(default_factory=dict)
    """The mean seconds that a step spent on each of its parts. It is empty if the log does not say."""
    is_sampled: bool = False
    """Whether `loss` and `workers` come from only some of each span's steps."""


def history_of(run: Location, metric: str, quick: bool = False) -> History | None:
    """Return the curves of a run, or None if it has made no step. If `quick`, a long run's steps are sampled."""
    last = read_last_step(run)
    if last is None:
        return None
    width = _width_for(last.step)
    marks = {}
    for event in read_events(run):
        if event.kind in MARKS:
            marks[event.step // width, event.kind] = event.step, event.kind
    best = next(((each.step, each.metrics.get(metric)) for each in reversed(read_evaluations(run)) if each.best), None)
    history = History(width, evaluations(run, metric, last.step), sorted(marks.values()), best=best)
    history.is_sampled = quick and last.step > _WHOLE_STEPS
    steps = sample_steps(run, _POINTS) if history.is_sampled else read_steps(run)
    seconds: dict[str, float] = defaultdict(float)
    timed = 0
    for _, span in itertools.groupby(steps, lambda metrics: (metrics.step - 1) // width):
        total = 0.0
        count = 0
        first = fewest = most = latest = next(span)
        for latest in itertools.chain([first], span):
            if latest.loss is not None:
                total += latest.loss
                count += 1
            if latest.seconds:
                timed += 1
                for part, spent in latest.seconds.items():
                    seconds[part] += spent
            if latest.workers < fewest.workers:
                fewest = latest
            elif latest.workers > most.workers:
                most = latest
        history.loss[latest.step] = total / count if count else None
        history.workers |= sorted((each.step, each.workers) for each in (first, fewest, most, latest))
    history.seconds = {part: spent / timed for part, spent in seconds.items()}
    return history


def evaluations(run: Location, metric: str, steps: int) -> dict[int, float | None]:
    """Return a run's dev scores by step. Of those in one span of a run of `steps` steps, only the last is kept."""
    width = _width_for(steps)
    by_span = {event.step // width: (event.step, event.metrics.get(metric)) for event in read_evaluations(run)}
    return dict(by_span[span] for span in sorted(by_span))


def _width_for(steps: int) -> int:
    return max(math.ceil(steps / _POINTS), 1)
