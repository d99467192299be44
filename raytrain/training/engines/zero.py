"""An engine whose optimizer state, gradients or weights are sharded over the workers by DeepSpeed ZeRO.

It uses torch's default process group. Checkpoints hold whole tensors, so DeepSpeed's own format is never written.
"""

import math
import os
import socket
from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist

from raytrain.config.train import Train
from raytrain.tasks.core.batch import Batch
from raytrain.tasks.core.task import Objective
from raytrain.training.data_loader import StepBatch
from raytrain.training.device import compute_dtype, tune_model
from raytrain.training.engines.replicated import MOMENTS, Accept, Tensors, Update
from raytrain.training.group import Group
from raytrain.training.optim.param_groups import ParamGroups

_ZERO = "zero_optimization"
_MOST_THREADS = 16


class _Wrapper(torch.nn.Module):
    """DeepSpeed follows a pass from its module's `forward`, so the task's loss has to be inside one."""

    def __init__(self, model: Any, objective: Objective) -> None:
        super().__init__()
        self.model, self._objective = model, objective

    def forward(self, batch: Batch, weight: float) -> torch.Tensor:
        return self._objective.loss(self.model, batch) * weight


class ZeroEngine:
    sharded = True
    scales_loss = False  # under fp16, DeepSpeed keeps the scale

    def __init__(self, model: Any, objective: Objective, train: Train, device: torch.device) -> None:
        self.model, self.device, self.lockstep = model, device, train.zero == 3
        self._deepspeed, self._size = _import_deepspeed(device), dist.get_world_size()
        tune_model(model, train, device)
        self._parameters = {name: value for name, value in model.named_parameters() if value.requires_grad}
        dtype = compute_dtype(train, device)
        # DeepSpeed would make its float32 copy from the weights that it has just rounded.
        whole = {name: value.detach() for name, value in self._parameters.items()} if dtype != torch.float32 else None
        self.rates = ParamGroups(model, train)
        self._adam = self.rates.optimizer
        wrapper, config = _Wrapper(model, objective), _config(train, dtype)
        if self.lockstep:
            self._shard(wrapper, config, dtype)
        # For stage 1 with bf16 and float32 sums, DeepSpeed would choose another optimizer, which cannot skip a step.
        with mock.patch.object(self._deepspeed.DeepSpeedEngine, "_do_optimizer_sanity_check", lambda *_: _ZERO):
            self._engine, self._zero, _, _ = self._deepspeed.initialize(
                model=wrapper, optimizer=self._adam, config=config, dist_init_required=False
            )
        if train.offload != "none" and device.type == "cuda":
            torch.set_num_threads(max(torch.get_num_threads(), _share_of_the_cores()))
        self._make_adam_state()
        if whole:
            self.load("weights", whole)
        self._loss, self._divisor = torch.zeros((), device=device), 1.0

    def begin(self, step: StepBatch, group: Group, loss_scale: float) -> list[tuple[int, float]]:
        """Every backward pass is a collective, so short shares are filled up with a micro-batch that weighs nothing."""
        self._loss.zero_()
        shares = step.shares
        mine, cheapest = shares[group.rank], min(range(len(step.costs)), key=step.costs.__getitem__)
        if (targets := step.targets) is None:  # DeepSpeed clips by itself, so the divisor cannot be put right later
            own = sum(step.micro_batch(number).targets for number in mine)
            group.all_reduce(total := torch.tensor([round(own)], device=self.device))
            targets = int(total)
        self._divisor = targets or 1
        return [(number, 1.0) for number in mine] + [(cheapest, 0.0)] * (max(map(len, shares)) - len(mine))

    def accumulate(self, batch: Batch, weight: float) -> None:
        weight *= self._size / self._divisor  # DeepSpeed takes the mean over workers
        loss = self._engine(batch.to(self.device), weight)
        self._engine.backward(loss)
        self._loss += loss.detach() / self._size

    def update(self, group: Group, signals: torch.Tensor, accept: Accept) -> Update:
        """DeepSpeed updates before the loss is known, so `accept` is not asked."""
        self._engine.step()
        totals = torch.cat([self._loss.double()[None], signals])
        group.all_reduce(totals)
        loss, *summed = totals.tolist()
        applied = self._engine.was_step_applied()
        norm = float(self._engine.get_global_grad_norm()) if applied else math.nan
        return Update(loss, norm, applied, self._divisor, summed)

    def autocast(self) -> AbstractContextManager[Any]:
        return nullcontext()  # the weights themselves are in the precision asked for

    def tensors(self, kind: str) -> Iterator[tuple[str, torch.Tensor]]:
        tools = self._deepspeed.utils
        for name, parameter in self._parameters.items():
            if kind == "weights":
                yield name, tools.safe_get_full_fp32_param(parameter).detach()
            else:
                yield name, tools.safe_get_full_optimizer_state(parameter, kind).detach()

    @torch.no_grad()
    def load(self, kind: str, tensors: Tensors) -> None:
        tools = self._deepspeed.utils
        if self.lockstep:
            self._engine.empty_partition_cache()  # or weights gathered earlier would outlive their shards
        for name, parameter in self._parameters.items():
            value = tensors[name].to(self.device)
            if self.lockstep:  # DeepSpeed's setters for whole tensors need a size that the workers divide
                part = self._own_part(value, parameter.ds_tensor.numel())
                if kind == "weights":
                    tools.safe_set_local_fp32_param(parameter, part)
                    parameter.ds_tensor.copy_(part)
                else:
                    tools.safe_set_local_optimizer_state(parameter, part, kind)
            elif kind == "weights":
                tools.safe_set_full_fp32_param(parameter, value)
                parameter.copy_(value)
            else:
                tools.safe_set_full_optimizer_state(parameter, value, kind)

    def set_updates(self, count: int) -> None:
        for state in self._adam.state.values():
            state["step"].fill_(count)

    def _shard(self, wrapper: _Wrapper, config: dict[str, Any], dtype: torch.dtype) -> None:
        """One weight at a time. Left to itself, DeepSpeed would first move the whole model to the device."""
        for parameter in wrapper.parameters():
            parameter.data = parameter.data.to(dtype)
        self._deepspeed.zero.Init(module=wrapper, config_dict_or_path=config, dtype=dtype)
        for buffer in wrapper.buffers():
            buffer.data = buffer.data.to(self.device)

    def _own_part(self, whole: torch.Tensor, length: int) -> torch.Tensor:
        part = whole.flatten()[dist.get_rank() * length :][:length]
        return torch.nn.functional.pad(part, (0, length - len(part)))

    def _make_adam_state(self) -> None:
        """Adam would make it at its first step, but a checkpoint may be loaded or saved before that."""
        zero = self._zero
        for shard in zero.fp32_partitioned_groups_flat if self.lockstep else zero.single_partition_of_fp32_groups:
            moments = {moment: torch.zeros_like(shard) for moment in MOMENTS}
            self._adam.state[shard] = {"step": torch.zeros((), device=shard.device), **moments}
        if not self.lockstep:
            zero._lazy_init_hp_params_optimizer_state()


