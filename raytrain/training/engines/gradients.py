"""A step's gradient in one flat buffer, whose parts leave for the other workers as the backward pass finishes them."""

import functools
import itertools
from collections.abc import Collection, Sequence
from concurrent.futures import Future
from dataclasses import dataclass

import torch

from raytrain.config.train import Train
from raytrain.training.group import Group

FIXED_POINT = 2.0**36
"""The unit of `train.exact`: sums resolve 1.5e-11 and reach 6.7e7. Changing it changes every exact run's bits."""
BUCKET_VALUES = 1 << 21
"""This is 8 MB, which is enough to fill a link, and little to wait for once the backward pass is over."""

_DOT_VALUES = 1 << 30  # CUDA's dot product refuses 2^31 values
_CPU_SLICE = 1 << 18


def wire_of(train: Train) -> torch.dtype | None:
    """Return the type that values are rounded to between workers, if they are."""
    return torch.bfloat16 if train.exchange == "bf16" else None


def to_fixed_point(values: torch.Tensor) -> torch.Tensor:
    """Return the values in fixed point. The tensor that is given is overwritten."""
    return values.mul_(FIXED_POINT).round_().long()


@dataclass(frozen=True)
class Bucket:
    """Consecutive parameters whose gradients are sent together, and their slice of the flat buffer."""

    parameters: range
    values: slice


def buckets_of(sizes: Sequence[int]) -> list[Bucket]:
    """Return buckets for parameters of these sizes, last first, which is about the order of a backward pass.

    A large parameter starts a new bucket, so that it holds back none that finish before it.
    """
    offsets = [0, *itertools.accumulate(sizes)]
    buckets = []
    end = len(sizes)
    for start in reversed(range(len(sizes))):
        if start == 0 or max(offsets[end] - offsets[start], sizes[start - 1]) >= BUCKET_VALUES:
            buckets.append(Bucket(range(start, end), slice(offsets[start], offsets[end])))
            end = start
    return buckets


class Gradients:
    """The sum of a step's micro-batches in float32, in whatever order they come. The loss and the signals follow it.

    Every worker sends the same buckets in the same order, whichever parameters its own micro-batches reached.
    """

    def __init__(
        self, parameters: Sequence[torch.nn.Parameter], wire: torch.dtype | None = None, tables: Collection[int] = ()
    ) -> None:
        """`wire` is what the gradient is rounded to for the exchange.

        `tables` are the indices in `parameters` of embeddings. Only the few rows that a step has used are exchanged.
        """
        self._parameters = parameters
        self._wire = wire
        self._sizes = [parameter.numel() for parameter in parameters]
        self._size = sum(self._sizes)
        buckets = buckets_of(self._sizes)
        self._tables = [each for each in buckets if len(each.parameters) == 1 and each.parameters[0] in tables]
        self._used = {
            each.parameters[0]: torch.zeros(len(parameters[each.parameters[0]]), dtype=torch.bool)
            for each in self._tables
        }
        """Which rows of each table have a gradient in this step."""
        for number in self._used:
            parameters[number].register_hook(functools.partial(self._note_rows, number))
        self._buckets = [each for each in buckets if each not in self._tables]
        self._micro_batches = 1
        self._sending_to: Group | None = None
        """It is set during the last backward pass, in which each bucket is sent as soon as it is finished."""
        self._finished: set[int] = set()
        self._sent: list[Future[None]] = []
        self._allocate_sums()
        self._loss = self._sums.new_zeros(())
        for number, parameter in enumerate(parameters):
            parameter.register_post_accumulate_grad_hook(functools.partial(self._on_gradient, number))

    def clear(self, micro_batches: int) -> None:
        """Start a step that has this many micro-batches, over all workers."""
        if not all(each.done() for each in self._sent):  # gloo still waits on a frozen peer, and may yet write
            self._allocate_sums()
        self._micro_batches = micro_batches
        self._sending_to = None
        self._finished = set()
        self._sent = []
        self._zero_sums()
        self._loss.zero_()
        for used in self._used.values():
            used.zero_()

    @property
    def is_sending(self) -> bool:
        return self._sending_to is not None

    def send_when_ready(self, group: Group) -> None:
        """Have the next backward pass, this worker's last of the step, send each bucket as it finishes it."""
        self._sending_to = group if group.size > 1 else None

    def add_loss(self, loss: torch.Tensor) -> None:
        self._loss += loss

    def exchange(self, group: Group | None, signals: torch.Tensor) -> torch.Tensor:
        """Leave the sum over the group in `flat`, and return the summed loss and the summed signals in float64."""
        tail = torch.cat([self._loss.double()[None], signals])
        if group and group.size > 1:
            self._finished.update(range(len(self._parameters)))
            self._send_finished(group)
            tables = self._send_used_rows(group)
            self._sent.append(group.all_reduce_async(tail))
            group.wait_for(self._sent)
            for table, rows, values in tables:
                table.index_copy_(0, rows, values)
        self._sending_to = None
        self._sent = []
        return tail

    def _send_used_rows(self, group: Group) -> list[tuple[torch.Tensor, torch.Tensor, torch.Tensor]]:
        """Return each table with the rows that any worker has used, and the values that are being summed for them."""
        sent = []
        for bucket in self._tables:
            used = self._used[bucket.parameters[0]]
            users = used.int()
            group.all_reduce(users)
            used |= users.bool()
            table, rows = self._table_in(self._sums, bucket)
            values = table[rows]
            sent.append((table, rows, values))
            self._sent.append(group.all_reduce_async(values, self._wire))
        return sent

    def _table_in(self, flat: torch.Tensor, bucket: Bucket) -> tuple[torch.Tensor, torch.Tensor]:
        """Return a table's part of a flat buffer, and the rows that are in use."""
        (number,) = bucket.parameters
        return flat[bucket.values].view_as(self._parameters[number]), self._used[number].nonzero()[:, 0]

    def _note_rows(self, number: int, gradient: torch.Tensor) -> None:
        self._used[number][gradient._indices()[0] if gradient.is_sparse else ...] = True

    def _zero_sums(self) -> None:
        self._sums.zero_()

    def norm(self) -> torch.Tensor:
        return torch.stack([part.dot(part) for part in self.flat.split(_DOT_VALUES)]).sum().sqrt()

    def _on_gradient(self, number: int, parameter: torch.Tensor) -> None:
        if self._sending_to:
            self._finished.add(number)
            self._send_finished(self._sending_to)

    def _send_finished(self, group: Group) -> None:
        for bucket in self._buckets[len(self._sent) :]:
            if any(self._parameters[n].requires_grad and n not in self._finished for n in bucket.parameters):
                return
            self._sent.append(group.all_reduce_async(self._sums[bucket.values], self._wire))

    def _allocate_sums(self) -> None:
        self._sums = self.flat = torch.zeros(self._size, device=self._parameters[0].device)
        self._attach_to_parameters()

    def _attach_to_parameters(self) -> None:
        for parameter, part in zip(self._parameters, self.flat.split(self._sizes), strict=True):
            parameter.grad = part.view_as(parameter)


