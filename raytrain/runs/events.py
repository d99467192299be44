"""What a run reports: the metrics of each step, and the events between steps.

`StepMetrics` is a line of `metrics.jsonl`, and an `Event` is a line of `events.jsonl`. To add a kind of event, add a
subclass here. Give each of its fields a default, because a log from another version of raytrain may lack any key.
"""

import dataclasses
from dataclasses import dataclass, field
from typing import Any, ClassVar, Self

from raytrain.runs.jsonl import Line
from raytrain.runs.result import RunSummary

CURRENT_STEP = -1
"""The `step` of an event whose producer does not know it. The run's writer puts the last committed step there."""

_EVENT_CLASSES: dict[str, type["Event"]] = {}


@dataclass(frozen=True, kw_only=True)
class StepMetrics:
    """The measurements of one optimizer step. A number that was not finite is None when it is read back."""

    step: int
    loss: float | None = None
    time: float = 0.0
    workers: int = 0
    lr: float = 0.0
    grad_norm: float | None = None
    epoch: float = 0.0
    examples: int = 0
    tokens: int = 0
    skipped: bool = False
    """Whether the step changed nothing, because it was not finite or was a skipped spike."""
    ideal_seconds: float | None = None
    """How long the step would take at the GPUs' peak speed, if that is known."""
    paused: float | None = None
    """For the first step after a change of workers, the seconds since the step before. The writer sets it."""
    seconds: dict[str, float] | None = None
    """The time that one worker spent on the step's data, forward and backward passes, exchange and optimizer."""

    def to_json(self) -> Line:
        line = dict(vars(self))
        if not self.skipped:
            del line["skipped"]
        for key in ("ideal_seconds", "paused", "seconds"):
            if line[key] is None:
                del line[key]
        return line

    @classmethod
    def from_json(cls, line: Line) -> Self:
        return cls(**_known_keys(cls, line))


@dataclass(frozen=True, kw_only=True)
class Event:
    """Something that happened in a run. `kind` is its name in `events.jsonl`."""

    kind: ClassVar[str] = ""

    time: float = 0.0
    """Seconds since the epoch. If it is 0, the run's writer puts the present time there."""
    step: int = CURRENT_STEP

    def __init_subclass__(cls) -> None:
        if "kind" in vars(cls):
            _EVENT_CLASSES[cls.kind] = cls

    def to_json(self) -> Line:
        """Return the event as a line of the log, without the fields that are None."""
        values = {key: value for key, value in vars(self).items() if value is not None}
        return {"time": self.time, "step": self.step, "event": self.kind} | values

    @classmethod
    def from_json(cls, line: Line) -> Self:
        return cls(**_known_keys(cls, line))


Entry = StepMetrics | Event
"""Anything that can be given to a run's writer."""


def parse_event(line: Line) -> Event:
    """Return the event that a line of the log holds. Keys that this version does not know are ignored."""
    return _EVENT_CLASSES.get(str(line.get("event")), UnknownEvent).from_json(line)


def parse_entry(line: Line) -> Entry:
    """Undo `to_json`, for a step or an event."""
    return parse_event(line) if "event" in line else StepMetrics.from_json(line)


def _known_keys(cls: Any, line: Line) -> Line:
    if line.keys() <= cls.__dataclass_fields__.keys() and "kind" not in line:
        return line
    return {each.name: line[each.name] for each in dataclasses.fields(cls) if each.name in line}


@dataclass(frozen=True, kw_only=True)
class UnknownEvent(Event):
    """An event of a kind that only another version of raytrain writes."""

    line: Line = field(default_factory=dict)

    def to_json(self) -> Line:
        return self.line | {"time": self.time, "step": self.step}

    @classmethod
    def from_json(cls, line: Line) -> Self:
        return cls(time=line.get("time", 0.0), step=line.get("step", CURRENT_STEP), line=line)


# The course of a run


@dataclass(frozen=True, kw_only=True)
class Labelled(Event):
    """The teacher has labelled all the texts for a student."""

    kind = "labelled"
    blocks: int = 0
    reused: int = 0
    """How many more blocks were already in storage."""


@dataclass(frozen=True, kw_only=True)
class Started(Event):
    """Training has begun for the first time."""

    kind = "started"


@dataclass(frozen=True, kw_only=True)
class Resumed(Event):
    """The workers have looked for a checkpoint, and go on from `step`. That is 0 if they found none."""

    kind = "resumed"
    damaged: dict[str, str] = field(default_factory=dict)
    """The checkpoint folders that were passed over, each with the reason."""
    redone: int = 0
    """How many steps have to be made again. The writer sets it."""
    totals: dict[str, Any] | None = None
    """The fields of the run's `Totals` so far. The writer sets it."""


@dataclass(frozen=True, kw_only=True)
class Extended(Event):
    """The run was made longer, and goes on from `step`. What it logged of later steps was the shorter run's."""

    kind = "extended"
    steps_before: int = 0
    steps: int = 0


@dataclass(frozen=True, kw_only=True)
class Evaluated(Event):
    """The model has been scored on the dev data."""

    kind = "evaluated"
    metrics: dict[str, Any] = field(default_factory=dict)
    """Each score by its name. One that was not finite is None when it is read back."""
    best: bool = False
    """Whether this is the best score so far."""


