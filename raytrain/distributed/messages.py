"""The messages between workers, the coordinator and the driver. `membership.py` explains the protocol."""

from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from raytrain.runs.events import Entry, Event
from raytrain.runs.manifest import PendingCheckpoint
from raytrain.training.group import Activity


class StateVersion(NamedTuple):
    """The version of a training state. Workers with equal versions hold the same state, and a larger one is later."""

    generation: int
    """The generation of the view in which the state last changed."""
    sequence: int
    """The number of reports that this view had made by then."""


NO_STATE = StateVersion(0, 0)


class Report(NamedTuple):
    """A step or an event for the run's log, and the version of the state that it describes."""

    version: StateVersion
    entry: Entry


RunState = Literal["starting", "training", "waiting", "stopping", "stopped"]
ViewEnd = Literal["", "boundary", "now"]
"""When a view should end: not yet, at the next step boundary, or at once."""


@dataclass(frozen=True)
class View:
    """A numbered group of workers that train together. Rank 0 holds the state that the others copy."""

    generation: int
    members: tuple[str, ...]
    """The workers' names, in the order of their ranks."""
    address: str
    """The address of rank 0's rendezvous store."""
    restore: bool
    """Whether rank 0 must first load the newest checkpoint, because no worker holds the committed state."""
    behind: tuple[str, ...]
    """The members that need a copy of rank 0's state."""
    save_only: bool = False
    """Whether the view was formed only to save the state, and not to train."""


@dataclass(frozen=True)
class Failure:
    """An exception that a worker raised, or another reason to stop the run. `kind` names the exception's class."""

    kind: str
    message: str
    step: int
    traceback: str = ""


@dataclass(frozen=True)
class Divergence:
    """The finding of a view's members that their weights or gradients disagree."""

    cause: Literal["weights", "audit"]
    suspects: tuple[str, ...]
    """The members that were outvoted. There are none if there was no majority."""
    go_back: bool
    """Whether the run must go back to its checkpoint, because no state of that view can be trusted."""
    generation: int


@dataclass(frozen=True)
class Heartbeat:
    """All that the coordinator knows about a worker. Each replaces the last, so any may be lost or repeated."""

    member: str
    """The worker's name."""
    node: str = ""
    replica: str = ""
    address: str = ""
    """The address of its rendezvous store."""
    phase: Literal["loading", "ready", "working"] = "loading"
    """It is `ready` between views, and `working` inside one."""
    generation: int = 0
    """The generation of the last view that it entered, or of its gang."""
    gang_size: int = 0
    """The number of workers in its gang, if it is in one."""
    leader: str = ""
    """Under `train.shard`, the name of its replica's first worker, by which the replica is known in a view."""
    shard: int = 0
    aborted: bool = False
    """Whether it left that view anywhere but at an agreed step boundary."""
    reason: str = ""
    """Why it aborted, if it saw the cause for itself."""
    version: StateVersion = NO_STATE
    step: int = 0
    saved: bool = False
    """Whether the state that it holds has been written to storage."""
    leaving: bool = False
    """Whether it has had a SIGTERM."""
    step_seconds: float = 0.0
    """Its recent step time, or 0 before its first step."""
    waiting: float = 0.0
    """The seconds for which it has waited for the others, in one collective or to connect."""
    connecting: bool = False
    computing: float = 0.0
    """The seconds that it has spent on its own work since it last finished a pass or a collective."""
    activity: Activity = "step"
    longest_passes: dict[Activity, float] = field(default_factory=dict)
    """The longest recent pass of each activity, in seconds."""
    reports: tuple[Report, ...] = ()
    checkpoints: tuple[PendingCheckpoint, ...] = ()
    """The last few checkpoints that it has written, for the driver to publish."""
    failure: Failure | None = None
    divergence: Divergence | None = None


@dataclass(frozen=True)
class HeartbeatReply:
    """The coordinator's instructions to a worker."""

    view: View | None = None
    """The current view, if this worker is in it."""
    end: ViewEnd = ""
    leave: bool = False
    """Whether this worker will be in no further view that trains."""
    release: bool = False
    """Whether this worker is no longer needed, and should exit."""
    kill: bool = False
    """Whether its process must end whatever it is doing, because it is hung or cannot be trusted."""
    received: StateVersion = NO_STATE
    """The coordinator has the reports up to this version, so they need not be sent again during this view."""
    recorded: StateVersion = NO_STATE
    """The driver has recorded the reports up to this version, so they can be forgotten."""
    saved_step: int = 0
    interval: float = 0.1
    """The seconds until the next heartbeat."""


@dataclass(frozen=True)
class PollRequest:
    """What the driver tells the coordinator."""

    recorded: StateVersion = NO_STATE
    """The version of the last report that the driver has recorded."""
    saved_step: int = 0
    """The step of the newest published checkpoint."""
    stopping: bool = False
    draining: frozenset[str] = frozenset()
    """The nodes that have had a notice of preemption."""
    step: int = 0
    """The last step that the driver has recorded."""
    granted: int | None = None
    """How many workers the run may keep, if the queue limits that."""


@dataclass(frozen=True)
class PollReply:
    """What the coordinator tells the driver. Its reports and checkpoints are all committed."""

    reports: list[Report] = field(default_factory=list)
    events: list[Event] = field(default_factory=list)
    checkpoints: list[PendingCheckpoint] = field(default_factory=list)
    state: RunState = "starting"
    workers: int = 0
    placed: int = 0
    """The number of workers that hold a slot in the cluster, including those that are still loading."""
    failure: Failure | None = None
    interval: float = 0.1
    """The seconds until the next poll."""
    message: str = ""
    """What holds the run up, or why it has fewer workers than it could."""
    evaluating: bool = False
    avoided: frozenset[str] = frozenset()
    """The nodes on which no new worker should be placed."""
