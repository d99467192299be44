"""AdamW (Loshchilov and Hutter, 2019), the default optimizer."""

from typing import Any

import torch

from raytrain.training.optim.base import Optimizer


class AdamW(Optimizer):
    """torch's fused AdamW."""

    shardable = True
    second_moments = ("exp_avg_sq",)

    def build(self, groups: list[dict[str, Any]]) -> torch.optim.Optimizer:
        return torch.optim.AdamW(groups, betas=self.train.betas, eps=self.train.eps, fused=True)

    def initial_state(self, parameter: torch.Tensor) -> dict[str, torch.Tensor]:
        return {
            "step": torch.zeros((), device=parameter.device),
            "exp_avg": torch.zeros_like(parameter),
            "exp_avg_sq": torch.zeros_like(parameter),
        }
