"""One rank of PyTorch's DistributedDataParallel on a job's own micro-batches. It prints when each step ended."""

import json
import time
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import typer
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import fp16_compress_hook

from raytrain.config.loading import job_from
from raytrain.data.samplers import assign_micro_batches
from raytrain.pipeline.plan import make_plan, materialize
from raytrain.tasks.core.loading import build_model
from raytrain.training.data_loader import StepLoader, phases_of
from raytrain.training.device import speed_up_on_cpu, tune_model
from raytrain.training.distill import training_examples


class Loss(torch.nn.Module):
    """DDP follows a pass from its module's `forward`, and a task may call the model in any way."""

    def __init__(self, model: Any, task: Any) -> None:
        super().__init__()
        self.model, self._task = model, task

    def forward(self, batch: Any) -> torch.Tensor:
        return self._task.loss(self.model, batch)


def step_ends(run_spec: Any, task: Any, kernels: bool, half: bool) -> list[float]:
    """With `kernels` the model computes as raytrain's does, so that only the exchange and the membership differ."""
    job = run_spec.job
    model = build_model(job, task, run_spec.model.fetch()).train()
    if kernels:
        tune_model(model, job.train, model.device)
        speed_up_on_cpu(model)
    wrapped = torch.nn.parallel.DistributedDataParallel(
        Loss(model, task), gradient_as_bucket_view=True, forward_sync_buffers=False
    )
    if half:
        wrapped.register_comm_hook(None, fp16_compress_hook)  # its bf16 twin is for NCCL only
    optimizer = torch.optim.AdamW(model.parameters(), job.train.lr, fused=True)
    examples = training_examples(run_spec, run_spec.data.open())
    feed, ends = StepLoader(task, phases_of(run_spec, task, examples), job.train.seed), []
    for step in range(1, job.train.steps + 1):
        batch = feed.get(step, dist.get_rank(), [1, 1])
        batch = batch.assigned(assign_micro_batches(batch.costs, 2), targets=())
        share = batch.shares[dist.get_rank()]
        for number in reversed(share):
            with nullcontext() if number == share[0] else wrapped.no_sync():
                (wrapped(batch.micro_batch(number)) * 2 / (batch.targets or batch.tokens)).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), job.train.clip, foreach=True)
        optimizer.step()
        optimizer.zero_grad(set_to_none=False)
        ends.append(time.time())
    return ends


def bare_ends(values: int) -> list[float]:
    gradient, ends = torch.zeros(values), []
    for _ in range(6):
        dist.all_reduce(gradient)
        ends.append(time.time())
    return ends


def main(job: Path, rank: int, store: str, variants: list[str]) -> None:
    """Each variant is `plain`, `kernels` or `kernels+16`; or `bare`, for the exchange with no training."""
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{store}", rank=rank, world_size=2)
    plan = make_plan(job_from(job))
    run_spec, task = materialize(plan)[0], plan.model_spec.task
    ends = [
        bare_ends(plan.model_spec.parameters)
        if each == "bare"
        else step_ends(run_spec, task, "kernels" in each, "16" in each)
        for each in variants
    ]
    print(json.dumps(ends))


if __name__ == "__main__":
    typer.run(main)