class ExactGradients(Gradients):
    """The sum under `train.exact`. Each micro-batch is rounded to integers, whose sum does not depend on its order.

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
        super().add_loss(to_fixed_point(loss.clone()))

    def exchange(self, group: Group | None, signals: torch.Tensor) -> torch.Tensor:
        overflows = signals.new_zeros(1)
        if self._extremes:
            limit = 2.0**62 / FIXED_POINT / self._micro_batches
            overflows += ~(torch.stack(self._extremes).abs() < limit).all()
        tail = super().exchange(group, torch.cat([signals, overflows]))
        for bucket in self._buckets:
            sliced = self._sliced(self.flat[bucket.values]), self._sliced(self._sums[bucket.values])
            for part, total in zip(*sliced, strict=True):
                part.copy_(total).div_(FIXED_POINT)
        for bucket in self._tables:
            table, rows = self._table_in(self._sums, bucket)
            self.flat[bucket.values].view_as(table).zero_().index_copy_(0, rows, table[rows].float() / FIXED_POINT)
        loss, overflowed = tail[0], tail[-1] > 0
        loss.copy_(loss.float() / FIXED_POINT).masked_fill_(overflowed, torch.nan)
        self._attach_to_parameters()
        return tail[:-1]

    def _zero_sums(self) -> None:
        for bucket in self._buckets:
            self._sums[bucket.values].zero_()
        for bucket in self._tables:
            table, rows = self._table_in(self._sums, bucket)
            table.index_fill_(0, rows, 0)

    def _note_range(self, values: torch.Tensor) -> None:
        if values.numel():
            self._extremes.extend(values.aminmax())

    def _on_gradient(self, number: int, parameter: torch.Tensor) -> None:
        gradient = parameter.grad
        parameter.grad = None
        total = self._totals[number]
        assert gradient is not None
        if gradient.is_sparse:
            rows = gradient.coalesce()
            self._note_range(rows.values())
            total.view_as(parameter).index_add_(0, rows.indices()[0], to_fixed_point(rows.values().clone()))
        else:
            for part, own in zip(self._sliced(gradient.flatten()), self._sliced(total), strict=True):
                self._note_range(part)
                own += to_fixed_point(part)
        super()._on_gradient(number, parameter)

    def _sliced(self, values: torch.Tensor) -> Sequence[torch.Tensor]:
        """Return slices that stay in a CPU's cache, so that it goes through the memory once rather than five times."""
        return values.split(_CPU_SLICE) if values.is_cpu else [values]

    def _allocate_sums(self) -> None:
        self._sums = torch.zeros(self._size, dtype=torch.int64, device=self._parameters[0].device)
        self._totals = self._sums.split(self._sizes)
