"""A micro-batch as tensors, and the padding and bundling that make one."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
import torch

from raytrain.data.records import Example
from raytrain.kernels.masks import note_no_padding

IGNORE = -100
"""The label of a position that has none."""


@dataclass(frozen=True)
class Batch:
    """A padded micro-batch."""

    inputs: dict[str, torch.Tensor]
    """Passed to the model as they are."""
    answers: dict[str, torch.Tensor] = field(default_factory=dict)
    targets: float = 0
    """What this micro-batch adds to the divisor of the step's summed loss."""

    def to(self, device: torch.device) -> "Batch":
        def moved(tensors: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
            there = {name: tensor.to(device, non_blocking=True) for name, tensor in tensors.items()}
            for name, tensor in tensors.items():
                if name.endswith("attention_mask") and tensor.is_cpu and there[name].is_cuda and tensor.all():
                    note_no_padding(there[name])
            return there

        return Batch(moved(self.inputs), moved(self.answers), self.targets)

    @property
    def cost(self) -> int:
        """Tokens, with their padding."""
        return sum(each.numel() for name, each in (self.inputs | self.answers).items() if name.endswith("input_ids"))


class NoAnswer(KeyError):
    """A gold answer was asked for while predicting."""


class _Unanswered(dict[str, torch.Tensor]):
    def __missing__(self, name: str) -> torch.Tensor:
        raise NoAnswer(name)


def unanswered(inputs: Mapping[str, torch.Tensor], **layout: torch.Tensor) -> Batch:
    """A batch to predict on. `layout` has those of its answers that only say where outputs are wanted."""
    return Batch(dict(inputs), _Unanswered(layout))


def pad(rows: Sequence[np.ndarray], value: int, left: bool = False) -> torch.Tensor:
    padded = np.full((len(rows), max(map(len, rows))), value, dtype=np.int64)
    for index, row in enumerate(rows):
        start = (padded.shape[1] - len(row)) * left
        padded[index, start : start + len(row)] = row
    return torch.from_numpy(padded)


def bundle(parts: Sequence[Example]) -> Example:
    """Several rows of model input as one example, so that they stay in one micro-batch."""
    joined = {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}
    return joined | {"lengths": np.array([len(part["input_ids"]) for part in parts], dtype=np.int32)}


def unbundle(example: Example) -> list[Example]:
    names, cuts = [name for name in ("input_ids", "token_type_ids") if name in example], example["lengths"].cumsum()
    columns = (np.split(example[name], cuts[:-1]) for name in names)
    return [dict(zip(names, row, strict=True)) for row in zip(*columns, strict=True)]
