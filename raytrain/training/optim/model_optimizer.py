"""The optimizer of a whole model, as an engine uses it."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

import torch

from raytrain.config.train import Train
from raytrain.errors import InputError
from raytrain.training.optim.base import STEP, Optimizer
from raytrain.training.optim.declared_state import DeclaredState
from raytrain.training.optim.param_groups import ParamGroup, param_groups_of
from raytrain.training.optim.registry import not_shardable, optimizer_class, second_moments_of


@dataclass(frozen=True)
class _Built:
    """A torch optimizer with its state, and our account of each of its `param_groups`."""

    torch_optimizer: torch.optim.Optimizer
    state: DeclaredState
    groups: list[ParamGroup]

    def paired_groups(self) -> Iterator[tuple[ParamGroup, dict[str, Any]]]:
        return zip(self.groups, self.torch_optimizer.param_groups, strict=True)


class ModelOptimizer:
    """The torch optimizers that `train.optimizer` asks for, with their learning rates and their state.

    There is one of them, unless the optimizer leaves some parameters to another.
    """

    def __init__(self, model: Any, train: Train, updated: Mapping[str, torch.nn.Parameter] | None = None) -> None:
        """`updated` has the tensor to update for each parameter that learns, if that is only a shard of it."""
        self._name = train.optimizer
        self._step = 1
        groups = param_groups_of(model, train, optimizer_class(train)(train), updated or {})
        self._built = [
            _build(chosen(train), [group for group in groups if group.optimizer is chosen])
            for chosen in dict.fromkeys(group.optimizer for group in groups)
        ]

    def allocate_state(self) -> None:
        """Make the state of each parameter. A checkpoint may be loaded or saved before the first step."""
        for built in self._built:
            built.state.allocate(parameter for group in built.groups for parameter in group.parameters)

    def for_sharding(self) -> torch.optim.Optimizer:
        """Return the one torch optimizer, for an engine that shards its parameters and calls its `step`."""
        first, *others = self._built
        if others or not first.groups[0].optimizer.shardable:
            raise not_shardable(self._name, "leaves parameters to another optimizer")
        return first.torch_optimizer

    def allocate_sharded_state(self, shards: Sequence[torch.Tensor]) -> None:
        """Make the state of the flat shards that have taken the place of the parameters."""
        (built,) = self._built
        built.state.allocate(shards)
        for shard in shards:
            for key, tensor in self.saved_state(shard).items():
                if tensor.shape != shard.shape:
                    raise not_shardable(self._name, f"has the state {key!r} in another shape than its parameter")

    def saved_state(self, parameter: torch.Tensor) -> dict[str, torch.Tensor]:
        """Return the state of a parameter that goes into a checkpoint, which is all but its count of updates."""
        state = next(built.state.tensors[parameter] for built in self._built if parameter in built.state.tensors)
        return {key: tensor for key, tensor in state.items() if key != STEP}

    def second_moments(self) -> list[torch.Tensor]:
        """Return the tensors of the state that its optimizers call second moments."""
        found = []
        for built in self._built:
            keys = second_moments_of(built.groups[0].optimizer)
            found += [tensor for state in built.state.tensors.values() for key, tensor in state.items() if key in keys]
        return found

    def reset_state(self) -> None:
        """Put all state back to what it is before the first update."""
        for built in self._built:
            built.state.reset()

    def set_updates(self, count: int) -> None:
        """Set the count of updates, after the rest of the state has been loaded."""
        for built in self._built:
            for state in built.state.tensors.values():
                if STEP in state:
                    state[STEP].fill_(count)

    def prepare(self, step: int, total: int, updates: int) -> None:
        """Set the learning rates of a step, and freeze what does not learn in it. `updates` have been made so far."""
        self.freeze_for(step)
        for built in self._built:
            for group, torch_group in built.paired_groups():
                torch_group["lr"] = group.learning_rate(step, total)
                if not group.frozen_steps:
                    continue
                # A layer's count of updates, and with it Adam's bias correction, starts when the layer does.
                own_updates = min(updates, max(step - 1 - group.frozen_steps, 0))
                for parameter in group.parameters:
                    if STEP in built.state.tensors[parameter]:
                        built.state.tensors[parameter][STEP].fill_(own_updates)

    def freeze_for(self, step: int) -> None:
        """Freeze the layers that `train.unfreeze` has not reached by this step, and thaw the others."""
        self._step = step
        for built in self._built:
            for group in built.groups:
                if group.frozen_steps:
                    for parameter in group.parameters:
                        parameter.requires_grad_(step > group.frozen_steps)

    def step(self) -> None:
        """Update the parameters from their gradients."""
        for built in self._built:
            # Frozen groups are hidden, since many optimizers would change their state even at a rate of 0.
            all_groups = built.torch_optimizer.param_groups
            learning = [torch_group for group, torch_group in built.paired_groups() if self._step > group.frozen_steps]
            if not learning:
                continue
            built.torch_optimizer.param_groups = learning
            try:
                with built.state.checking():
                    built.torch_optimizer.step()
            finally:
                built.torch_optimizer.param_groups = all_groups

    def checking_state(self) -> AbstractContextManager[None]:
        """Return the context in which a sharded engine makes its step. It refuses state that was not declared."""
        (built,) = self._built
        return built.state.checking()


def _build(optimizer: Optimizer, groups: list[ParamGroup]) -> _Built:
    settings = [
        {"params": [*each.parameters], "lr": each.train.lr, "weight_decay": each.weight_decay} for each in groups
    ]
    torch_optimizer = optimizer.build(settings)
    given = [list(map(id, group.parameters)) for group in groups]
    kept = [list(map(id, group["params"])) for group in getattr(torch_optimizer, "param_groups", [])]
    if kept != given or not isinstance(torch_optimizer, torch.optim.Optimizer):
        raise InputError(
            f"{type(optimizer).__name__}.build must return a torch.optim.Optimizer with the groups that it was given, "
            "in their order. To leave some parameters to another optimizer, override optimizer_for."
        )
    return _Built(torch_optimizer, DeclaredState(optimizer, torch_optimizer), groups)
