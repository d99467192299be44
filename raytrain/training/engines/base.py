"""What the loop asks of an engine."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from typing import Any, ClassVar

import torch

from raytrain.config.train import Train
from raytrain.tasks.core.batch import Batch
from raytrain.tasks.core.task import Objective
from raytrain.training.data_loader import StepBatch
from raytrain.training.group import Group
from raytrain.training.optim.model_optimizer import ModelOptimizer
from raytrain.training.step_clock import StepClock

Tensors = Mapping[str, torch.Tensor]
"""Tensors by the name of the parameter that each belongs to."""
Accept = Callable[[float, list[float]], bool]
"""A function that is given a step's loss and its summed signals, and says whether to apply the step."""


@dataclass(frozen=True)
class Update:
    """The result of a step, which is the same on every worker."""

    loss: float
    grad_norm: float
    finite: bool
    targets: float
    signals: list[float]


class Engine(ABC):
    """A model with its optimizer, and a way to keep the workers' copies or shards of them in agreement.

    In a step the loop calls `begin`, then `accumulate` for each micro-batch, then `update`. Everything that is saved,
    sent to a new worker or compared between workers goes through `layout`, `tensors` and `load`.
    """

    sharded: ClassVar[bool] = False
    """Whether all workers share one state, as under ZeRO. Then `tensors` and `load` are collectives."""
    shard_count = 1
    """Among how many workers a replica's state is divided. If several, `tensors` and `load` are of a worker's rows."""
    lockstep = 1
    """How many workers of consecutive ranks must make each forward pass together."""
    scales_loss = False
    """Whether the engine needs the loop to keep a loss scale for fp16."""

    optimizer: ModelOptimizer
    layout: dict[str, dict[str, torch.Tensor]]
    """The shape and type of all that `tensors` yields, as meta tensors, by kind and then by parameter name.

    The kinds are `weights` and the names of the state that the optimizer declares, such as `exp_avg`.
    """
    whole_weights: Tensors
    """If `shard_count` is over 1, the weights of `layout` in their full shapes."""

    def __init__(self, model: Any, objective: Objective, train: Train, device: torch.device) -> None:
        self.model = model
        self.device = device
        self.clock = StepClock()

    @abstractmethod
    def begin(self, step: StepBatch, group: Group, loss_scale: float) -> list[tuple[int, float]]:
        """Start a step, and return the number and weight of each of this worker's micro-batches.

        The weight is 1, or 0 for a micro-batch that only keeps this worker in step with the others.
        """

    @abstractmethod
    def accumulate(self, batch: Batch, weight: float) -> None:
        """Add the gradient of one of those micro-batches."""

    @abstractmethod
    def update(self, group: Group, signals: torch.Tensor, accept: Accept) -> Update:
        """Sum the gradient and `signals` over the group. Apply its clipped mean, if that is finite and accepted."""

    @abstractmethod
    def autocast(self) -> AbstractContextManager[Any]:
        """Return the context in which to run a forward pass."""

    @abstractmethod
    def tensors(self, kind: str) -> Iterator[tuple[str, torch.Tensor]]:
        """Yield the whole tensors of one kind, by parameter name. They are copies only if the engine is sharded."""

    @abstractmethod
    def load(self, kind: str, tensors: Tensors) -> None:
        """Overwrite the tensors of one kind."""

    def reset_optimizer(self) -> None:
        """Put all but the weights back to what it is before the first step."""
        self.optimizer.reset_state()

    def evaluating(self) -> AbstractContextManager[Any]:
        """Return the context in which a task may run `model` without a gradient."""
        return self.autocast()

    def own_part(self, whole: torch.Tensor) -> torch.Tensor:
        """Return as much of a checkpoint's tensor as `load` takes."""
        return whole

    def frozen_tensors(self) -> Iterator[torch.Tensor]:
        """Yield the weights that are not in `layout`, since they never learn."""
        return (each.detach() for name, each in self.model.named_parameters() if name not in self.layout["weights"])

    def over_the_replica(self, value: torch.Tensor) -> torch.Tensor:
        """Sum a value over the workers that hold one copy of the state between them."""
        return value

    def has_replicas(self, group: Group) -> bool:
        """Return whether other workers hold the same state as this one, so that the copies can be compared."""
        return group.size > 1 and not self.sharded

    def gradient_of(self, batch: Batch, loss_scale: float) -> torch.Tensor:
        """Return the flat gradient of one micro-batch on this worker alone. It lasts until the next step begins.

        Audits call this, and only on an engine that `has_replicas`.
        """
        raise NotImplementedError

    @contextmanager
    def dropout_seeded(self, seed: int) -> Iterator[None]:
        """Draw the dropout of the passes in the block from this seed."""
        # torch.manual_seed would visit every kind of device, and takes longer than a small forward pass.
        torch.default_generator.manual_seed(seed)
        if self.device.type == "cuda":
            torch.cuda.default_generators[self.device.index or 0].manual_seed(seed)
        yield


def trainable_parameters(model: Any) -> dict[str, torch.nn.Parameter]:
    return {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}


def meta_like(tensor: torch.Tensor, dtype: torch.dtype | None = None) -> torch.Tensor:
    """Return a tensor that has this one's shape and no values."""
    return torch.empty(tensor.shape, dtype=dtype or tensor.dtype, device="meta")
