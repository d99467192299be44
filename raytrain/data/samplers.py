"""Which examples make up each training step, and which worker takes which of them.

A sampler has no state. `sampler.indices(step)` depends only on the data's size, the batch size, the seed and the step,
so every worker gets the same batch without asking another, and a resumed run needs only the step's number.
"""

import hashlib
import heapq
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from fractions import Fraction

import numpy as np

_ROUNDS = 8


def derive_seed(*parts: object) -> int:
    """Return a 63-bit seed for these values, which is the same on every machine."""
    return int.from_bytes(hashlib.blake2b(repr(parts).encode(), digest_size=8).digest()) >> 1


def permute(positions: np.ndarray, size: int, seed: int) -> np.ndarray:
    """Return `shuffled[positions]` for a seeded shuffle of `range(size)`, without building the whole shuffle.

    A Feistel network is a bijection on a power of four; applying it again to whatever lands outside the range makes
    it one on the range.
    """
    half_bits = np.uint64(max(2, math.ceil((size - 1).bit_length() / 2)))
    mask = (np.uint64(1) << half_bits) - np.uint64(1)
    keys = [np.uint64(derive_seed(seed, round_)) for round_ in range(_ROUNDS)]
    values = positions.astype(np.uint64)
    pending = np.ones(len(values), dtype=bool)
    while pending.any():
        left, right = values[pending] >> half_bits, values[pending] & mask
        for key in keys:
            mixed = (right + key) * np.uint64(0x9E3779B97F4A7C15)
            mixed = (mixed ^ (mixed >> np.uint64(32))) * np.uint64(0xD6E8FEB86659FD93)
            left, right = right, left ^ ((mixed >> np.uint64(32)) & mask)
        values[pending] = (left << half_bits) | right
        pending = values >= size
    return values.astype(np.int64)


@dataclass(frozen=True)
class ShuffleSampler:
    """Samples one dataset of `size` examples without replacement.

    Each epoch is a new shuffle in which every example appears once, so an epoch's last batch may be short.
    """

    size: int
    batch_size: int
    seed: int

    @property
    def steps_per_epoch(self) -> int:
        return math.ceil(self.size / self.batch_size)

    def indices(self, step: int) -> list[int]:
        """Return the indices of a step's examples. Steps are counted from 1."""
        epoch, batch = divmod(step - 1, self.steps_per_epoch)
        positions = np.arange(batch * self.batch_size, min((batch + 1) * self.batch_size, self.size))
        return list(permute(positions, self.size, derive_seed(self.seed, "order", epoch)).tolist())


@dataclass(frozen=True)
class MixtureSampler:
    """Samples several corpora, so that each fills a share of the batches in proportion to its weight.

    Examples are numbered through all corpora, one after another. Each corpus has its own epochs: when it runs out, it
    is shuffled again, so a small corpus with a large weight repeats sooner than the others. Every batch is full.
    """

    sizes: Sequence[int]
    weights: Sequence[float]
    batch_size: int
    seed: int

    @property
    def steps_per_epoch(self) -> int:
        return math.ceil(sum(self.sizes) / self.batch_size)

    def indices(self, step: int) -> list[int]:
        """Return the indices of a step's examples. Steps are counted from 1."""
        indices: list[int] = []
        ranges = zip(self._drawn_after(step - 1), self._drawn_after(step), self.sizes, strict=True)
        for corpus, (start, end, size) in enumerate(ranges):
            first_index = sum(self.sizes[:corpus])
            for epoch in range(start // size, (end + size - 1) // size):
                positions = np.arange(max(start - epoch * size, 0), min(end - epoch * size, size))
                shuffled = permute(positions, size, derive_seed(self.seed, "order", corpus, epoch))
                indices += (shuffled + first_index).tolist()
        return indices

    def _drawn_after(self, steps: int) -> Iterator[int]:
        """Yield how many examples each corpus has supplied after this many steps.

        Each takes its share of what those before it left, so that rounding never makes a count fall in a later step.
        """
        remaining = steps * self.batch_size
        weights = [Fraction(str(weight)) for weight in self.weights]
        for corpus, weight in enumerate(weights):
            count = round(remaining * weight / sum(weights[corpus:]))
            yield count
            remaining -= count


def group_by_length(lengths: Sequence[int], size: int) -> list[list[int]]:
    """Cut the indices of `lengths` into groups of `size`, longest first, so that little of a group is padding."""
    order = sorted(range(len(lengths)), key=lambda position: -lengths[position])
    return [order[start : start + size] for start in range(0, len(order), size)]


def assign_micro_batches(costs: Sequence[int], workers: int) -> list[list[int]]:
    """Return the indices of each worker's micro-batches. The costliest goes first, to the least loaded worker."""
    shares: list[list[int]] = [[] for _ in range(workers)]
    loads = [(0, worker) for worker in range(workers)]
    for item in sorted(range(len(costs)), key=lambda item: -costs[item]):
        load, worker = heapq.heappop(loads)
        shares[worker].append(item)
        heapq.heappush(loads, (load + costs[item], worker))
    return shares
