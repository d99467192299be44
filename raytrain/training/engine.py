"""A model with its optimizer: gradients in, updates out. The default kind keeps a whole copy on each worker."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, Protocol

import torch

from raytrain.config.train import Train
from raytrain.data.batches import share_out
from raytrain.tasks.base import Batch, Objective
from raytrain.training.device import compute_dtype, speed_up_on_cpu, tune_model
from raytrain.training.gradients import ExactGradients, Gradients
from raytrain.training.group import Group
from raytrain.training.rates import Rates

MOMENTS = ("exp_avg", "exp_avg_sq")
Tensors = Mapping[str, torch.Tensor]


@dataclass(frozen=True)
class Update:
    """What came of a step. The same on every worker."""

    loss: float
    grad_norm: float
    applied: bool
    riders: list[float]


class Engine(Protocol):
    model: Any
    device: torch.device
    rates: Rates
    scales_loss: bool
    sharded: bool
    """If so, reading or loading tensors is a collective: every worker must do it."""
    lockstep: bool
    """If so, a forward pass is a collective too."""

    def begin(self, costs: Sequence[int], group: Group, loss_scale: float) -> list[tuple[int, float]]:
        """Start a step. Returns this worker's micro-batches, each with a weight of 1, or 0 if it is only padding."""

    def accumulate(self, batch: Batch, weight: float) -> None: ...

    def update(self, group: Group, riders: Sequence[float]) -> Update:
        """Sum the gradient, and `riders` with it, over the group; clip it; and apply it if it is finite."""

    def autocast(self) -> AbstractContextManager[Any]: ...

    def tensors(self, kind: str) -> Iterator[tuple[str, torch.Tensor]]:
        """Whole float32 tensors by parameter name: `weights`, or one of Adam's `MOMENTS`. Not copies."""

    def load(self, kind: str, tensors: Tensors) -> None: ...

    def set_updates(self, count: int) -> None: ...


class ReplicatedEngine:
    sharded = lockstep = False

    def __init__(self, model: Any, objective: Objective, train: Train, device: torch.device) -> None:
        self.model, self.device = model.to(device), device
        self._objective, self._clip, self._dtype = objective, train.clip, compute_dtype(train, device)
        self.scales_loss = self._dtype == torch.float16
        tune_model(model, train)
        if device.type == "cpu":
            # A dense embedding gradient is a vocabulary's worth of zeros for every micro-batch.
            for module in model.modules():
                if type(module) is torch.nn.Embedding:
                    module.sparse = True
            if self._dtype == torch.float32 and not train.compile:
                speed_up_on_cpu(model)
        self._parameters = {name: value for name, value in model.named_parameters() if value.requires_grad}
        self._gradients = (ExactGradients if train.exact else Gradients)(list(self._parameters.values()))
        self.rates = Rates(model, train)
        self._optimizer = self.rates.optimizer
        for parameter in self._parameters.values():
            moments = {moment: torch.zeros_like(parameter) for moment in MOMENTS}
            self._optimizer.state[parameter] = {"step": torch.zeros((), device=device), **moments}
        self._loss_scale, self._micro_batches = 1.0, 1

    def begin(self, costs: Sequence[int], group: Group, loss_scale: float) -> list[tuple[int, float]]:
        self._gradients.clear()
        self._loss_scale, self._micro_batches = loss_scale, len(costs)
        return [(number, 1.0) for number in share_out(costs, group.size)[group.rank]]

    def accumulate(self, batch: Batch, weight: float) -> None:
        with self.autocast():
            loss = self._objective.loss(self.model, batch.to(self.device)) * weight
        (loss * self._loss_scale if self.scales_loss else loss).backward()
        self._gradients.add(loss.detach(), of=self._micro_batches)

    def update(self, group: Group, riders: Sequence[float]) -> Update:
        totals = self._gradients.exchange(group, riders)
        flat = self._gradients.flat
        # The step's one wait for the device: whether to apply it must be known here.
        norm, loss, *summed = torch.cat([flat.dot(flat).sqrt()[None], totals]).tolist()
        norm /= self._loss_scale
        finite = abs(norm + loss) < float("inf")
        if finite:
            factor = min(1.0, self._clip / (norm + 1e-6)) if self._clip else 1.0
            if factor != self._loss_scale:
                flat.mul_(factor / self._loss_scale)
            self._optimizer.step()
        return Update(loss, norm, finite, summed)

    def autocast(self) -> AbstractContextManager[Any]:
        return torch.autocast(self.device.type, self._dtype, enabled=self._dtype != torch.float32)

    def tensors(self, kind: str) -> Iterator[tuple[str, torch.Tensor]]:
        for name, parameter in self._parameters.items():
            yield name, parameter.detach() if kind == "weights" else self._optimizer.state[parameter][kind]

    def load(self, kind: str, tensors: Tensors) -> None:
        for name, tensor in self.tensors(kind):
            tensor.copy_(tensors[name])

    def set_updates(self, count: int) -> None:
        for state in self._optimizer.state.values():
            state["step"].fill_(count)
