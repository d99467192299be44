"""A step's gradient in one flat buffer, with a few numbers behind it, so that a step needs one exchange."""

from collections.abc import Sequence

import torch

from raytrain.training.group import Group, Regroup

FIXED_POINT = 2.0**36
"""The unit of `train.exact`: sums resolve 1.5e-11 and reach 6.7e7. Changing it changes every exact run's bits."""

_RIDERS = 8
_CPU_SLICE = 1 << 18


class Gradients:
    """Micro-batches add up in float32, in whatever order they come."""

    def __init__(self, parameters: Sequence[torch.nn.Parameter]) -> None:
        self._parameters = parameters
        self._size = sum(parameter.numel() for parameter in parameters)
        self._allocate()

    @property
    def flat(self) -> torch.Tensor:
        return self._buffer[: self._size]

    def clear(self) -> None:
        self._buffer.zero_()

    def add(self, loss: torch.Tensor, of: int) -> None:
        """Call after each backward pass, with its loss and the number of micro-batches in the whole step."""
        self._buffer[self._size] += loss

    def exchange(self, group: Group, riders: Sequence[float]) -> torch.Tensor:
        """Leave the sum over all workers in `flat`. Returns the summed loss, followed by the summed riders."""
        tail = self._buffer[self._size : self._size + 1 + len(riders)]
        tail[1:].copy_(torch.tensor(riders), non_blocking=True)
        self._sum(group, self._buffer)
        return tail

    def _sum(self, group: Group, buffer: torch.Tensor) -> None:
        try:
            group.sum(buffer)
        except Regroup:
            self._allocate()
            raise

    def _allocate(self) -> None:
        self._buffer = torch.zeros(self._size + _RIDERS, device=self._parameters[0].device)
        parts = self.flat.split([parameter.numel() for parameter in self._parameters])
        for parameter, part in zip(self._parameters, parts, strict=True):
            parameter.grad = part.view_as(parameter)


class ExactGradients(Gradients):
    """Each micro-batch is rounded to integers first. Integer sums have no order, so neither has the result.

    NaN, infinity and overflow all round to the same integer, two of which cancel, so they are counted on the side.
    """

    def clear(self) -> None:
        self._buffer.zero_()
        self._total.zero_()

    def add(self, loss: torch.Tensor, of: int) -> None:
        super().add(loss, of)
        limit = 2.0**62 / FIXED_POINT / of
        lowest, highest = self._buffer.aminmax()
        self._total[-1] += ~((lowest > -limit) & (highest < limit))
        # In slices that stay in the cache, a CPU goes through the memory once rather than five times.
        length = _CPU_SLICE if self._buffer.is_cpu else len(self._buffer)
        for part, total in zip(self._buffer.split(length), self._total.split(length), strict=True):
            total += part.mul_(FIXED_POINT).round_().long()
            part.zero_()

    def exchange(self, group: Group, riders: Sequence[float]) -> torch.Tensor:
        end = self._size + 1 + len(riders)
        self._total[self._size + 1 : end].copy_((torch.tensor(riders) * FIXED_POINT).long(), non_blocking=True)
        self._sum(group, self._total)
        self._buffer.copy_(self._total).div_(FIXED_POINT)
        self._buffer[self._size].masked_fill_(self._total[-1] > 0, torch.nan)
        return self._buffer[self._size : end]

    def _allocate(self) -> None:
        super()._allocate()
        self._total = torch.zeros_like(self._buffer, dtype=torch.int64)
