"""An optimizer whose state has other shapes than its parameters."""

import torch

import raytrain


class Adafactor(raytrain.Optimizer):
    def build(self, groups):
        return torch.optim.Adafactor(groups)

    def initial_state(self, parameter):
        if parameter.ndim < 2:
            return {"step": torch.zeros(()), "variance": torch.zeros_like(parameter)}
        return {
            "step": torch.zeros(()),
            "row_var": torch.zeros_like(parameter[..., :1]),
            "col_var": torch.zeros_like(parameter[..., :1, :]),
        }
