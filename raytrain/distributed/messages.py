"""What workers, the coordinator and the driver tell each other."""

from dataclasses import dataclass, field
from typing import Literal

from raytrain.runs.events import Entry, Event
from raytrain.runs.manifest import PendingCheckpoint
from raytrain.training.group import Activity

StateVersion = tuple[int, int]
"""The view in which a state last changed, and how many reports that view had made by then.

Workers with equal stamps hold the same state, and a larger stamp is a later one.
"""
NO_STATE: StateVersion = (0, 0)

Report = tuple[StateVersion, Entry]
RunState = Literal["starting", "training", "waiting", "stopping", "stopped"]


@dataclass(frozen=True)
class View:
    """One group of workers. Rank 0 holds the state that the others take."""

    generation: int
    members: tuple[str, ...]
    address: str
    """Where rank 0 listens for the others."""
    restore: bool
    """Nobody holds the committed state, so rank 0 first looks in storage."""
    behind: tuple[str, ...]
    """The members that need rank 0's state."""
    hold: bool = False
    """Formed only to save the state, not to train."""


@dataclass(frozen=True)
class Failure:
    kind: str
    message: str
    step: int
    traceback: str = ""


@dataclass(frozen=True)
class Divergence:
    """The members of a view have found that they disagree."""

    cause: Literal["weights", "audit"]
    suspects: tuple[str, ...]
    """Those that were outvoted. With no majority there are none."""
    go_back: bool
    """No state of that view can be trusted, so the run must go back to its checkpoint."""
    generation: int


@dataclass(frozen=True)
class Heartbeat:
    """All that the coordinator knows about a worker. Each replaces the last, so any may be lost or repeated."""

    member: str
    node: str = ""
    replica: str = ""
    address: str = ""
    phase: Literal["loading", "ready", "working"] = "loading"
    view: int = 0
    """The last view that it was given."""
    size: int = 0
    """In a ZeRO run, how many workers its gang has."""
    broke: bool = False
    """That view ended for it other than at an agreed step boundary."""
    reason: str = ""
    """Why it did, if the worker saw that for itself."""
    stamp: StateVersion = NO_STATE
    step: int = 0
    saved: bool = False
    """The state that it holds has been written to storage."""
    leaving: bool = False
    step_seconds: float = 0.0
    """Its recent step time, or 0 before its first."""
    waiting: float = 0.0
    """How long it has waited for the others, in one collective or to connect."""
    connecting: bool = False
    computing: float = 0.0
    """How long it has been at its own work since it last finished a pass or a collective."""
    activity: Activity = "step"
    longest_passes: dict[Activity, float] = field(default_factory=dict)
    """The longest recent pass of each activity, in seconds."""
    reports: tuple[Report, ...] = ()
    drafts: tuple[PendingCheckpoint, ...] = ()
    failure: Failure | None = None
    divergence: Divergence | None = None


@dataclass(frozen=True)
class HeartbeatReply:
    """The answer to a beat."""

    view: View | None = None
    """The current view, if this worker is in it."""
    end: Literal["", "boundary", "now"] = ""
    """When that view should end."""
    leave: bool = False
    release: bool = False
    """This worker is no longer needed, and should exit."""
    kill: bool = False
    """It is hung or cannot be trusted, so its process must end whatever it is doing."""
    received: StateVersion = NO_STATE
    """Reports up to here need not be sent again, for now."""
    taken: StateVersion = NO_STATE
    """Reports up to here have reached the driver, and can be forgotten."""
    saved_step: int = 0
    interval: float = 0.1
    """Seconds until the next beat."""


@dataclass(frozen=True)
class PollRequest:
    """What the driver says."""

    taken: StateVersion = NO_STATE
    """The last report that it has recorded."""
    saved_step: int = 0
    """The step of the newest checkpoint."""
    stopping: bool = False
    draining: frozenset[str] = frozenset()
    """Nodes that have been given notice."""
    step: int = 0
    """The last step that it has recorded."""


@dataclass(frozen=True)
class PollReply:
    """What the driver hears."""

    reports: list[Report] = field(default_factory=list)
    events: list[Event] = field(default_factory=list)
    drafts: list[PendingCheckpoint] = field(default_factory=list)
    state: RunState = "starting"
    workers: int = 0
    placed: int = 0
    """Workers that hold a slot, those still loading included."""
    failure: Failure | None = None
    interval: float = 0.1
    """Until the next poll."""
    message: str = ""
    """What holds the run up, or why it has fewer workers than it could."""
    evaluating: bool = False
    avoided: frozenset[str] = frozenset()
    """Nodes on which no new worker should be placed."""
