"""A step's gradient in one flat buffer, whose parts leave for the other workers as the backward pass finishes them."""

import functools
import itertools
from collections.abc import Collection, Sequence
from concurrent.futures import Future
from dataclasses import dataclass

import torch

from raytrain.training.group import Group

FIXED_POINT = 2.0**36
"""The unit of `train.exact`: sums resolve 1.5e-11 and reach 6.7e7. Changing it changes every exact run's bits."""
BUCKET_VALUES = 1 << 21
"""8 MB: enough to fill a link, and little to wait for once the backward pass is over."""

_DOT_VALUES = 1 << 30  # CUDA's dot product refuses 2^31 values
_CPU_SLICE = 1 << 18


@dataclass(frozen=True)
class Bucket:
    parameters: range
    values: slice


def buckets_of(sizes: Sequence[int]) -> list[Bucket]:
    """Last parameters first, which is about the order of a backward pass. A large one holds no others back."""
    offsets, buckets, end = [0, *itertools.accumulate(sizes)], [], len(sizes)
    for start in reversed(range(len(sizes))):
        if start == 0 or max(offsets[end] - offsets[start], sizes[start - 1]) >= BUCKET_VALUES:
            buckets.append(Bucket(range(start, end), slice(offsets[start], offsets[end])))
            end = start
    return buckets


class Gradients:
    """Micro-batches add up in float32, in whatever order they come. The loss and a few signals follow them.

    Every worker sends the same buckets in the same order, whichever parameters its own micro-batches reached.
    """

    def __init__(
        self, parameters: Sequence[torch.nn.Parameter], wire: torch.dtype | None = None, tables: Collection[int] = ()
    ) -> None:
        """`wire` is what the gradient is rounded to for the exchange.

        `tables` are the places in `parameters` of embeddings, of which a step uses few rows. Only those are exchanged.
        """
        self._parameters, self._wire = parameters, wire
        self._sizes = [parameter.numel() for parameter in parameters]
        self._size, buckets = sum(self._sizes), buckets_of(self._sizes)
        self._tables = [each for each in buckets if len(each.parameters) == 1 and each.parameters[0] in tables]
        self._buckets = [each for each in buckets if each not in self._tables]
        self._micro_batches = 1
        self._eager: Group | None = None
        self._finished: set[int] = set()
        self._sent: list[Future[None]] = []
        self._allocate_sums()
        self._loss = self._sums.new_zeros(())
        for number, parameter in enumerate(parameters):
            parameter.register_post_accumulate_grad_hook(functools.partial(self._arrived, number))

    def clear(self, micro_batches: int) -> None:
        """Start a step that has this many, over all workers."""
        if not all(each.done() for each in self._sent):  # gloo still waits on a frozen peer, and may yet write
            self._allocate_sums()
        self._micro_batches, self._eager, self._finished, self._sent = micro_batches, None, set(), []
        self._sums.zero_()
        self._loss.zero_()

    def send_when_ready(self, group: Group) -> None:
        """Call before this worker's last backward pass of the step."""
        self._eager = group if group.size > 1 else None

    def add_loss(self, loss: torch.Tensor) -> None:
        self._loss += loss

    def exchange(self, group: Group | None, signals: torch.Tensor) -> torch.Tensor:
        """Leave the sum over the group in `flat`. Returns the summed loss and the summed signals, in float64."""
        tail = torch.cat([self._loss.double()[None], signals])
        if group and group.size > 1:
            self._finished.update(range(len(self._parameters)))
            self._send_finished(group)
            tables = self._send_used_rows(group)
            self._sent.append(group.all_reduce_async(tail))
            group.wait_for(self._sent)
            for table, rows, values in tables:
                table.index_copy_(0, rows, values)
        self._eager, self._sent = None, []
        return tail

    def _send_used_rows(self, group: Group) -> list[tuple[torch.Tensor, torch.Tensor, torch.Tensor]]:
        """Returns each table with the rows that any worker has used, and the values that are being summed for them."""
        sent = []
        for bucket in self._tables:
            table = self._sums[bucket.values].view_as(self._parameters[bucket.parameters[0]])
            users = (table.amax(dim=1).ne(0) | table.amin(dim=1).ne(0)).int()
            group.all_reduce(users)
            rows = users.nonzero()[:, 0]
            sent.append((table, rows, values := table[rows]))
            self._sent.append(group.all_reduce_async(values, self._wire))
        return sent

    def norm(self) -> torch.Tensor:
        return torch.stack([piece.dot(piece) for piece in self.flat.split(_DOT_VALUES)]).sum().sqrt()

    def _arrived(self, number: int, parameter: torch.Tensor) -> None:
        if self._eager:
            self._finished.add(number)
            self._send_finished(self._eager)

    def _send_finished(self, group: Group) -> None:
        for bucket in self._buckets[len(self._sent) :]:
            if any(self._parameters[n].requires_grad and n not in self._finished for n in bucket.parameters):
                return
            self._sent.append(group.all_reduce_async(self._sums[bucket.values], self._wire))

    def _allocate_sums(self) -> None:
        self._sums = self.flat = torch.zeros(self._size, device=self._parameters[0].device)
        self._attach()

    def _attach(self) -> None:
        for parameter, part in zip(self._parameters, self.flat.split(self._sizes), strict=True):
            parameter.grad = part.view_as(parameter)


