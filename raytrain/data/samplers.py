"""The batch of a step, as a pure function of the data's size, the seed and the step."""

import hashlib
import heapq
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from fractions import Fraction

import numpy as np

_ROUNDS = 8


def derive_seed(*parts: object) -> int:
    """A 63-bit seed that is the same on every machine."""
    return int.from_bytes(hashlib.blake2b(repr(parts).encode(), digest_size=8).digest()) >> 1


def permute(positions: np.ndarray, size: int, seed: int) -> np.ndarray:
    """Where a seeded shuffle of `range(size)` puts these positions, without making the shuffle.

    A Feistel network is a bijection on a power of four; applying it again to whatever lands outside the range makes
    it one on the range.
    """
    half = np.uint64(max(2, math.ceil((size - 1).bit_length() / 2)))
    mask = (np.uint64(1) << half) - np.uint64(1)
    keys = [np.uint64(derive_seed(seed, round_)) for round_ in range(_ROUNDS)]
    values = positions.astype(np.uint64)
    pending = np.ones(len(values), dtype=bool)
    while pending.any():
        left, right = values[pending] >> half, values[pending] & mask
        for key in keys:
            mixed = (right + key) * np.uint64(0x9E3779B97F4A7C15)
            mixed = (mixed ^ (mixed >> np.uint64(32))) * np.uint64(0xD6E8FEB86659FD93)
            left, right = right, left ^ ((mixed >> np.uint64(32)) & mask)
        values[pending] = (left << half) | right
        pending = values >= size
    return values.astype(np.int64)


@dataclass(frozen=True)
class ShuffleSampler:
    """Each epoch is its own shuffle, in which every example appears once; its last batch may be short."""

    size: int
    batch_size: int
    seed: int

    @property
    def steps_per_epoch(self) -> int:
        return math.ceil(self.size / self.batch_size)

    def indices(self, step: int) -> list[int]:
        """The examples of a step, counting steps from 1."""
        epoch, within = divmod(step - 1, self.steps_per_epoch)
        positions = np.arange(within * self.batch_size, min((within + 1) * self.batch_size, self.size))
        return list(permute(positions, self.size, derive_seed(self.seed, "order", epoch)).tolist())


@dataclass(frozen=True)
class MixtureSampler:
    """Corpora whose examples are numbered one after another. Each fills its share, and repeats at its own pace."""

    sizes: Sequence[int]
    weights: Sequence[float]
    batch_size: int
    seed: int

    @property
    def steps_per_epoch(self) -> int:
        return math.ceil(sum(self.sizes) / self.batch_size)

    def indices(self, step: int) -> list[int]:
        found: list[int] = []
        spans = zip(self._taken(step - 1), self._taken(step), self.sizes, strict=True)
        for corpus, (start, end, size) in enumerate(spans):
            for epoch in range(start // size, -(-end // size)):
                positions = np.arange(max(start - epoch * size, 0), min(end - epoch * size, size))
                shuffled = permute(positions, size, derive_seed(self.seed, "order", corpus, epoch))
                found += (shuffled + sum(self.sizes[:corpus])).tolist()
        return found

    def _taken(self, steps: int) -> Iterator[int]:
        """From each corpus. Each takes its share of what those before it left, so that no count ever falls."""
        left, weights = steps * self.batch_size, [Fraction(str(weight)) for weight in self.weights]
        for number, weight in enumerate(weights):
            yield (count := round(left * weight / sum(weights[number:])))
            left -= count


def by_length(lengths: Sequence[int], size: int) -> list[list[int]]:
    """Positions in `lengths`, longest first, in groups of `size`, so that little of a group is padding."""
    order = sorted(range(len(lengths)), key=lambda position: -lengths[position])
    return [order[start : start + size] for start in range(0, len(order), size)]


def assign_micro_batches(costs: Sequence[int], workers: int) -> list[list[int]]:
    """Which items each worker takes: the dearest first, each to the worker with the least so far."""
    shares: list[list[int]] = [[] for _ in range(workers)]
    loads = [(0, worker) for worker in range(workers)]
    for item in sorted(range(len(costs)), key=lambda item: -costs[item]):
        load, worker = heapq.heappop(loads)
        shares[worker].append(item)
        heapq.heappush(loads, (load + costs[item], worker))
    return shares
