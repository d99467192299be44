"""A loss that spans the whole batch, as a contrastive one does, computed one micro-batch at a time.

Each micro-batch is first embedded with no gradient. Every worker then gets all the vectors, and works out the loss and
its gradient with respect to each. A micro-batch is replayed with the same dropout, and that gradient is pushed through.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

import torch

from raytrain.tasks.core.batch import Batch


class GradCacheObjective(ABC):
    """An `Objective`. A batch has one row of `answers["keys"]` for each of its vectors."""

    @abstractmethod
    def vectors(self, model: Any, batch: Batch) -> torch.Tensor:
        """In float32, as wide as the model."""

    @abstractmethod
    def joint_losses(self, vectors: Sequence[torch.Tensor], batches: Sequence[Batch]) -> torch.Tensor:
        """Given the vectors of each micro-batch of a step, the summed loss of each."""

    def with_pulls(self, vectors: torch.Tensor, batches: Sequence[Batch]) -> list[Batch]:
        """The micro-batches, ready for `loss`. `vectors` are those of all of them."""
        sizes = [len(batch.answers["keys"]) for batch in batches]
        losses = self.joint_losses(vectors.requires_grad_().split(sizes), [each.to(vectors.device) for each in batches])
        pulls = torch.autograd.grad(losses.sum(), vectors)[0].split(sizes)
        return [
            Batch(batch.inputs, batch.answers | {"pull": pull, "loss": loss}, batch.targets)
            for batch, pull, loss in zip(batches, pulls, losses.detach(), strict=True)
        ]

    def loss(self, model: Any, batch: Batch) -> torch.Tensor:
        """A micro-batch that has no pull is taken as a whole batch."""
        vectors = self.vectors(model, batch)
        if "pull" not in batch.answers:
            return self.joint_losses([vectors], [batch]).sum()
        pulled = (vectors * batch.answers["pull"]).sum()
        return pulled - pulled.detach() + batch.answers["loss"]