class ExactGradients(Gradients):
    """Each micro-batch is rounded to integers first. Integer sums have no order, so neither has the result.

    A tensor's gradient is rounded as soon as it is made, while it is in the cache, and of an embedding only the rows
    that were used. NaN, infinity and overflow all round to one integer, two of which cancel, so they are counted apart.
    """

    def __init__(
        self, parameters: Sequence[torch.nn.Parameter], wire: torch.dtype | None = None, tables: Collection[int] = ()
    ) -> None:
        super().__init__(parameters, wire, tables)
        self.flat = torch.zeros(self._size, device=parameters[0].device)
        self._extremes: list[torch.Tensor] = []

    def clear(self, micro_batches: int) -> None:
        super().clear(micro_batches)
        self._extremes.clear()
        for parameter in self._parameters:
            parameter.grad = None

    def add_loss(self, loss: torch.Tensor) -> None:
        self._note_range(loss)
        super().add_loss(self._encoded(loss.clone()))

    def exchange(self, group: Group | None, signals: torch.Tensor) -> torch.Tensor:
        overflows = signals.new_zeros(1)
        if self._extremes:
            limit = 2.0**62 / FIXED_POINT / self._micro_batches
            overflows += ~(torch.stack(self._extremes).abs() < limit).all()
        tail = super().exchange(group, torch.cat([signals, overflows]))
        for part, total in zip(*map(self._sliced, (self.flat, self._sums)), strict=True):
            part.copy_(total).div_(FIXED_POINT)
        tail[0].copy_(tail[0].float() / FIXED_POINT).masked_fill_(tail[-1] > 0, torch.nan)
        self._attach()
        return tail[:-1]

    def _encoded(self, values: torch.Tensor) -> torch.Tensor:
        """The values in fixed point. The tensor that is given is overwritten."""
        return values.mul_(FIXED_POINT).round_().long()

    def _note_range(self, values: torch.Tensor) -> None:
        self._extremes.extend(values.aminmax() if values.numel() else ())

    def _arrived(self, number: int, parameter: torch.Tensor) -> None:
        gradient, total, parameter.grad = parameter.grad, self._totals[number], None
        assert gradient is not None
        if gradient.is_sparse:
            rows = gradient.coalesce()
            self._note_range(rows.values())
            total.view_as(parameter).index_add_(0, rows.indices()[0], self._encoded(rows.values().clone()))
        else:
            for part, own in zip(*map(self._sliced, (gradient.flatten(), total)), strict=True):
                self._note_range(part)
                own += self._encoded(part)
        super()._arrived(number, parameter)

    def _sliced(self, values: torch.Tensor) -> Sequence[torch.Tensor]:
        """In slices that stay in the cache, a CPU goes through the memory once rather than five times."""
        return values.split(_CPU_SLICE) if values.is_cpu else [values]

    def _allocate_sums(self) -> None:
        self._sums = torch.zeros(self._size, dtype=torch.int64, device=self._parameters[0].device)
        self._totals = self._sums.split(self._sizes)
