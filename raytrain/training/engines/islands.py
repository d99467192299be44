"""The engine of `train.islands`, whose workers exchange what a whole round has changed, and no gradients."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from raytrain.config.train import Train
from raytrain.tasks.core.task import Objective
from raytrain.training.engines.base import meta_like
from raytrain.training.engines.gradients import BUCKET_VALUES, FIXED_POINT, to_fixed_point, wire_of
from raytrain.training.engines.replicated import ReplicatedEngine
from raytrain.training.group import Group

_OUTER_MOMENTUM = "outer_momentum"


class IslandEngine(ReplicatedEngine):
    """Trains one island after another from the same start, and sums where they end.

    The islands' changes to the weights are averaged, and so are the roots of their optimizer's second moments. Roots
    are of a gradient's size, which the unit of `train.exact` resolves. The rest of the optimizer's state, such as its
    momentum, starts afresh in each round, and so need not be sent.
    """

    def __init__(self, model: Any, objective: Objective, train: Train, device: torch.device) -> None:
        # One worker sums all of an island's gradient, always in the same order, so that needs no fixed point.
        super().__init__(model, objective, train.model_copy(update={"exact": False}), device)
        assert train.islands
        self._islands = train.islands
        self._exact = train.exact
        self._wire = wire_of(train)
        self._weights = [tensor for _, tensor in self.tensors("weights")]
        self._moments = self.optimizer.second_moments()
        self._outer_momentum = {name: torch.zeros_like(tensor) for name, tensor in self.tensors("weights")}
        self.layout[_OUTER_MOMENTUM] = {name: meta_like(tensor) for name, tensor in self._outer_momentum.items()}
        self._start: list[torch.Tensor] = []
        self._sums = torch.zeros(0)

    def tensors(self, kind: str) -> Iterator[tuple[str, torch.Tensor]]:
        return iter(self._outer_momentum.items()) if kind == _OUTER_MOMENTUM else super().tensors(kind)

    def reset_optimizer(self) -> None:
        super().reset_optimizer()
        for tensor in self._outer_momentum.values():
            tensor.zero_()

    def begin_round(self) -> None:
        self._start = [tensor.clone() for tensor in self._weights + self._moments]
        # The buffer is new, since an exchange that was given up may still write to the last one.
        size = sum(tensor.numel() for tensor in self._start)
        self._sums = torch.zeros(size, dtype=torch.int64 if self._exact else torch.float32, device=self.device)

    @contextmanager
    def island(self, updates: int) -> Iterator[None]:
        """Add what the steps in the block change to the round's sums. However it ends, the round's start comes back.

        The optimizer has made this many `updates` before the round.
        """
        try:
            yield
            changes = (start - weight for start, weight in zip(self._start, self._weights, strict=False))
            roots = (moment.sqrt() for moment in self._moments)
            parts = iter(self._parts())
            for values in (changes, roots):
                for own, total in zip(values, parts, strict=False):
                    total += to_fixed_point(own) if self._exact else own
        finally:
            self.optimizer.reset_state()
            self.optimizer.set_updates(updates)
            for tensor, start in zip(self._weights + self._moments, self._start, strict=True):
                tensor.copy_(start)

    def exchange(self, group: Group, signals: torch.Tensor) -> list[float]:
        """Sum the islands over the group, and return the sum of the `signals`."""
        self.clock.begin("exchange")
        if group.size > 1:
            sent = [group.all_reduce_async(bucket, self._wire) for bucket in self._sums.split(BUCKET_VALUES)]
            group.wait_for([*sent, group.all_reduce_async(signals)])
        return signals.tolist()

    def end_round(self) -> None:
        """Move the weights along the islands' mean change, with Nesterov momentum."""
        self.clock.begin("optimizer")
        islands = self._islands
        unit = FIXED_POINT if self._exact else 1.0
        means = (total.float() / (unit * islands.count) for total in self._parts())
        for weight, momentum, change in zip(self._weights, self._outer_momentum.values(), means, strict=False):
            momentum.mul_(islands.outer_momentum).add_(change)
            weight.sub_(change.add_(momentum, alpha=islands.outer_momentum), alpha=islands.outer_lr)
        for moment, root in zip(self._moments, means, strict=True):
            moment.copy_(root.square_())
        self._start = []
        self._sums = torch.zeros(0)

    def _parts(self) -> list[torch.Tensor]:
        parts = self._sums.split([tensor.numel() for tensor in self._start])
        return [part.view_as(tensor) for part, tensor in zip(parts, self._start, strict=True)]
