"""What a run's logs add up to. Some events carry the totals so far, so a resume reads back only to the last one."""

import dataclasses
import itertools
from dataclasses import dataclass, field

from raytrain.runs.jsonl import Line
from raytrain.runs.layout import STATUS
from raytrain.runs.logs import EVENTS, METRICS, Logs
from raytrain.storage import Location

KEY = "totals"
CARRIED_BY = ("saved", "resumed")
PREEMPTIONS = ("lost", "left", "hung")


@dataclass
class Totals:
    preemptions: int = 0
    steps_redone: int = 0
    checkpoint_step: int = 0
    dev: dict[str, float | None] = field(default_factory=dict)
    paused: float = 0.0
    """The seconds of pause in `metrics.jsonl`, up to the line of `step`."""
    step: int = 0

    @classmethod
    def read(cls, run: Location, logs: Logs, began: float) -> "Totals":
        """`began` is the time of the first step."""
        later, totals = [], None
        for line in logs.latest_first(EVENTS):
            if KEY in line:
                totals = cls(**{key.name: line[KEY][key.name] for key in dataclasses.fields(cls)})
                break
            later.append(line)
        totals = totals or cls._from_goodput(run, logs, began)
        for line in reversed(later):
            totals.count_event(line)
        last = next(logs.latest_first(METRICS), {"step": 0})
        totals.paused, totals.step = totals.paused + _paused_after(logs, totals.step), last["step"]
        return totals

    def count_event(self, line: Line) -> None:
        kind = line["event"]
        if kind in PREEMPTIONS:
            self.preemptions += 1
        elif kind == "resumed":
            self.steps_redone += line["redone"]
            self.checkpoint_step = min(self.checkpoint_step, line["step"])
        elif kind == "saved":
            self.checkpoint_step = line["step"]
        elif kind == "evaluated":
            self.dev = line["metrics"]

    def count_step(self, line: Line) -> None:
        self.paused, self.step = self.paused + line.get("paused", 0), line["step"]

    def roll_back(self, logs: Logs, step: int) -> None:
        """Call this before the logs lose their lines after `step`."""
        self.paused = max(self.paused - _paused_after(logs, step), 0) if step else 0
        self.step = min(self.step, step)

    @classmethod
    def _from_goodput(cls, run: Location, logs: Logs, began: float) -> "Totals":
        """With no totals in the events, the stored goodput tells the pauses without a pass over every step."""
        status = (run / STATUS).read_json() or {}
        if status.get("goodput") is not None:
            for line in logs.latest_first(METRICS):
                if line["step"] <= status["step"]:
                    return cls(paused=(1 - status["goodput"]) * (line["time"] - began), step=line["step"])
        return cls()


def _paused_after(logs: Logs, step: int) -> float:
    later = itertools.takewhile(lambda line: line["step"] > step, logs.latest_first(METRICS))
    return float(sum(line.get("paused", 0) for line in later))
