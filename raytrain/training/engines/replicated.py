"""The default engine, which keeps a whole copy of the model and its optimizer on each worker."""

import math
from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch

from raytrain.config.train import Train
from raytrain.kernels.linear import adding_in_place
from raytrain.tasks.core.batch import Batch
from raytrain.tasks.core.task import Objective
from raytrain.training.data_loader import StepBatch
from raytrain.training.device import compute_dtype, place_model, speed_up_on_cpu, tune_model
from raytrain.training.engines.base import Accept, Engine, Tensors, Update, meta_like, trainable_parameters
from raytrain.training.engines.gradients import ExactGradients, Gradients, wire_of
from raytrain.training.group import Group
from raytrain.training.optim.model_optimizer import ModelOptimizer


class ReplicatedEngine(Engine):
    """Data parallelism: the workers sum their gradients, and each makes the same update to its own copy."""

    def __init__(self, model: Any, objective: Objective, train: Train, device: torch.device) -> None:
        super().__init__(model, objective, train, device)
        self._objective = objective
        self._clip = train.clip
        self._dtype = compute_dtype(train, device)
        self._graphs = train.compile == "graphs" and device.type == "cuda"
        self.scales_loss = self._dtype == torch.float16
        self._adds_in_place = device.type == "cpu" and not (train.shard or train.exact)
        self._set_up(train)

        self.optimizer = ModelOptimizer(model, train, self._parameters)
        self.optimizer.allocate_state()
        self.layout = {"weights": {name: meta_like(parameter) for name, parameter in self._parameters.items()}}
        for name, parameter in self._parameters.items():
            for kind, tensor in self.optimizer.saved_state(parameter).items():
                self.layout.setdefault(kind, {})[name] = meta_like(tensor)

        self._group: Group | None = None
        self._loss_scale = 1.0
        self._divisor = 1.0
        self._passes_left = 0
        self._counted_targets: float | None = None

    def _set_up(self, train: Train) -> None:
        """Place the model, and set the tensors that the optimizer updates and the buffer of their gradients."""
        model, device = self.model, self.device
        place_model(model, train, device)
        tune_model(model, train, device)
        if device.type == "cpu":
            # A dense embedding gradient is a vocabulary's worth of zeros for every micro-batch.
            for module in model.modules():
                if type(module) is torch.nn.Embedding:
                    module.sparse = True
            if self._dtype == torch.float32 and not train.compile:
                speed_up_on_cpu(model)

        self._parameters = trainable_parameters(model)
        parameters = list(self._parameters.values())
        wire = wire_of(train)
        gradients_class = ExactGradients if train.exact else Gradients
        self._gradients = gradients_class(parameters, wire, _sparse_embeddings(model, parameters))

    def begin(self, step: StepBatch, group: Group, loss_scale: float) -> list[tuple[int, float]]:
        share = step.shares[group.rank]
        self._gradients.clear(len(step.costs))
        self._group = group
        self._loss_scale = loss_scale
        self._passes_left = len(share)
        if step.targets is None:
            # Nobody knows all the targets yet. The loss is divided by the tokens instead, the targets are counted as
            # the passes are made, and `update` corrects the gradient once the counts have been summed.
            self._divisor = step.tokens
            self._counted_targets = 0
        else:
            self._divisor = step.targets or 1
            self._counted_targets = None
        # The costliest micro-batch goes last, so that its backward pass hides most of the exchange.
        return [(number, 1.0) for number in reversed(share)]

    def accumulate(self, batch: Batch, weight: float) -> None:
        self.clock.begin("forward")
        self._passes_left -= 1
        if self._counted_targets is not None:
            self._counted_targets += weight * batch.targets
        if self._graphs:
            torch.compiler.cudagraph_mark_step_begin()
        with self.autocast():
            loss = self._loss_of(batch.to(self.device)) * (weight / self._divisor)
        if self._group and not self._passes_left:
            self._gradients.send_when_ready(self._group)
        self.clock.begin("backward")
        scaled_loss = loss * self._loss_scale if self.scales_loss else loss
        with nullcontext() if self._gradients.is_sending or not self._adds_in_place else adding_in_place():
            scaled_loss.backward()
        self._gradients.add_loss(loss.detach())

    def _loss_of(self, batch: Batch) -> torch.Tensor:
        return self._objective.loss(self.model, batch)

    def update(self, group: Group, signals: torch.Tensor, accept: Accept) -> Update:
        self.clock.begin("exchange")
        own_targets = signals.new_full([1], self._counted_targets or 0)
        totals = self._gradients.exchange(group, torch.cat([own_targets, signals]))
        # This is the step's one wait for the device: whether to apply the step must be known here.
        norm, loss, counted, *summed = torch.cat([self._gradients.norm().double()[None], totals]).tolist()
        self.clock.begin("optimizer")
        correction = self._divisor / counted if counted else 1.0
        factor = correction / self._loss_scale
        norm *= factor
        loss *= correction
        finite = math.isfinite(norm + loss)
        if finite and accept(loss, summed):
            if self._clip:
                factor *= min(1.0, self._clip / (norm + 1e-6))
            if factor != 1:
                self._gradients.flat.mul_(factor)
            self.optimizer.step()
        return Update(loss, norm, finite, counted or self._divisor, summed)

    def gradient_of(self, batch: Batch, loss_scale: float) -> torch.Tensor:
        self._gradients.clear(1)
        self._group = None
        self._loss_scale = loss_scale
        self._divisor = batch.targets or 1
        self._counted_targets = None
        self.accumulate(batch, 1.0)
        self._gradients.exchange(None, torch.zeros(0, dtype=torch.float64, device=self.device))
        return self._gradients.flat

    def autocast(self) -> AbstractContextManager[Any]:
        return torch.autocast(self.device.type, self._dtype, enabled=self._dtype != torch.float32)

    def tensors(self, kind: str) -> Iterator[tuple[str, torch.Tensor]]:
        for name in self.layout[kind]:
            parameter = self._parameters[name]
            yield name, parameter.detach() if kind == "weights" else self.optimizer.saved_state(parameter)[kind]

    def load(self, kind: str, tensors: Tensors) -> None:
        for name, tensor in self.tensors(kind):
            tensor.copy_(tensors[name])


def _sparse_embeddings(model: Any, parameters: list[torch.nn.Parameter]) -> list[int]:
    """Return the indices of the embeddings with sparse gradients. One that is also an output layer has a dense one."""
    sparse = {id(each.weight) for each in model.modules() if isinstance(each, torch.nn.Embedding) and each.sparse}
    sparse -= {id(each.weight) for each in model.modules() if isinstance(each, torch.nn.Linear)}
    return [index for index, parameter in enumerate(parameters) if id(parameter) in sparse]
