"""What the training loop needs from the worker that runs it, and from the other workers.

`Group` is the collectives. `WorkerControl` is everything else that the loop tells or asks its own worker.
"""

from collections.abc import Callable, Sequence
from concurrent.futures import Future
from contextlib import AbstractContextManager, nullcontext
from typing import TYPE_CHECKING, Any, Literal, Protocol

from raytrain.runs.events import Entry

if TYPE_CHECKING:
    import torch

    from raytrain.runs.manifest import PendingCheckpoint

Activity = Literal["step", "evaluation", "storage"]
"""What a worker is busy with, which decides how long it may take before it counts as hung."""


class MembershipChanged(Exception):
    """The group has ended. The worker's state is intact, as of its last finished step or evaluation."""


class Diverged(Exception):
    """Workers that should agree do not. Every worker that took part in the comparison raises the same error."""

    def __init__(self, cause: Literal["weights", "audit"], suspects: Sequence[int], go_back: bool) -> None:
        """`suspects` are the ranks that were outvoted. With `go_back`, no live state can be trusted."""
        super().__init__(cause)
        self.cause = cause
        self.suspects = suspects
        self.go_back = go_back


class Group(Protocol):
    """The collectives of the workers that train together. Every worker must call the same ones in the same order."""

    rank: int
    size: int

    def all_reduce(self, tensor: "torch.Tensor") -> None:
        """Sum a tensor over all workers, in place. Drop it after `MembershipChanged`, since it may still change."""

    def all_reduce_async(self, tensor: "torch.Tensor", wire: "torch.dtype | None" = None) -> Future[None]:
        """Start an all-reduce whose values are rounded to the type `wire` on the way.

        A group may run these in the background, in the order of the calls. Once the group has ended, an all-reduce
        whose future is done no longer writes to its tensor.
        """
        staged = tensor.to(wire or tensor.dtype)
        self.all_reduce(staged)
        tensor.copy_(staged)
        done: Future[None] = Future()
        done.set_result(None)
        return done

    def wait_for(self, futures: Sequence[Future[None]]) -> None:
        """Wait until these calls of `all_reduce_async` have finished."""
        for future in futures:
            future.result()

    def across_replicas(self) -> AbstractContextManager[Any]:
        """Under `train.shard`, return a block with the group of this shard's holders, or None if it has just one."""
        return nullcontext()

    def all_gather_object(self, value: Any) -> list[Any]:
        """Return every worker's value, in the order of their ranks. The value must be serialisable as JSON."""

    def from_rank_zero(self, work: Callable[[], Any]) -> Any:
        """Call `work` on rank 0 and return its JSON value on every rank. Unlike the others, this has no time limit."""
        return work()


class Alone(Group):
    """A group of one, which has nobody to exchange with."""

    rank = 0
    size = 1

    def all_reduce(self, tensor: "torch.Tensor") -> None:
        pass

    def all_gather_object(self, value: Any) -> list[Any]:
        return [value]


class WorkerControl(Protocol):
    """How the loop reports its progress to its worker, and learns from it that training must be interrupted."""

    def report(self, entry: Entry) -> None:
        """Record a step or an event. Every worker reports it, so that the record survives the loss of any one."""

    def report_together(self, entries: Sequence[Entry]) -> None:
        """Record all that one exchange has settled."""
        for entry in entries:
            self.report(entry)

    def submit(self, draft: "PendingCheckpoint") -> None:
        """Hand over a written checkpoint to be published. The thread that saves it makes this call."""

    def check(self, urgent_only: bool = True) -> None:
        """Note that a pass begins, and raise `MembershipChanged` if another worker has been lost.

        Unless `urgent_only` is set, also raise it if this worker has been asked to leave.
        """

    def wants_change(self) -> bool:
        """Return whether this worker has been told that the group should end at a step boundary."""

    def busy_with(self, activity: Activity) -> AbstractContextManager[None]:
        """Return a block in which the worker does `activity`. Outside such a block, it is taken to be in a step."""
        return nullcontext()


class GroupMember(Group, WorkerControl, Protocol):
    """A worker as the loop sees it, which is one object that implements both protocols."""
