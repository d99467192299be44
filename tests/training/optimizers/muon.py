"""An optimizer for the hidden matrices, which leaves the other parameters to AdamW."""

import torch

import raytrain
from raytrain.training.optim.adamw import AdamW


class Muon(raytrain.Optimizer):
    def build(self, groups):
        return torch.optim.Muon(groups, adjust_lr_fn="match_rms_adamw")

    def initial_state(self, parameter):
        return {"momentum_buffer": torch.zeros_like(parameter)}

    def optimizer_for(self, model, name, parameter):
        in_a_block = any(part.isdigit() for part in name.split("."))
        return Muon if in_a_block and parameter.ndim == 2 else AdamW
