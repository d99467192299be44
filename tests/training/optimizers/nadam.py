"""An optimizer with a scalar of state that does not start at 0, and that changes even when the gradient is 0."""

import torch

import raytrain


class NAdam(raytrain.Optimizer):
    def build(self, groups):
        return torch.optim.NAdam(groups, betas=self.train.betas, eps=self.train.eps)

    def initial_state(self, parameter):
        return {
            "step": torch.zeros(()),
            "mu_product": torch.ones(()),
            "exp_avg": torch.zeros_like(parameter),
            "exp_avg_sq": torch.zeros_like(parameter),
        }
