"""Sorting a model's parameters into groups that share an optimizer, a learning rate and a weight decay."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch

from raytrain.config.train import Train
from raytrain.training.optim.base import Optimizer
from raytrain.training.optim.schedules import learning_rate


@dataclass(frozen=True)
class ParamGroup:
    """Parameters that are updated alike. Their rate, and whether they learn yet, follow from the step alone."""

    parameters: list[torch.nn.Parameter]
    optimizer: type[Optimizer]
    weight_decay: float
    depth: int
    """How many layers lie above these parameters. It is 0 unless the job has `layer_decay` or `unfreeze`."""
    train: Train
    """The job's settings, with the rate and warm-up of the entry of `train.parts` that the parameters belong to."""

    @property
    def frozen_steps(self) -> int:
        """The number of steps at the start of the run in which these parameters do not learn."""
        return self.depth * int(self.train.unfreeze or 0)

    def learning_rate(self, step: int, total: int) -> float:
        return learning_rate(self.train, step, total) / self.train.layer_decay**self.depth


def param_groups_of(
    model: Any, train: Train, optimizer: Optimizer, updated: Mapping[str, torch.nn.Parameter]
) -> list[ParamGroup]:
    """Return the groups of the parameters that learn. Biases and norms get no weight decay."""
    depths = depths_of(model) if train.layer_decay > 1 or train.unfreeze else {}
    parts = {name: train.model_copy(update=part.model_dump(exclude_none=True)) for name, part in train.parts.items()}
    groups: dict[tuple[Any, ...], ParamGroup] = {}
    for name, parameter in model.named_parameters():
        if not parameter.requires_grad:
            continue
        chosen = optimizer.optimizer_for(model, name, parameter)
        is_matrix = parameter.ndim > 1
        depth = depths.get(name, 0)
        part = max((part for part in parts if name.startswith(f"{part}.")), key=len, default="")
        key = chosen, is_matrix, depth, part
        if key not in groups:
            groups[key] = ParamGroup(
                [], chosen, train.weight_decay if is_matrix else 0.0, depth, parts.get(part, train)
            )
        groups[key].parameters.append(updated.get(name, parameter))
    return list(groups.values())


def depths_of(model: Any) -> dict[str, int]:
    """Return how many layers lie above each parameter that learns: 0 in the head, and most in the embeddings."""
    stacks = [name for name, module in model.named_modules() if isinstance(module, torch.nn.ModuleList)]
    stacks = [name for name in stacks if not name.startswith(("own_head", *(f"{other}." for other in stacks)))]
    blocks = [f"{stack}.{number}." for stack in stacks for number in range(len(model.get_submodule(stack)))]
    heights = {}
    height = 0
    for name, parameter in model.named_parameters():
        block = next((number for number, prefix in enumerate(blocks, 1) if name.startswith(prefix)), None)
        if block:
            height = block
        elif height == len(blocks):  # what follows the last block is the head
            height += 1
        if parameter.requires_grad:
            heights[name] = 0 if "embed" in name and not block else height
    ranked = sorted(set(heights.values()), reverse=True)
    return {name: ranked.index(height) for name, height in heights.items()}
