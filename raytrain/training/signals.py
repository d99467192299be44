"""The few numbers that travel with a step's gradient, so that workers agree on them with no round trip of their own."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch


@dataclass(frozen=True)
class StepSignals:
    """What every worker knows after the exchange."""

    regroup: bool
    """Whether some worker has learnt that the group should end at this step."""
    seconds: float
    """The time since the last step, by rank 0's clock."""
    checksums: list[float]
    """For each worker, a checksum of the weights that it computed its gradient with."""
    paces: list[float]
    """Each worker's seconds per token in its last step."""
    next_targets: list[float]
    """The number of targets in each micro-batch of the next step."""

    @classmethod
    def unpack(cls, summed: Sequence[float], workers: int) -> "StepSignals":
        """Read the sum, over all workers, of what `pack_signals` returned."""
        regroup, seconds, *rest = summed
        return cls(bool(regroup), seconds, rest[:workers], rest[workers : 2 * workers], rest[2 * workers :])


def pack_signals(
    rank: int,
    workers: int,
    *,
    regroup: bool,
    seconds: float,
    checksum: torch.Tensor,
    pace: float,
    next_targets: Sequence[float],
) -> torch.Tensor:
    """Return one worker's signals as a tensor on the device of `checksum`, in the order of `StepSignals`' fields.

    A worker fills only its own places and leaves the others 0, so the sum rounds nothing.
    """
    header = [float(regroup), seconds if rank == 0 else 0.0]
    checksums = [0.0] * workers  # this worker's is added on the device, since reading it would wait for a card
    paces = [pace if each == rank else 0.0 for each in range(workers)]
    values = [*header, *checksums, *paces, *next_targets]
    packed = torch.tensor(values, dtype=torch.float64).to(checksum.device, non_blocking=True)
    packed[len(header) + rank] += checksum
    return packed
