"""A model with its optimizer: gradients in, updates out. The default kind keeps a whole copy on each worker."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, Protocol

import torch

from raytrain.config.train import Train
from raytrain.tasks.core.batch import Batch
from raytrain.tasks.core.task import Objective
from raytrain.training.data_loader import StepBatch
from raytrain.training.device import compute_dtype, place_model, speed_up_on_cpu, tune_model
from raytrain.training.engines.gradients import ExactGradients, Gradients
from raytrain.training.group import Group
from raytrain.training.optim.param_groups import ParamGroups

MOMENTS = ("exp_avg", "exp_avg_sq")
Tensors = Mapping[str, torch.Tensor]
Accept = Callable[[float, list[float]], bool]
"""Given a step's loss and its summed signals, whether to apply it."""


@dataclass(frozen=True)
class Update:
    """What came of a step. The same on every worker."""

    loss: float
    grad_norm: float
    finite: bool
    targets: float
    signals: list[float]


class Engine(Protocol):
    model: Any
    device: torch.device
    rates: ParamGroups
    scales_loss: bool
    sharded: bool
    """If so, reading or loading tensors is a collective: every worker must do it."""
    lockstep: bool
    """If so, a forward pass is a collective too."""

    def begin(self, step: StepBatch, group: Group, loss_scale: float) -> list[tuple[int, float]]:
        """Start a step. Returns this worker's micro-batches, each with a weight of 1, or 0 if it is only padding."""

    def accumulate(self, batch: Batch, weight: float) -> None:
        """Call for each of those in turn."""

    def update(self, group: Group, signals: torch.Tensor, accept: Accept) -> Update:
        """Sum the gradient and `signals` over the group. Apply its clipped mean, if that is finite and accepted."""

    def autocast(self) -> AbstractContextManager[Any]: ...

    def tensors(self, kind: str) -> Iterator[tuple[str, torch.Tensor]]:
        """Whole float32 tensors by parameter name: `weights`, or one of Adam's `MOMENTS`. Not copies."""

    def load(self, kind: str, tensors: Tensors) -> None: ...

    def set_updates(self, count: int) -> None: ...


class ReplicatedEngine:
    sharded = lockstep = False

    def __init__(self, model: Any, objective: Objective, train: Train, device: torch.device) -> None:
        self.model, self.device = model, device
        self._objective, self._clip, self._dtype = objective, train.clip, compute_dtype(train, device)
        self.scales_loss = self._dtype == torch.float16
        place_model(model, train, device)
        tune_model(model, train, device)
        if device.type == "cpu":
            # A dense embedding gradient is a vocabulary's worth of zeros for every micro-batch.
            for module in model.modules():
                if type(module) is torch.nn.Embedding:
                    module.sparse = True
            if self._dtype == torch.float32 and not train.compile:
                speed_up_on_cpu(model)
        self._parameters = {name: value for name, value in model.named_parameters() if value.requires_grad}
        wire = torch.bfloat16 if train.exchange == "bf16" else None
        learning = list(self._parameters.values())
        self._gradients = (ExactGradients if train.exact else Gradients)(
            learning, wire, _sparse_tables(model, learning)
        )
        self._graphs = train.compile == "graphs" and device.type == "cuda"
        self.rates = ParamGroups(model, train)
        self._optimizer = self.rates.optimizer
        for parameter in self._parameters.values():
            moments = {moment: torch.zeros_like(parameter) for moment in MOMENTS}
            self._optimizer.state[parameter] = {"step": torch.zeros((), device=device), **moments}
        self._group: Group | None = None
        self._loss_scale = self._divisor = 1.0
        self._passes_left = 0
        self._counted: float | None = None

    def begin(self, step: StepBatch, group: Group, loss_scale: float) -> list[tuple[int, float]]:
        """If nobody knows all the targets, the tokens stand in, and the count rides on the gradient to put it right."""
        share = step.shares[group.rank]
        self._gradients.clear(len(step.costs))
        self._group, self._loss_scale, self._passes_left = group, loss_scale, len(share)
        self._divisor, self._counted = (step.tokens, 0) if step.targets is None else (step.targets or 1, None)
        return [(number, 1.0) for number in reversed(share)]  # the dearest last, for the exchange to hide behind

    def accumulate(self, batch: Batch, weight: float) -> None:
        self._passes_left -= 1
        if self._counted is not None:
            self._counted += weight * batch.targets
        if self._graphs:
            torch.compiler.cudagraph_mark_step_begin()
        with self.autocast():
            loss = self._objective.loss(self.model, batch.to(self.device)) * (weight / self._divisor)
        if self._group and not self._passes_left:
            self._gradients.send_when_ready(self._group)
        (loss * self._loss_scale if self.scales_loss else loss).backward()
        self._gradients.add_loss(loss.detach())

    def update(self, group: Group, signals: torch.Tensor, accept: Accept) -> Update:
        totals = self._gradients.exchange(group, torch.cat([signals.new_full([1], self._counted or 0), signals]))
        # The step's one wait for the device: whether to apply it must be known here.
        norm, loss, counted, *summed = torch.cat([self._gradients.norm().double()[None], totals]).tolist()
        correction = self._divisor / counted if counted else 1.0
        factor = correction / self._loss_scale
        norm, loss = norm * factor, loss * correction
        finite = abs(norm + loss) < float("inf")
        if finite and accept(loss, summed):
            factor *= min(1.0, self._clip / (norm + 1e-6)) if self._clip else 1.0
            if factor != 1:
                self._gradients.flat.mul_(factor)
            self._optimizer.step()
        return Update(loss, norm, finite, counted or self._divisor, summed)

    def gradient_of(self, batch: Batch, loss_scale: float) -> torch.Tensor:
        """The flat gradient of one micro-batch on this worker alone. It lasts until the next step begins."""
        self._gradients.clear(1)
        self._group, self._loss_scale, self._divisor, self._counted = None, loss_scale, batch.targets or 1, None
        self.accumulate(batch, 1.0)
        self._gradients.exchange(None, torch.zeros(0, dtype=torch.float64, device=self.device))
        return self._gradients.flat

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


def _sparse_tables(model: Any, parameters: list[torch.nn.Parameter]) -> list[int]:
    """The places of the embeddings with sparse gradients. One that is also an output layer has a dense one."""
    tables = {id(each.weight) for each in model.modules() if isinstance(each, torch.nn.Embedding) and each.sparse}
    tables -= {id(each.weight) for each in model.modules() if isinstance(each, torch.nn.Linear)}
    return [place for place, parameter in enumerate(parameters) if id(parameter) in tables]
