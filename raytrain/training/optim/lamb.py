"""LAMB (You et al., 2020): AdamW's update, scaled for each matrix to a norm of `lr` times the matrix's own."""

from typing import Any

import torch

from raytrain.training.optim.base import Optimizer


class Lamb(Optimizer):
    """LAMB keeps the same state as AdamW. It needs the norm of each whole matrix, so it is not shardable."""

    second_moments = ("exp_avg_sq",)

    def build(self, groups: list[dict[str, Any]]) -> torch.optim.Optimizer:
        return _TorchLamb(groups, {"betas": self.train.betas, "eps": self.train.eps})

    def initial_state(self, parameter: torch.Tensor) -> dict[str, torch.Tensor]:
        return {
            "step": torch.zeros((), device=parameter.device),
            "exp_avg": torch.zeros_like(parameter),
            "exp_avg_sq": torch.zeros_like(parameter),
        }


class _TorchLamb(torch.optim.Optimizer):
    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        for group in self.param_groups:
            beta1, beta2 = group["betas"]
            for parameter in group["params"]:
                state = self.state[parameter]
                count = state["step"].add_(1)
                mean = state["exp_avg"].lerp_(parameter.grad, 1 - beta1)
                square = state["exp_avg_sq"].mul_(beta2).addcmul_(parameter.grad, parameter.grad, value=1 - beta2)
                update = mean / (square / (1 - beta2**count)).sqrt_().add_(group["eps"]).mul_(1 - beta1**count)
                update.add_(parameter, alpha=group["weight_decay"])
                if parameter.ndim > 1:  # biases and norms take AdamW's own step
                    weight_norm = parameter.norm()
                    update_norm = update.norm()
                    update.mul_(torch.where((weight_norm > 0) & (update_norm > 0), weight_norm / update_norm, 1))
                parameter.sub_(update, alpha=group["lr"])
