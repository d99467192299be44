"""An optimizer with no state."""

import torch

import raytrain


class SGD(raytrain.Optimizer):
    shardable = True

    def build(self, groups):
        return torch.optim.SGD(groups)

    def initial_state(self, parameter):
        return {}
