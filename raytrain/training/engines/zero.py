"""An engine whose optimizer state, gradients or weights are sharded over the workers by DeepSpeed ZeRO.

It uses torch's default process group. Checkpoints hold whole tensors, so DeepSpeed's own format is never written.
"""

import math
import os
import socket
from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
import torch.distributed as dist

from raytrain.config.train import Train
from raytrain.tasks.core.batch import Batch
from raytrain.tasks.core.task import Objective
from raytrain.training.data_loader import StepBatch
from raytrain.training.device import compute_dtype, tune_model
from raytrain.training.engines.base import Accept, Engine, Tensors, Update, meta_like, trainable_parameters
from raytrain.training.group import Group
from raytrain.training.optim.model_optimizer import ModelOptimizer
from raytrain.training.optim.registry import not_shardable

_ZERO = "zero_optimization"
_MAX_THREADS = 16


class _LossModule(torch.nn.Module):
    """DeepSpeed follows a pass from its module's `forward`, so the task's loss has to be inside one."""

    def __init__(self, model: Any, objective: Objective) -> None:
        super().__init__()
        self.model = model
        self._objective = objective

    def forward(self, batch: Batch, weight: float) -> torch.Tensor:
        return self._objective.loss(self.model, batch) * weight


class ZeroEngine(Engine):
    """The engine of a job with `train.zero`. Under fp16 DeepSpeed keeps the loss scale, so the loop does not."""

    sharded = True

    def __init__(self, model: Any, objective: Objective, train: Train, device: torch.device) -> None:
        super().__init__(model, objective, train, device)
        self._shards_weights = train.zero == 3
        self._deepspeed = _import_deepspeed(device)
        self._size = dist.get_world_size()
        self.lockstep = self._size if self._shards_weights else 1
        tune_model(model, train, device)
        self._parameters: dict[str, Any] = trainable_parameters(model)  # DeepSpeed gives them attributes of its own
        self.layout = {"weights": {name: meta_like(each, torch.float32) for name, each in self._parameters.items()}}
        dtype = compute_dtype(train, device)
        # DeepSpeed would make its float32 copy from the weights that it has just rounded, so these are loaded later.
        unrounded = {name: each.detach() for name, each in self._parameters.items()} if dtype != torch.float32 else None
        self.optimizer = ModelOptimizer(model, train)
        torch_optimizer = self.optimizer.for_sharding()
        wrapper = _LossModule(model, objective)
        config = _config(train, dtype)
        if self._shards_weights:
            self._shard(wrapper, config, dtype)
        self._engine = _deepspeed_engine(self._deepspeed, wrapper, torch_optimizer, config)
        if self._engine.optimizer.optimizer is not torch_optimizer:  # DeepSpeed builds an Adagrad of its own
            raise not_shardable(train.optimizer, "is replaced by DeepSpeed with one that raytrain cannot save")
        if train.offload != "none" and device.type == "cuda":
            torch.set_num_threads(max(torch.get_num_threads(), _share_of_the_cores()))
        self._allocate_optimizer_state()
        if unrounded:
            self.load("weights", unrounded)
        self._loss = torch.zeros((), device=device)
        self._divisor = 1.0

    def begin(self, step: StepBatch, group: Group, loss_scale: float) -> list[tuple[int, float]]:
        """Every backward pass is a collective, so short shares are filled up with a micro-batch that weighs nothing."""
        self._loss.zero_()
        share = step.shares[group.rank]
        targets = step.targets
        if targets is None:  # DeepSpeed clips by itself, so the divisor cannot be corrected later
            own = sum(step.micro_batch(number).targets for number in share)
            total = torch.tensor([round(own)], device=self.device)
            group.all_reduce(total)
            targets = int(total)
        self._divisor = targets or 1
        cheapest = min(range(len(step.costs)), key=step.costs.__getitem__)
        missing = max(map(len, step.shares)) - len(share)
        return [(number, 1.0) for number in share] + [(cheapest, 0.0)] * missing

    def accumulate(self, batch: Batch, weight: float) -> None:
        weight *= self._size / self._divisor  # DeepSpeed takes the mean over workers
        self.clock.begin("forward")
        loss = self._engine(batch.to(self.device), weight)
        self.clock.begin("backward")
        self._engine.backward(loss)
        self._loss += loss.detach() / self._size

    def update(self, group: Group, signals: torch.Tensor, accept: Accept) -> Update:
        """DeepSpeed updates before the loss is known, so `accept` is not asked."""
        self.clock.begin("optimizer")
        with self.optimizer.checking_state():
            self._engine.step()
        self.clock.begin("exchange")
        totals = torch.cat([self._loss.double()[None], signals])
        group.all_reduce(totals)
        loss, *summed = totals.tolist()
        applied = self._engine.was_step_applied()
        norm = float(self._engine.get_global_grad_norm()) if applied else math.nan
        return Update(loss, norm, applied, self._divisor, summed)

    def autocast(self) -> AbstractContextManager[Any]:
        return nullcontext()  # the weights themselves are in the precision asked for

    def tensors(self, kind: str) -> Iterator[tuple[str, torch.Tensor]]:
        utils = self._deepspeed.utils
        for name, parameter in self._parameters.items():
            if kind == "weights":
                yield name, utils.safe_get_full_fp32_param(parameter).detach()
            else:
                yield name, utils.safe_get_full_optimizer_state(parameter, kind).detach()

    @torch.no_grad()
    def load(self, kind: str, tensors: Tensors) -> None:
        utils = self._deepspeed.utils
        if self._shards_weights:
            self._engine.empty_partition_cache()  # or weights gathered earlier would outlive their shards
        for name, parameter in self._parameters.items():
            value = tensors[name].to(self.device)
            if self._shards_weights:  # DeepSpeed's setters for whole tensors need a size that the workers divide
                part = self._own_shard(value, parameter.ds_tensor.numel())
                if kind == "weights":
                    utils.safe_set_local_fp32_param(parameter, part)
                    parameter.ds_tensor.copy_(part)
                else:
                    utils.safe_set_local_optimizer_state(parameter, part, kind)
            elif kind == "weights":
                utils.safe_set_full_fp32_param(parameter, value)
                parameter.copy_(value)
            else:
                utils.safe_set_full_optimizer_state(parameter, value, kind)

    def _shard(self, wrapper: _LossModule, config: dict[str, Any], dtype: torch.dtype) -> None:
        """Shard one weight at a time. Left to itself, DeepSpeed would first move the whole model to the device."""
        for parameter in wrapper.parameters():
            parameter.data = parameter.data.to(dtype)
        self._deepspeed.zero.Init(module=wrapper, config_dict_or_path=config, dtype=dtype)
        for buffer in wrapper.buffers():
            buffer.data = buffer.data.to(self.device)

    def _own_shard(self, whole: torch.Tensor, length: int) -> torch.Tensor:
        part = whole.flatten()[dist.get_rank() * length :][:length]
        return torch.nn.functional.pad(part, (0, length - len(part)))

    def _allocate_optimizer_state(self) -> None:
        """A torch optimizer would make its state at its first step, but a checkpoint may be loaded before that."""
        zero = self._engine.optimizer
        shards = zero.fp32_partitioned_groups_flat if self._shards_weights else zero.single_partition_of_fp32_groups
        self.optimizer.allocate_sharded_state(shards)
        if not self._shards_weights:
            zero._lazy_init_hp_params_optimizer_state()
        weights = self.layout["weights"]
        for kind, tensor in self.optimizer.saved_state(shards[0]).items():
            self.layout[kind] = {name: meta_like(like, tensor.dtype) for name, like in weights.items()}


