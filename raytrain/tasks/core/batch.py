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
    """The tensors that are passed to the model as they are."""
    answers: dict[str, torch.Tensor] = field(default_factory=dict)
    """The tensors that the loss needs besides, such as the labels."""
    targets: float = 0
    """What this micro-batch adds to the divisor of the step's summed loss."""
    lengths: tuple[int, ...] = ()
    """The lengths of the sequences, if they are packed into one row. They stay on the host."""

    def to(self, device: torch.device) -> "Batch":
        def moved(tensors: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
            there = {name: tensor.to(device, non_blocking=True) for name, tensor in tensors.items()}
            for name, tensor in tensors.items():
                if name.endswith("attention_mask") and tensor.is_cpu and there[name].is_cuda and tensor.all():
                    note_no_padding(there[name])
            return there

        return Batch(moved(self.inputs), moved(self.answers), self.targets, self.lengths)

    @property
    def cost(self) -> int:
        """The number of tokens, padding included."""
        return sum(each.numel() for name, each in (self.inputs | self.answers).items() if name.endswith("input_ids"))


class NoAnswer(KeyError):
    """A gold answer was asked for while predicting."""


class _Unanswered(dict[str, torch.Tensor]):
    def __missing__(self, name: str) -> torch.Tensor:
        raise NoAnswer(name)


def unanswered(inputs: Mapping[str, torch.Tensor], **layout: torch.Tensor) -> Batch:
    """Return a batch to predict on. `layout` holds the answers that only say where outputs are wanted."""
    return Batch(dict(inputs), _Unanswered(layout))


def pad(rows: Sequence[np.ndarray], value: int, left: bool = False) -> torch.Tensor:
    """Stack rows of any lengths into one tensor of integers, with `value` in the gaps."""
    padded = np.full((len(rows), max(map(len, rows))), value, dtype=np.int64)
    for index, row in enumerate(rows):
        start = padded.shape[1] - len(row) if left else 0
        padded[index, start : start + len(row)] = row
    return torch.from_numpy(padded)


def multi_hot(classes: np.ndarray, count: int) -> np.ndarray:
    """Return `count` values, which are 1 for these classes and 0 for the others."""
    values = np.zeros(count, dtype=np.float32)
    values[classes] = 1
    return values


def bundle(parts: Sequence[Example]) -> Example:
    """Join several rows of model input into one example, so that they stay in one micro-batch."""
    joined = {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}
    return joined | {"lengths": np.array([len(part["input_ids"]) for part in parts], dtype=np.int32)}


def unbundle(example: Example) -> list[Example]:
    """Split a bundle into its rows of model input."""
    names = [name for name in ("input_ids", "token_type_ids") if name in example]
    cuts = example["lengths"].cumsum()[:-1]
    columns = (np.split(example[name], cuts) for name in names)
    return [dict(zip(names, row, strict=True)) for row in zip(*columns, strict=True)]
