"""Dropout for a CPU, on which torch's own draws a double for each value, in one thread. Here one draw serves four."""

import numpy as np
import torch

_LEVELS = 1 << 16


def dropout(values: torch.Tensor, rate: float) -> torch.Tensor:
    """The rate is rounded to 16 bits. The draws follow from torch's generator, so seeds and recomputation hold."""
    dropped = min(round(rate * _LEVELS), _LEVELS - 1)
    words = np.random.SFC64(int(torch.randint(1 << 62, ()))).random_raw(-(-values.numel() // 4))
    draws = torch.from_numpy(words.view(np.int16)[: values.numel()]).view(values.shape).float()
    return values * draws.ge_(dropped - _LEVELS // 2).mul_(_LEVELS / (_LEVELS - dropped)).to(values.dtype)


def use_fast_dropout(model: torch.nn.Module) -> None:
    for module in model.modules():
        if type(module) is torch.nn.Dropout:
            module.__class__ = _Dropout


class _Dropout(torch.nn.Dropout):
    def forward(self, input: torch.Tensor) -> torch.Tensor:
        return dropout(input, self.p) if self.training and self.p else input
