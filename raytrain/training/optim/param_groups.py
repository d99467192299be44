"""The learning rate of each weight at each step, and whether it learns yet. Both follow from the step alone."""

import functools
import math
from collections import defaultdict
from typing import Any

import torch

from raytrain.config.train import Train
from raytrain.training.optim.lamb import Lamb

_SLANT = 32
"""ULMFiT's ratio of the highest rate to the lowest."""


def learning_rate(train: Train, step: int, total: int) -> float:
    """The rate of a step, counting from 1. Neither the first step nor the last has a rate of 0."""
    if any(phase.lr or phase.warmup is not None for phase in train.phases):
        phase, steps = next(pair for pair in zip(train.phases, train.phase_steps(), strict=True) if step in pair[1])
        own = phase.model_dump(include={"lr", "warmup"}, exclude_none=True) | {"phases": ()}
        return learning_rate(train.model_copy(update=own), step + 1 - steps.start, len(steps))
    warmup = math.ceil(train.warmup * total) if train.warmup < 1 else int(train.warmup)
    floor = (train.schedule == "slanted_triangular") / _SLANT
    if step <= warmup:
        return train.lr * (floor * warmup + (1 - floor) * step) / warmup
    elapsed = (step - warmup - 1) / (total - warmup)
    factors = {
        "linear": 1 - elapsed,
        "cosine": (1 + math.cos(math.pi * elapsed)) / 2,
        "constant": 1.0,
        "inverse_sqrt": math.sqrt(max(warmup, 1) / step),
        "slanted_triangular": 1 - (1 - floor) * elapsed,
    }
    return train.lr * factors[train.schedule]


def depths_of(model: Any) -> dict[str, int]:
    """For each weight that learns, how many layers lie above it: 0 in the head, and most in the embeddings."""
    stacks = [name for name, module in model.named_modules() if isinstance(module, torch.nn.ModuleList)]
    stacks = [name for name in stacks if not name.startswith(("own_head", *(f"{other}." for other in stacks)))]
    blocks = [f"{stack}.{number}." for stack in stacks for number in range(len(model.get_submodule(stack)))]
    heights, height = {}, 0
    for name, parameter in model.named_parameters():
        inside = next((number for number, block in enumerate(blocks, 1) if name.startswith(block)), None)
        height = inside or height + (height == len(blocks))
        if parameter.requires_grad:
            heights[name] = 0 if "embed" in name and not inside else height
    ranked = sorted(set(heights.values()), reverse=True)
    return {name: ranked.index(height) for name, height in heights.items()}


class ParamGroups:
    """The optimizer, with a group for each set of weights that share a rate and a decay."""

    def __init__(self, model: Any, train: Train) -> None:
        depths = depths_of(model) if train.layer_decay > 1 or train.unfreeze else {}
        groups: dict[tuple[int, str, bool], list[torch.nn.Parameter]] = defaultdict(list)
        for name, parameter in model.named_parameters():
            if parameter.requires_grad:
                part = max((part for part in train.parts if name.startswith(f"{part}.")), key=len, default="")
                groups[depths.get(name, 0), part, parameter.ndim > 1].append(parameter)
        settings = [{"params": each, "weight_decay": train.weight_decay * key[2]} for key, each in groups.items()]
        kind: Any = Lamb if train.optimizer == "lamb" else functools.partial(torch.optim.AdamW, fused=True)
        self.optimizer: torch.optim.Optimizer = kind(settings, lr=train.lr, betas=train.betas, eps=train.eps)
        self._train, self._depths = train, [depth for depth, _, _ in groups]
        own = {name: train.model_copy(update=part.model_dump(exclude_none=True)) for name, part in train.parts.items()}
        self._schedules = [own.get(part, train) for _, part, _ in groups]

    def set_for(self, step: int, total: int, updates: int) -> None:
        """`updates` is how many have been applied so far."""
        train = self._train
        for group, depth, schedule in zip(self.optimizer.param_groups, self._depths, self._schedules, strict=True):
            frozen_for = depth * int(train.unfreeze or 0)
            group["lr"] = learning_rate(schedule, step, total) / train.layer_decay**depth * (step > frozen_for)
            for parameter in group["params"] if frozen_for else ():
                parameter.requires_grad_(step > frozen_for)
                # Adam's correction for its first updates starts when the layer does.
                self.optimizer.state[parameter]["step"].fill_(min(updates, max(step - 1 - frozen_for, 0)))
