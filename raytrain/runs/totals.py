"""What a run's logs add up to. Saves and resumes carry the totals so far, so a resume reads back only to the last."""

import dataclasses
import itertools
from dataclasses import dataclass, field
from typing import Self

from raytrain.runs.events import (
    Evaluated,
    Event,
    Extended,
    Resumed,
    Saved,
    StepMetrics,
    WorkerHung,
    WorkerLeft,
    WorkerLost,
)
from raytrain.runs.layout import STATUS
from raytrain.runs.logs import Logs
from raytrain.storage import Location


@dataclass
class Totals:
    """The counts that a run's status shows, summed over all of its drivers."""

    preemptions: int = 0
    steps_redone: int = 0
    checkpoint_step: int = 0
    dev: dict[str, float | None] = field(default_factory=dict)
    paused: float = 0.0
    """The seconds of pause in `metrics.jsonl`, up to the line of `step`."""
    step: int = 0

    @classmethod
    def read(cls, run: Location, logs: Logs, began: float) -> Self:
        """Work the totals out from the ends of the logs. `began` is the time of the first step."""
        later = []
        for event in logs.events_backwards():
            if isinstance(event, Saved | Resumed) and event.totals:
                names = {each.name for each in dataclasses.fields(cls)}
                totals = cls(**{name: value for name, value in event.totals.items() if name in names})
                break
            later.append(event)
        else:
            totals = cls._from_goodput(run, logs, began)
        for event in reversed(later):
            totals.count_event(event)
        totals.paused += _paused_after(logs, totals.step)
        totals.step = next((metrics.step for metrics in logs.steps_backwards()), 0)
        return totals

    def count_event(self, event: Event) -> None:
        match event:
            case WorkerLost() | WorkerLeft() | WorkerHung():
                self.preemptions += 1
            case Resumed():
                self.steps_redone += event.redone
                self.checkpoint_step = min(self.checkpoint_step, event.step)
            case Extended():
                self.checkpoint_step = event.step
                self.dev = {}
            case Saved():
                self.checkpoint_step = event.step
            case Evaluated():
                self.dev = event.metrics

    def count_step(self, metrics: StepMetrics) -> None:
        self.paused += metrics.paused or 0
        self.step = metrics.step

    def roll_back(self, logs: Logs, step: int) -> None:
        """Take out the pauses after `step`. Call this before the logs lose those lines."""
        self.paused = max(self.paused - _paused_after(logs, step), 0) if step else 0
        self.step = min(self.step, step)

    @classmethod
    def _from_goodput(cls, run: Location, logs: Logs, began: float) -> Self:
        """If no event carries totals, the stored goodput gives the pauses without a pass over every step."""
        status = (run / STATUS).read_json() or {}
        if status.get("goodput") is not None:
            for metrics in logs.steps_backwards():
                if metrics.step <= status["step"]:
                    return cls(paused=(1 - status["goodput"]) * (metrics.time - began), step=metrics.step)
        return cls()


def _paused_after(logs: Logs, step: int) -> float:
    later = itertools.takewhile(lambda metrics: metrics.step > step, logs.steps_backwards())
    return float(sum(metrics.paused or 0 for metrics in later))
