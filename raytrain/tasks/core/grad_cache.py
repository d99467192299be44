"""GradCache (Gao et al., 2021): a contrastive loss over the whole batch, computed one micro-batch at a time.

Each micro-batch is first embedded with no gradient. Every worker then gets all the vectors, and works out the loss and
its gradient with respect to each. A micro-batch is replayed with the same dropout, and that gradient is pushed through.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

import torch

from raytrain.tasks.core.batch import Batch


class GradCacheObjective(ABC):
    """An `Objective` whose loss spans the step. A batch has a row of `answers["keys"]` for each vector."""

    @abstractmethod
    def vectors(self, model: Any, batch: Batch) -> torch.Tensor:
        """Embed a micro-batch. The vectors are in float32, and as wide as the model."""

    @abstractmethod
    def joint_losses(self, vectors: Sequence[torch.Tensor], batches: Sequence[Batch]) -> torch.Tensor:
        """Return the summed loss of each micro-batch of a step, given the vectors of them all."""

    def with_embedding_grads(self, vectors: torch.Tensor, batches: Sequence[Batch]) -> list[Batch]:
        """Add to each micro-batch its loss and that loss's gradient, given the vectors of them all."""
        sizes = [len(batch.answers["keys"]) for batch in batches]
        losses = self.joint_losses(vectors.requires_grad_().split(sizes), [each.to(vectors.device) for each in batches])
        grads = torch.autograd.grad(losses.sum(), vectors)[0].split(sizes)
        return [
            Batch(batch.inputs, batch.answers | {"embedding_grads": grad, "loss": loss}, batch.targets)
            for batch, grad, loss in zip(batches, grads, losses.detach(), strict=True)
        ]

    def loss(self, model: Any, batch: Batch) -> torch.Tensor:
        """Return a micro-batch's loss. One that has no cached gradient is taken as a whole batch."""
        vectors = self.vectors(model, batch)
        if "embedding_grads" not in batch.answers:
            return self.joint_losses([vectors], [batch]).sum()
        surrogate = (vectors * batch.answers["embedding_grads"]).sum()
        # This has the value of the cached loss, and the gradient of the surrogate.
        return surrogate - surrogate.detach() + batch.answers["loss"]
