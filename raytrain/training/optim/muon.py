"""Muon (Jordan et al., 2024): momentum that is made orthogonal, for the matrices inside a transformer's blocks.

Its update is scaled to the size of AdamW's (Liu et al., 2025), so `train.lr` carries over. `torch.optim.Muon` computes
the same, but always in bf16, which is many times slower than fp32 on most CPUs.
"""

import math
from typing import Any

import torch
from transformers.pytorch_utils import Conv1D

from raytrain.kernels import onednn
from raytrain.training.optim.adamw import AdamW
from raytrain.training.optim.base import Optimizer

_MOMENTUM = 0.95
_ITERATIONS = 5
_COEFFICIENTS = 3.4445, -4.7750, 2.0315
_ADAMW_RMS = 0.2


class Muon(Optimizer):
    """Muon needs each matrix whole, so it is not shardable. Embeddings, heads, biases and norms are left to AdamW."""

    second_moments = ()

    def build(self, groups: list[dict[str, Any]]) -> torch.optim.Optimizer:
        return _TorchMuon(groups, {})

    def initial_state(self, parameter: torch.Tensor) -> dict[str, torch.Tensor]:
        return {"momentum_buffer": torch.zeros_like(parameter)}

    def optimizer_for(self, model: Any, name: str, parameter: torch.Tensor) -> type[Optimizer]:
        path = name.split(".")[:-1]
        layer = model.get_submodule(".".join(path))
        in_a_block = any(part.isdigit() for part in path) and not name.startswith("own_head")
        return Muon if in_a_block and parameter.ndim == 2 and isinstance(layer, torch.nn.Linear | Conv1D) else AdamW


class _TorchMuon(torch.optim.Optimizer):
    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        for group in self.param_groups:
            for parameter in group["params"]:
                momentum = self.state[parameter]["momentum_buffer"].lerp_(parameter.grad, 1 - _MOMENTUM)
                update = orthogonalized(parameter.grad.lerp(momentum, _MOMENTUM))
                parameter.mul_(1 - group["lr"] * group["weight_decay"])
                parameter.sub_(update, alpha=group["lr"] * _ADAMW_RMS * math.sqrt(max(parameter.shape)))


def orthogonalized(matrix: torch.Tensor) -> torch.Tensor:
    """Return the matrix with its singular values brought near 1, by Newton-Schulz iterations."""
    if matrix.shape[0] > matrix.shape[1]:
        return orthogonalized(matrix.T).T
    x = (matrix / matrix.norm().clamp(min=1e-7)).contiguous()
    if x.is_cuda and torch.cuda.is_bf16_supported(including_emulation=False):
        x = x.bfloat16()
    a, b, c = _COEFFICIENTS
    for _ in range(_ITERATIONS):
        gram = onednn.linear(x, x)
        polynomial = onednn.linear(gram, gram).mul_(c).add_(gram, alpha=b)
        x = onednn.linear(polynomial, x.T).add_(x, alpha=a)
    return x
