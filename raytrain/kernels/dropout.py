"""Dropout for a CPU. torch's own draws a double for each value, in one thread. Here one draw serves four values."""

import numpy as np
import torch

from raytrain.kernels import compat
from raytrain.kernels.switch import kernels_are_on

_LEVELS = 1 << 16


def dropout(values: torch.Tensor, rate: float) -> torch.Tensor:
    """Drop values out at a rate that is rounded to 16 bits.

    The draws are seeded from torch's generator, so torch's seeds and activation checkpointing work as usual.
    """
    dropped = min(round(rate * _LEVELS), _LEVELS - 1)
    seed = int(torch.randint(1 << 62, ()))
    words = np.random.SFC64(seed).random_raw((values.numel() + 3) // 4)
    draws = torch.from_numpy(words.view(np.int16)[: values.numel()]).view(values.shape).float()
    return values * draws.ge_(dropped - _LEVELS // 2).mul_(_LEVELS / (_LEVELS - dropped)).to(values.dtype)


def use_fast_dropout(model: torch.nn.Module) -> None:
    if kernels_are_on():
        compat.swap_class(model, torch.nn.Dropout, _Dropout)


class _Dropout(torch.nn.Dropout):
    def forward(self, input: torch.Tensor) -> torch.Tensor:
        return dropout(input, self.p) if self.training and self.p else input
