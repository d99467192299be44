"""The batch of a step, as a pure function of the data's size, the seed and the step."""

import hashlib
import heapq
import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from raytrain.data.records import Example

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
class Order:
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


def by_length(examples: Sequence[Example], size: int) -> list[list[int]]:
    """Positions in `examples`, longest first, in groups of `size`, so that little of a group is padding."""
    order = sorted(range(len(examples)), key=lambda position: -len(examples[position]["input_ids"]))
    return [order[start : start + size] for start in range(0, len(order), size)]


def share_out(costs: Sequence[int], workers: int) -> list[list[int]]:
    """Which items each worker takes: the dearest first, each to the worker with the least so far."""
    shares: list[list[int]] = [[] for _ in range(workers)]
    loads = [(0, worker) for worker in range(workers)]
    for item in sorted(range(len(costs)), key=lambda item: -costs[item]):
        load, worker = heapq.heappop(loads)
        shares[worker].append(item)
        heapq.heappush(loads, (load + costs[item], worker))
    return shares