@dataclass(frozen=True, kw_only=True)
class LossSpike(Event):
    """The loss of a step was far above its recent mean, which is `usual`."""

    kind = "spike"
    loss: float | None = None
    usual: float | None = None
    skipped: bool = False


@dataclass(frozen=True, kw_only=True)
class Saved(Event):
    """The checkpoint of `step` has been published."""

    kind = "saved"
    folder: str = ""
    seconds: float = 0.0
    """How long writing took."""
    held_seconds: float = 0.0
    """How long training stood still for it."""
    totals: dict[str, Any] | None = None
    """The fields of the run's `Totals` so far. The writer sets it."""


@dataclass(frozen=True, kw_only=True)
class Finished(Event):
    """The run has made its model or its corpus."""

    kind = "finished"


@dataclass(frozen=True, kw_only=True)
class RunStopped(Event):
    """The run was asked to stop before its end."""

    kind = "stopped"
    message: str = ""


@dataclass(frozen=True, kw_only=True)
class RunFailed(Event):
    """The run has ended with an error, of which `message` is the first line."""

    kind = "failed"
    message: str = ""


# Workers


@dataclass(frozen=True, kw_only=True)
class WorkerEvent(Event):
    """An event that concerns one worker or, in a ZeRO run, all of them. Then it has no `worker` and no `node`."""

    worker: str | None = None
    node: str | None = None
    workers: int | None = None
    """The size of the group."""


@dataclass(frozen=True, kw_only=True)
class WorkerJoined(WorkerEvent):
    """A worker has joined the group."""

    kind = "joined"
    founding: bool = False
    """Whether the group takes its state from storage, and not from a live worker."""


@dataclass(frozen=True, kw_only=True)
class WorkerLost(WorkerEvent):
    """A worker has died or gone silent."""

    kind = "lost"


@dataclass(frozen=True, kw_only=True)
class WorkerLeft(WorkerEvent):
    """A worker has left in good order, because its node was given notice."""

    kind = "left"


@dataclass(frozen=True, kw_only=True)
class WorkerYielded(WorkerLeft):
    """A worker has left in good order, because the queue has granted its slot to another run."""

    kind = "yielded"


@dataclass(frozen=True, kw_only=True)
class Granted(Event):
    """The queue has changed the number of workers that the run may have. With 0, the run saves and waits."""

    kind = "granted"
    workers: int = 0
    reason: str = ""


@dataclass(frozen=True, kw_only=True)
class WorkerHung(WorkerEvent):
    """A worker has made no progress for `seconds`, and is being replaced."""

    kind = "hung"
    seconds: int | None = None


@dataclass(frozen=True, kw_only=True)
class WorkerFailed(WorkerEvent):
    """A worker has raised an error while it trained."""

    kind = "error"
    error: str | None = None


@dataclass(frozen=True, kw_only=True)
class WorkerDropped(WorkerEvent):
    """A new worker has raised an error before it could join."""

    kind = "dropped"
    error: str = ""


@dataclass(frozen=True, kw_only=True)
class GroupRestarted(WorkerEvent):
    """The workers of a ZeRO run have restarted in order to take in more."""

    kind = "restarted"


@dataclass(frozen=True, kw_only=True)
class CannotConnect(Event):
    """The workers are all alive, but have failed twice to connect to each other."""

    kind = "cannot_connect"
    workers: int = 0
    reason: str = ""


@dataclass(frozen=True, kw_only=True)
class WorkersDiverged(Event):
    """Workers hold different weights (`cause` is `weights`), or got different gradients in an `audit`."""

    kind = "diverged"
    cause: str = ""
    nodes: list[str] = field(default_factory=list)
    """The nodes that were outvoted or, if there was no majority, all that took part."""
    outvoted: bool = False
    went_back: bool = False
    """Whether the run goes back to its last checkpoint."""


@dataclass(frozen=True, kw_only=True)
class NodeAvoided(Event):
    """A node gets no new worker for a while."""

    kind = "avoided"
    node: str = ""
    reason: str = ""


# Faults that a drill causes


@dataclass(frozen=True, kw_only=True)
class NodeKilled(Event):
    """A drill has killed a node."""

    kind = "killed"


@dataclass(frozen=True, kw_only=True)
class FaultInjected(Event):
    """A drill has caused a `fault` in a worker: `freeze`, `hang`, `slow` or `corrupt`."""

    kind = "injected"
    fault: str = ""


# Events that only the writer sees. They never reach the log or a callback.


@dataclass(frozen=True, kw_only=True)
class GroupChanged(Event):
    """A new group of workers makes the steps from here on, so the time until the next step counts as a pause."""

    kind = "group_changed"


@dataclass(frozen=True, kw_only=True)
class OutputReady(Event):
    """The model or the corpus is written, and waits to be moved into place. The writer logs this as `Finished`."""

    kind = "output_ready"
    draft: str
    """The folder that holds it, relative to the run's."""
    summary: RunSummary

    def to_json(self) -> Line:
        return super().to_json() | {"summary": dataclasses.asdict(self.summary)}

    @classmethod
    def from_json(cls, line: Line) -> Self:
        return super().from_json(line | {"summary": RunSummary.from_dict(line["summary"])})
