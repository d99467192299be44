"""The class that every optimizer extends. `registry.py` has a whole example."""

from abc import ABC, abstractmethod
from typing import Any, ClassVar

import torch

from raytrain.config.train import Train

STEP = "step"
"""The entry of a parameter's state that counts its updates."""


class Optimizer(ABC):
    """A value of `train.optimizer`: how to build a torch optimizer, and what state that keeps for each parameter."""

    shardable: ClassVar[bool] = False
    """Whether the optimizer works under `train.zero`, which hands it flat slices in place of whole parameters.

    Set it only if each value's update depends on nothing but that value's own gradient and state, as in AdamW and SGD.
    """

    second_moments: ClassVar[tuple[str, ...] | None] = None
    """The keys of its state that average squared gradients. `train.islands` needs to know, even if there are none.

    The islands share those from round to round, and all other state starts each round as `initial_state` gives it.
    """

    def __init__(self, train: Train) -> None:
        self.train = train
        """The job's `train` section, which has settings such as `betas` and `eps`."""

    @abstractmethod
    def build(self, groups: list[dict[str, Any]]) -> torch.optim.Optimizer:
        """Return a torch optimizer over these parameter groups, in this order.

        Each group has `params`, `weight_decay` and `lr`, which raytrain sets again before every step. When the
        optimizer's `step` is called, every parameter in its `param_groups` has a dense gradient.
        """

    @abstractmethod
    def initial_state(self, parameter: torch.Tensor) -> dict[str, torch.Tensor]:
        """Return all the state that the torch optimizer keeps for this parameter, as it is before the first update.

        The result becomes `optimizer.state[parameter]`, so its keys are those that the torch optimizer uses. It may be
        empty, its tensors may have any shape, and it may differ from one parameter to the next. Each key becomes a file
        of a checkpoint, except `step`: that scalar counts the updates, and raytrain works it out on a resume.
        """

    def optimizer_for(self, model: Any, name: str, parameter: torch.Tensor) -> type["Optimizer"]:
        """Return the optimizer that updates one of the model's parameters. By default this one updates them all."""
        return type(self)
