"""The interfaces of the parts that a strategy chooses: the coordinator's state machine and the worker."""

from typing import TYPE_CHECKING, Any, Protocol

from raytrain.distributed.messages import Heartbeat, HeartbeatReply, PollReply, PollRequest
from raytrain.training.group import GroupMember

if TYPE_CHECKING:
    import torch


class StateMachine(Protocol):
    """The coordinator's decisions. It has no clock, thread or socket of its own, so tests can run it in simulated time.

    The coordinator may be restarted at any time, so a new instance must be able to go on from heartbeats and polls.
    """

    def on_heartbeat(self, heartbeat: Heartbeat, now: float) -> None:
        """Take in a worker's latest account of itself."""

    def reply_for(self, name: str) -> HeartbeatReply:
        """Return the instructions for the worker whose heartbeat has just been taken in."""

    def poll(self, request: PollRequest) -> PollReply:
        """Return what is new for the driver, which has dealt with all of the previous reply."""

    def tick(self, now: float) -> None:
        """Make the decisions that depend on time or on all workers at once."""


class Worker(GroupMember, Protocol):
    """A process that runs the training loop as the coordinator directs."""

    def serve(self) -> None:
        """Train until the coordinator releases this worker."""


class WorkerContext(Protocol):
    """Where a new worker has been placed. Its *peers* are the workers of the same Ray Train run, itself included."""

    @property
    def host(self) -> str:
        """The address of this node, at which other workers can reach it."""

    @property
    def rank(self) -> int:
        """This worker's number among its peers."""

    @property
    def size(self) -> int:
        """The number of peers."""

    def device(self) -> "torch.device":
        """Return the device that was reserved for this worker. This imports torch."""

    def broadcast(self, value: Any) -> Any:
        """Return the value that the peer of rank 0 gave. Every peer must make the call."""
