"""Whether the workers still hold the same model, and compute the same things with it.

Workers on one kind of hardware agree to the bit. Different kinds round an update differently, so once a state has
passed through a mixed group its copies are compared by their norms, within a tolerance.
"""

import itertools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
import xxhash

from raytrain.training.engines.base import Engine
from raytrain.training.group import Diverged, Group

Same = Callable[[Any, Any], bool]

_DRIFT = 1e-3
"""How far norms may differ between kinds of hardware."""
_AUDIT_TOLERANCE = 1e-3
"""How far two cards' gradients may differ when their sums have no fixed order."""
_AUDIT_TOLERANCE_IN_16_BITS = 5e-2
_AUDIT_SLICES = 64


class Integrity:
    """Compares weights, states and gradients between workers, and raises `Diverged` on all of them if they differ."""

    def __init__(self, engine: Engine, exact: bool, half_precision: bool) -> None:
        self._engine = engine
        self._exact = exact
        self._audit_tolerance = _AUDIT_TOLERANCE_IN_16_BITS if half_precision else _AUDIT_TOLERANCE
        self._hardware: list[str] = []
        self.mixed = False
        """Whether this state has been updated on several kinds of hardware since all its copies were equal."""

    def join(self, group: Group) -> None:
        """Learn what the other workers compute on. Call it first in each new group."""
        hardware, mixed = zip(*group.all_gather_object([hardware_of(self._engine.device), self.mixed]), strict=True)
        self._hardware = list(hardware)
        self.mixed = group.size > 1 and (any(mixed) or len(set(hardware)) > 1)

    def checksum(self, group: Group) -> torch.Tensor:
        """Return one float64 for the weights that learn. It is cheap enough for each step, and waits for no card."""
        device = self._engine.device
        if not self._engine.has_replicas(group):
            return torch.zeros((), dtype=torch.float64, device=device)
        weights = [tensor for _, tensor in self._engine.tensors("weights")]
        if device.type == "cpu" and not self.mixed:
            own = torch.tensor(_digest(weights) >> 22, dtype=torch.float64)  # a float64 holds a sum of these exactly
        else:
            own = torch.stack(torch._foreach_norm(weights)).double().sum()
        return self._engine.over_the_replica(own)

    def agree(self, checksums: Sequence[float]) -> bool:
        """Return whether the workers' checksums are all the same."""
        return all(self._same([checksums[0]], [other]) for other in checksums)

    def raise_if_they_differ(self, checksums: Sequence[float]) -> None:
        """Raise `Diverged` unless the checksums agree. The step was not applied, so a majority can go on from here."""
        if not self.agree(checksums):
            suspects = outvoted([[each] for each in checksums], self._same)
            raise Diverged("weights", suspects, go_back=not suspects)

    def compare_states(self, group: Group, tensors: Iterable[torch.Tensor]) -> None:
        """Compare all of `tensors` and the frozen weights. A fault that shows only here may have reached everyone."""
        tensors = itertools.chain(tensors, self._engine.frozen_tensors())
        own = [each.float().norm().item() for each in tensors] if self.mixed else [_digest(tensors)]
        by_worker = group.all_gather_object(own)
        size = self._engine.shard_count
        firsts = (rank - rank % size for rank in range(group.size))
        found = [list(itertools.chain(*by_worker[first : first + size])) for first in firsts]  # of each one's replica
        if not all(self._same(found[0], other) for other in found):
            raise Diverged("weights", outvoted(found, self._same), go_back=True)

    def compare_gradients(self, group: Group, gradient: torch.Tensor) -> None:
        """Compare one micro-batch's gradient. Dropout differs by hardware, so like is compared only with like."""
        to_the_bit = self._exact and not self.mixed
        own: list[float]
        if to_the_bit:
            own = [_digest([gradient])]
        else:
            own = torch.stack([part.norm() for part in gradient.tensor_split(_AUDIT_SLICES)]).tolist()
        found = group.all_gather_object(own)

        def same(first: list[float], second: list[float]) -> bool:
            return first == second if to_the_bit else _close(first, second, self._audit_tolerance)

        for kind in dict.fromkeys(self._hardware):
            ranks = [rank for rank, hardware in enumerate(self._hardware) if hardware == kind]
            if not all(same(found[ranks[0]], found[rank]) for rank in ranks):
                suspects = outvoted([found[rank] for rank in ranks], same)
                raise Diverged("audit", [ranks[position] for position in suspects], go_back=True)

    def _same(self, first: Sequence[float], second: Sequence[float]) -> bool:
        tolerance = _DRIFT if self.mixed else 0.0
        return all(_close([a], [b], tolerance) for a, b in zip(first, second, strict=True))


def outvoted(values: Sequence[Any], same: Same) -> list[int]:
    """Return the positions of the values that differ from the majority's. With no majority, nobody can be blamed."""
    for candidate in values:
        others = [position for position, value in enumerate(values) if not same(candidate, value)]
        if 2 * len(others) < len(values):
            return others
    return []


def hardware_of(device: torch.device) -> str:
    """Return a description of the hardware. Workers that have the same one round in the same way."""
    # The host counts for a card too, since it draws the new weights.
    host = f"{torch.backends.cpu.get_cpu_capability()}, torch {torch.__version__}"
    if device.type == "cuda":
        return f"{torch.cuda.get_device_name(device)}, {host}"
    return f"{torch.cpu.get_capabilities().get('cpu_name')}, {torch.get_num_threads()} threads, {host}"


def _close(first: Sequence[float], second: Sequence[float], tolerance: float) -> bool:
    """Values that are not finite on both sides are the job's own doing, and count as equal."""
    finite = [all(map(math.isfinite, values)) for values in (first, second)]
    if not all(finite):
        return not any(finite)
    return list(first) == list(second) or math.dist(first, second) < tolerance * math.hypot(*first)


def _digest(tensors: Iterable[torch.Tensor]) -> int:
    digest = xxhash.xxh3_64()
    for tensor in tensors:
        digest.update(tensor.cpu().reshape(-1).view(torch.uint8).numpy().data)
    return digest.intdigest()