def _config(train: Train, dtype: torch.dtype) -> dict[str, Any]:
    zero: dict[str, Any] = {"stage": train.zero, "reduce_bucket_size": 20_000_000}
    if train.offload != "none":
        zero["offload_optimizer"] = {"device": "cpu"}
    if train.offload == "all":
        zero["offload_param"] = {"device": "cpu"}
    return {
        _ZERO: zero,
        "data_types": {"grad_accum_dtype": "fp32"},  # over micro-batches
        "communication_data_type": "fp32",  # and over workers
        "train_micro_batch_size_per_gpu": 1,  # unused: the loop makes the batches and says where a step ends
        "managed_gradient_accumulation": False,
        "gradient_clipping": train.clip,
        "bf16": {"enabled": dtype == torch.bfloat16, "check_grad_overflow": True},
        "fp16": {"enabled": dtype == torch.float16, "initial_scale_power": 14, "hysteresis": 1},
        "zero_force_ds_cpu_optimizer": False,  # DeepSpeed's own needs a compiler on every node
    }


def _share_of_the_cores() -> int:
    """For Adam on the host. A worker with a GPU usually reserves one core, and its card idles while Adam runs."""
    hosts = [""] * dist.get_world_size()
    dist.all_gather_object(hosts, socket.gethostname())
    return min(len(os.sched_getaffinity(0)) // hosts.count(socket.gethostname()), _MOST_THREADS)


def _import_deepspeed(device: torch.device) -> Any:
    rank, size = dist.get_rank(), dist.get_world_size()
    os.environ.update(DS_ACCELERATOR=device.type, RANK=str(rank), WORLD_SIZE=str(size))
    os.environ["LOCAL_RANK"] = str(device.index or 0)
    import deepspeed

    # This one would be compiled at first use, and assumes that all workers are on one machine.
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    deepspeed.init_distributed(dist.get_backend(), dist_init_required=False)
    return deepspeed
