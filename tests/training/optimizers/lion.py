"""Lion (Chen et al., 2023): an update that is written by hand, with one tensor of state."""

import torch

import raytrain


class Lion(raytrain.Optimizer):
    shardable = True

    def build(self, groups):
        return TorchLion(groups, {"betas": self.train.betas})

    def initial_state(self, parameter):
        return {"momentum": torch.zeros_like(parameter)}


class TorchLion(torch.optim.Optimizer):
    @torch.no_grad()
    def step(self, closure=None):
        for group in self.param_groups:
            beta1, beta2 = group["betas"]
            for parameter in group["params"]:
                state = self.state[parameter]
                direction = state["momentum"].lerp(parameter.grad, 1 - beta1).sign()
                parameter.sub_(direction + group["weight_decay"] * parameter, alpha=group["lr"])
                state["momentum"] = state["momentum"].lerp(parameter.grad, 1 - beta2)  # a new tensor is allowed too
