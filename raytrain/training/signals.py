"""The few numbers that travel with a step's gradient, so that workers agree on them with no round trip of their own."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch


@dataclass(frozen=True)
class StepSignals:
    """What every worker knows after the exchange."""

    regroup: bool
    """Someone has heard that the group should end at this step."""
    seconds: float
    """Since the last step, by rank 0's clock."""
    checksums: list[float]
    """Of the weights that each worker computed its gradient with."""
    paces: list[float]
    """Each worker's seconds per token in its last step."""
    next_targets: list[float]
    """The targets in each micro-batch of the next step."""

    @classmethod
    def unpack(cls, summed: Sequence[float], workers: int) -> "StepSignals":
        regroup, seconds, *rest = summed
        return cls(bool(regroup), seconds, rest[:workers], rest[workers : 2 * workers], rest[2 * workers :])


def pack_signals(
    rank: int,
    workers: int,
    regroup: bool,
    seconds: float,
    checksum: torch.Tensor,
    pace: float,
    next_targets: Mapping[int, float],
    next_micro_batches: int,
) -> torch.Tensor:
    """One worker's part, on the device of `checksum`. It fills only its own places, so the sum rounds nothing."""
    paces = [pace if each == rank else 0.0 for each in range(workers)]
    targets = [next_targets.get(number, 0.0) for number in range(next_micro_batches)]
    values = [float(regroup), seconds if rank == 0 else 0.0, *[0.0] * workers, *paces, *targets]
    packed = torch.tensor(values, dtype=torch.float64).to(checksum.device, non_blocking=True)
    packed[2 + rank] += checksum
    return packed
