"""A run's logs, read as a stream and thinned to the few hundred points that a chart can show."""

import itertools
import math
from dataclasses import dataclass, field

from raytrain.runs.jsonl import each_line, last_line
from raytrain.runs.logs import EVENTS, METRICS
from raytrain.storage import Location

MARKS = {
    "lost": "worker lost",
    "left": "left on notice",
    "hung": "worker hung",
    "diverged": "workers' weights differed",
    "resumed": "resumed",
}
_POINTS = 600


@dataclass
class History:
    """Each series is by step, and has at most a few points in any span of `width` steps."""

    width: int
    dev: dict[int, float | None]
    marks: list[tuple[int, str]]
    """The step and the kind of events in `MARKS`."""
    loss: dict[int, float | None] = field(default_factory=dict)
    """The mean of each span."""
    workers: dict[int, int] = field(default_factory=dict)
    """The counts at the two ends of each span, and its fewest and most."""


def history_of(run: Location, metric: str) -> History | None:
    """None if the run has made no step."""
    if (last := last_line(run / METRICS)) is None:
        return None
    width = _width_for(last["step"])
    marked = (line for line in each_line(run / EVENTS) if line["event"] in MARKS)
    marks = {(line["step"] // width, line["event"]): (line["step"], line["event"]) for line in marked}
    history = History(width, evaluations(run, metric, last["step"]), sorted(marks.values()))
    for _, span in itertools.groupby(each_line(run / METRICS), lambda line: (line["step"] - 1) // width):
        total, count = 0.0, 0
        first = fewest = most = line = next(span)
        for line in itertools.chain([first], span):
            if line["loss"] is not None:
                total, count = total + line["loss"], count + 1
            if line["workers"] < fewest["workers"]:
                fewest = line
            elif line["workers"] > most["workers"]:
                most = line
        history.loss[line["step"]] = total / count if count else None
        history.workers |= sorted((each["step"], each["workers"]) for each in (first, fewest, most, line))
    return history


def evaluations(run: Location, metric: str, steps: int) -> dict[int, float | None]:
    """Keep the last score of each span of a run that long. A step that was evaluated twice counts once."""
    width, evaluated = _width_for(steps), (line for line in each_line(run / EVENTS) if line["event"] == "evaluated")
    found = {line["step"] // width: (line["step"], line["metrics"].get(metric)) for line in evaluated}
    return dict(found[span] for span in sorted(found))


def _width_for(steps: int) -> int:
    return max(math.ceil(steps / _POINTS), 1)
