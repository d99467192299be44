"""LAMB (You et al., 2020): AdamW's update, scaled for each matrix to a length of `lr` times the matrix's own."""

from collections.abc import Iterable
from typing import Any

import torch


class Lamb(torch.optim.Optimizer):
    """Its state is AdamW's, and is made by the engine. Biases and norms take AdamW's own step."""

    def __init__(self, groups: Iterable[dict[str, Any]], lr: float, betas: tuple[float, float], eps: float) -> None:
        super().__init__(groups, {"lr": lr, "betas": betas, "eps": eps})

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        for group in self.param_groups:
            first, second = group["betas"]
            for weights in group["params"]:
                state = self.state[weights]
                count = state["step"].add_(1)
                mean = state["exp_avg"].lerp_(weights.grad, 1 - first)
                square = state["exp_avg_sq"].mul_(second).addcmul_(weights.grad, weights.grad, value=1 - second)
                update = mean / (square / (1 - second**count)).sqrt_().add_(group["eps"]).mul_(1 - first**count)
                update.add_(weights, alpha=group["weight_decay"])
                if weights.ndim > 1:
                    length, stride = weights.norm(), update.norm()
                    update.mul_(torch.where((length > 0) & (stride > 0), length / stride, 1))
                weights.sub_(update, alpha=group["lr"])
