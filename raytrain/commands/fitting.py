"""Whether a job fits its workers' memory and, if not, which settings would make it."""

import itertools
from collections.abc import Iterator
from typing import Any

import psutil
import torch

from raytrain.config.job import Job, Lora
from raytrain.pipeline.defaults import is_meant_for_gpus
from raytrain.pipeline.stages.task_plan import TaskPlan
from raytrain.process import cluster_address
from raytrain.tasks.core import capabilities
from raytrain.tasks.core.sequence import SequenceTask
from raytrain.training.memory import Memory, estimate
from raytrain.wording import gigabytes

Settings = dict[str, Any]

_SAMPLE = 256


def memory_of(plan: TaskPlan, job: Job | None = None) -> Memory:
    """Estimate the memory of a plan, or of its data and model under another job."""
    job = job or plan.job
    length = plan.task.tokenizer.max_length
    if not capabilities.trains_on_a_corpus(plan.task):
        length = _rows_in_an_example(plan) * min(length, plan.data.summary.splits["train"].lengths["longest"])
    tokens = [(each.micro_batch or 1) * (each.max_length or length) for each in job.train.phases]
    most = max(tokens, default=(job.train.micro_batch or 1) * length)
    on_gpus = is_meant_for_gpus(job.cluster) or (job.cluster.gpus == "auto" and _card_bytes(job) is not None)
    return estimate(job, plan.task, plan.model_spec.config, most, on_gpus)


def _rows_in_an_example(plan: TaskPlan) -> int:
    """Return the most rows that one of the first examples has in a step: one for each choice, passage or window."""
    shards = plan.data.open()["train"]
    rows = max(len(example.get("lengths", [0])) for example in shards.take(range(min(len(shards), _SAMPLE))))
    is_windowed = isinstance(plan.task, SequenceTask) and plan.task.reads_windows
    return min(rows, plan.task.options.max_windows) if is_windowed else rows


def fitting_warnings(plan: TaskPlan, memory: Memory) -> list[str]:
    """Return a warning with the mildest remedies, if the estimate is over a limit that is known."""
    job = plan.job
    excess = _excess(job, memory)
    if excess is None:
        return []
    remedies = []
    for family in _families(job):
        for settings in family:
            changed = _with(job, settings)
            if _excess(changed, memory_of(plan, changed)) is None:
                remedies.append(" ".join(f"{key}={str(value).lower()}" for key, value in settings.items()))
                break
        if remedies and not any(key.startswith(("lora.", "cluster.")) for key in settings):
            break
    advice = (
        f"It would fit with: {'; or with: '.join(remedies)}"
        if remedies
        else "Lower data.max_length, or the model's size"
    )
    return [f"{excess} {advice}."]


def _excess(job: Job, memory: Memory) -> str | None:
    host = job.cluster.memory or (None if cluster_address() or memory.card else psutil.virtual_memory().total)
    # With too little room, the copies go to the disk.
    needed_there = sum(size for name, size in memory.host.items() if name != "copies to save")
    for where, needed, limit in (
        ("its card", sum(memory.card.values()), _card_bytes(job)),
        ("the host", needed_there, host),
    ):
        if limit and needed > limit:
            return f"A worker needs about {gigabytes(needed)} on {where}, and has {gigabytes(limit)}."
    return None


def _card_bytes(job: Job) -> int | None:
    if job.cluster.gpu_memory or cluster_address() or not torch.cuda.device_count():
        return job.cluster.gpu_memory
    return int(torch.cuda.get_device_properties(0).total_memory)


def _families(job: Job) -> Iterator[list[Settings]]:
    """Yield lists of settings, each from the mildest up: first those that keep the job, then sharding, then LoRA."""
    train = job.train
    size = train.micro_batch or 1
    smaller: list[Settings] = [{}, *({"train.micro_batch": size >> shift} for shift in range(1, size.bit_length()))]
    recomputing: list[Settings] = (
        [{}] if train.activation_checkpointing else [{}, {"train.activation_checkpointing": True}]
    )
    mild = [first | second for first, second in itertools.product(recomputing, [{}] if train.phases else smaller)]
    yield mild[1:]
    if not (train.zero or train.exact or train.islands or (job.lora and job.lora.bits)):
        larger = [count for count in (2, 4, 8) if not train.shard or count > job.cluster.replica]
        workers = job.cluster.most_workers
        sharded = [{"train.shard": True, "cluster.replica": n, "cluster.workers": -(-workers // n) * n} for n in larger]
        yield [first | second for first, second in itertools.product(sharded, mild)]
    if job.weights == "pretrained":
        adapted: list[Settings] = [] if job.lora else [{"lora.rank": 16}]
        if not (train.zero or train.shard):
            adapted += [{"lora.bits": bits} for bits in (16, 4)]
        yield [first | second for first, second in itertools.product(adapted, mild)]


def _with(job: Job, settings: Settings) -> Job:
    for key, value in settings.items():
        section, name = key.split(".")
        if section == "lora" and not job.lora:
            job = job.model_copy(update={"lora": Lora()})
        job = job.with_values(section, **{name: (value, value) if name == "workers" else value})
    return job
