"""What the loop needs from the workers around it."""

from collections.abc import Callable, Sequence
from concurrent.futures import Future
from contextlib import AbstractContextManager, nullcontext
from typing import TYPE_CHECKING, Any, Literal, Protocol

if TYPE_CHECKING:
    import torch

    from raytrain.runs.events import Entry
    from raytrain.runs.manifest import PendingCheckpoint

Activity = Literal["step", "evaluation", "storage"]
"""What a worker is busy with, which decides how long it may take before it counts as hung."""


class MembershipChanged(Exception):
    """The group is over. The worker's state is whole, as of its last finished step or evaluation."""


class Diverged(Exception):
    """Workers that should agree do not. Every worker that took part in the comparison raises the same one."""

    def __init__(self, cause: Literal["weights", "audit"], suspects: Sequence[int], go_back: bool) -> None:
        """`suspects` are the ranks that were outvoted. With `go_back`, no live state can be trusted."""
        super().__init__(cause)
        self.cause, self.suspects, self.go_back = cause, suspects, go_back


class Group(Protocol):
    rank: int
    size: int

    def sum(self, tensor: "torch.Tensor") -> None:
        """Sum over all workers, in place. Drop the tensor after `MembershipChanged`: it may still change."""

    def all_reduce_async(self, tensor: "torch.Tensor", wire: "torch.dtype | None" = None) -> Future[None]:
        """The same, rounded to `wire` on the way. A group may leave it to the background, in the order of the calls.

        When the group is over, a sum that is done writes no more.
        """
        staged = tensor.to(wire or tensor.dtype)
        self.sum(staged)
        tensor.copy_(staged)
        done: Future[None] = Future()
        done.set_result(None)
        return done

    def wait_for(self, sums: Sequence[Future[None]]) -> None:
        for each in sums:
            each.result()

    def gather(self, value: Any) -> list[Any]:
        """Every worker's JSON value, by rank."""

    def from_rank_zero(self, work: Callable[[], Any]) -> Any:
        """Rank 0 calls `work`, and all get its JSON value. Unlike a collective, this may take any time."""
        return work()

    def busy_with(self, activity: Activity) -> AbstractContextManager[None]:
        """Outside such a block, a worker is taken to be in a step."""
        return nullcontext()

    def check(self, urgent_only: bool = True) -> None:
        """Call before each pass.

        Raises `MembershipChanged` if a worker is gone or, unless `urgent_only`, this one must leave.
        """

    def wants_change(self) -> bool:
        """Whether this worker has heard that the group should end at a step boundary."""

    def report(self, line: "Entry") -> None:
        """Record a step or an event. Every worker reports it, so that it outlives any of them."""

    def submit(self, draft: "PendingCheckpoint") -> None:
        """Hand a written checkpoint over to be published. Called from the saving thread."""
