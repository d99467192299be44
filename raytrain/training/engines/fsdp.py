"""The engine of `train.shard`: FSDP2 within a replica, and a sum of each shard's gradient across the replicas.

A worker's `tensors` are its own rows of each weight. The worker in the same place of any other replica has the same
rows, so the two compare, exchange and hand over their state as two workers with whole models do.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor

from raytrain.config.train import Train
from raytrain.models.frozen import matrices_of
from raytrain.models.mapped import blocks_of
from raytrain.tasks.core.batch import Batch
from raytrain.training.data_loader import StepBatch
from raytrain.training.device import tune_model
from raytrain.training.engines.base import meta_like, trainable_parameters
from raytrain.training.engines.gradients import Gradients, wire_of
from raytrain.training.engines.replicated import ReplicatedEngine
from raytrain.training.group import Group
from raytrain.training.shards import rows_of


class _Root(torch.nn.Module):
    """FSDP follows a pass from its root's `forward`, so a task's loss has to be computed inside one."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model

    def forward(self, work: Callable[[], Any]) -> Any:
        return work()


class _ShardGradients(Gradients):
    """The gradient of a worker's shards. FSDP has summed it within the replica, and it is summed here across them."""

    def __init__(self, shards: list[torch.nn.Parameter], wire: torch.dtype | None, sharded: list[Any]) -> None:
        self._sharded = sharded
        super().__init__(shards, wire)

    def send_when_ready(self, group: Group) -> None:
        """Nothing leaves during a backward pass, in which a replica's workers must not be interrupted."""

    def exchange(self, group: Group | None, signals: torch.Tensor) -> torch.Tensor:
        assert group is not None
        tail = torch.cat([self._loss.double()[None], signals])
        with group.across_replicas() as across:
            if across:
                self._sent = [across.all_reduce_async(self._sums[each.values], self._wire) for each in self._buckets]
                across.wait_for(self._sent)
        group.all_reduce(tail)
        return tail

    def norm(self) -> torch.Tensor:
        squares = super().norm().double().square()
        dist.all_reduce(squares)
        return squares.sqrt()

    def _attach_to_parameters(self) -> None:
        """FSDP adds to a gradient that is there already, and so writes straight into the flat buffer."""
        super()._attach_to_parameters()
        for whole, shard in zip(self._sharded, self._parameters, strict=True):
            assert shard.grad is not None
            settings = {"shape": whole.shape, "stride": whole.stride()}
            whole.grad = DTensor.from_local(shard.grad, whole.device_mesh, whole.placements, **settings)


class FsdpEngine(ReplicatedEngine):
    """It uses torch's default process group, which is that of the replica. Its model comes mapped from files."""

    def _set_up(self, train: Train) -> None:
        self.lockstep = self.shard_count = dist.get_world_size()
        model = self.model
        tune_model(model, train, self.device)
        self._root: Any = _Root(model)
        self._shard_the_model(self._dtype)
        sharded: dict[str, Any] = trainable_parameters(model)
        self.whole_weights = {name: meta_like(each) for name, each in sharded.items()}
        self._parameters = {name: torch.nn.Parameter(each.to_local().detach()) for name, each in sharded.items()}
        wire = wire_of(train)
        self._gradients = _ShardGradients(list(self._parameters.values()), wire, list(sharded.values()))

    def _shard_the_model(self, dtype: torch.dtype) -> None:
        """One block at a time is read from its file, and only this worker's rows of it are kept."""
        mesh = init_device_mesh(self.device.type, (self.shard_count,))
        policy = MixedPrecisionPolicy(dtype, reduce_dtype=torch.float32, cast_forward_inputs=False)
        frozen = {id(each) for each in matrices_of(self.model).values() if not each.requires_grad}
        for module in (*blocks_of(self.model), self._root):
            for parameter in module.parameters():
                if not isinstance(parameter, DTensor):
                    parameter.data = parameter.data.to(self.device, dtype if id(parameter) in frozen else torch.float32)
            sharded: Any = fully_shard(module, mesh=mesh, mp_policy=policy)
            sharded.set_force_sum_reduction_for_comms(True)
            sharded.set_gradient_divide_factor(1)
            sharded.set_reduce_scatter_unused_params(True, recurse=False)
        with self.evaluating():  # FSDP settles where its shards are in its first pass
            pass

    def begin(self, step: StepBatch, group: Group, loss_scale: float) -> list[tuple[int, float]]:
        """Every pass is a collective, so a short share is filled up with a micro-batch that weighs nothing."""
        share = super().begin(step, group, loss_scale)
        first = group.rank - group.rank % self.shard_count
        missing = max(map(len, step.shares[first : first + self.shard_count])) - len(share)
        cheapest = min(range(len(step.costs)), key=step.costs.__getitem__)
        return share + [(cheapest, 0.0)] * missing

    def _loss_of(self, batch: Batch) -> torch.Tensor:
        loss: torch.Tensor = self._root(lambda: self._objective.loss(self.model, batch))
        return loss

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        """The weights outside the blocks stay gathered, so that a task may call the model in any way."""
        with torch.no_grad():
            self._root(lambda: None)
        try:
            with self.autocast():
                yield
        finally:
            self._root.reshard()

    def own_part(self, whole: torch.Tensor) -> torch.Tensor:
        rows = rows_of(len(whole), dist.get_rank(), self.shard_count)
        return whole[rows.start : rows.stop]

    def frozen_tensors(self) -> Iterator[torch.Tensor]:
        return (each.to_local().detach() for each in self.model.parameters() if not each.requires_grad)

    def over_the_replica(self, value: torch.Tensor) -> torch.Tensor:
        dist.all_reduce(value)
        return value

    def has_replicas(self, group: Group) -> bool:
        return group.size > self.shard_count