def _deepspeed_engine(
    deepspeed: Any, module: torch.nn.Module, optimizer: torch.optim.Optimizer, config: dict[str, Any]
) -> Any:
    """Return what `deepspeed.initialize` would, except that the optimizer is always wrapped by ZeRO's own class.

    For stage 1 with bf16 weights and float32 sums, DeepSpeed would choose another wrapper, which cannot skip a step.
    """

    class AlwaysZero(deepspeed.DeepSpeedEngine):
        def _do_optimizer_sanity_check(self, basic_optimizer: torch.optim.Optimizer) -> str:
            return _ZERO

    return AlwaysZero(
        args=None,
        model=module,
        optimizer=optimizer,
        dist_init_required=False,
        config=config,
        config_class=deepspeed.DeepSpeedConfig(config),
    )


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
    """Return the number of threads for an optimizer that runs on the host.

    A worker with a GPU usually reserves only one core, and its card would idle while that core made the update.
    """
    hosts = [""] * dist.get_world_size()
    dist.all_gather_object(hosts, socket.gethostname())
    return min(len(os.sched_getaffinity(0)) // hosts.count(socket.gethostname()), _MAX_THREADS)


def _import_deepspeed(device: torch.device) -> Any:
    os.environ.update(DS_ACCELERATOR=device.type, RANK=str(dist.get_rank()), WORLD_SIZE=str(dist.get_world_size()))
    os.environ["LOCAL_RANK"] = str(device.index or 0)
    import deepspeed

    # This operator would be compiled at first use, and assumes that all workers are on one machine.
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    deepspeed.init_distributed(dist.get_backend(), dist_init_required=False)
    return deepspeed
