"""What the loop needs from the workers around it."""

from collections.abc import Sequence
from concurrent.futures import Future
from typing import TYPE_CHECKING, Any, Protocol

if TYPE_CHECKING:
    import torch

    from raytrain.training.manifest import Draft


class Regroup(Exception):
    """The group is over. The worker's state is whole, as of its last finished step or evaluation."""


class Group(Protocol):
    rank: int
    size: int

    def sum(self, tensor: "torch.Tensor") -> None:
        """Sum over all workers, in place. After `Regroup`, something may still write to the tensor: drop it."""

    def start_sum(self, tensor: "torch.Tensor", wire: "torch.dtype | None" = None) -> Future[None]:
        """The same, rounded to `wire` on the way. A group may leave it to the background, in the order of the calls."""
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

    def check(self, urgent_only: bool = True) -> None:
        """Raise `Regroup` if a worker is gone or, unless `urgent_only`, if this one has to leave."""

    def wants_change(self) -> bool:
        """Whether this worker has heard that the group should end at a step boundary."""

    def report(self, line: dict[str, Any]) -> None:
        """Record a step or an event. Every worker reports it, so that it outlives any of them."""

    def submit(self, draft: "Draft") -> None:
        """Hand a written checkpoint over to be published. Called from the saving thread."""
