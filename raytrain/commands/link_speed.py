"""Whether the link between nodes would bound a job and, if so, what to set. All of it is an estimate."""

import math
from dataclasses import dataclass

from raytrain.config.train import Islands
from raytrain.pipeline.defaults import is_meant_for_gpus
from raytrain.pipeline.stages.task_plan import TaskPlan
from raytrain.tasks.core import capabilities
from raytrain.tasks.core.grad_cache import GradCacheObjective
from raytrain.training.flops import PEAK_TERAFLOPS, FlopCounter
from raytrain.training.memory import trained_meta_model

_GPU_FLOPS = 0.4 * PEAK_TERAFLOPS["A100"] * 1e12
_CORE_FLOPS = 40e9
_TOLERABLE = 0.25
"""An exchange of this share of a step's compute mostly hides behind the backward pass."""
_ISLANDS_PAY_FROM = 3.0
"""Islands may need twice the tokens, so they are advised only if the exchange is this many times the compute."""


@dataclass(frozen=True)
class Traffic:
    """What a step sends over each node's link, and how long it computes."""

    bits: float
    compute_seconds: float

    def ratio(self, gigabits: float) -> float:
        """Return the exchange's time on such a link, as a multiple of the compute."""
        return self.bits / (gigabits * 1e9) / self.compute_seconds

    @property
    def gigabits_needed(self) -> float:
        return self.ratio(1) / _TOLERABLE


def traffic_of(plan: TaskPlan) -> Traffic | None:
    """Return the traffic of a job on all the workers that it may have, or None if those are one replica."""
    job, train = plan.job, plan.job.train
    replicas = job.cluster.most_workers // job.cluster.replica
    if replicas == 1:
        return None
    model = trained_meta_model(job, plan.task, plan.model_spec.config)
    on_gpus = is_meant_for_gpus(job.cluster) or bool(job.cluster.gpus and job.cluster.gpu_memory)
    longest = plan.task.tokenizer.max_length
    if capabilities.trains_on_a_corpus(plan.task):
        sizes = [(each.batch_size or 1, each.max_length or longest) for each in train.phases]
        examples, length = min(sizes, key=math.prod, default=(train.batch_size, longest))
    else:
        examples, length = train.batch_size, min(plan.data.summary.splits["train"].lengths["median"], longest)
    tokens = examples * max(length, 1)
    flops = FlopCounter.of(model).flops(examples, tokens, tokens * getattr(plan.task.options, "mask_rate", 1))
    speed = _GPU_FLOPS if on_gpus else _CORE_FLOPS * (job.cluster.threads or job.cluster.cpus)

    values: float = sum(each.numel() for each in model.parameters() if each.requires_grad)
    table = model.get_input_embeddings().weight
    if train.islands:  # the weights and the second moments, once in a round
        values *= 2 / train.islands.steps
    elif table.requires_grad and not on_gpus and model.get_output_embeddings() is None:  # only the rows that are used
        values -= max(len(table) - tokens, 0) * table.shape[1]
    bits = 64 if train.exact else 16 if train.exchange == "bf16" else 32
    ring = 2 * (replicas - 1) / replicas * (1.5 if train.zero == 3 else 1)
    return Traffic(ring * values * bits, flops / speed / job.cluster.most_workers)


def link_warnings(plan: TaskPlan, traffic: Traffic) -> list[str]:
    """Return a warning with remedies, if `cluster.gigabits` is too little for the job."""
    job, train = plan.job, plan.job.train
    gigabits = job.cluster.gigabits
    if not gigabits or traffic.ratio(gigabits) < 2 * _TOLERABLE:
        return []
    ratio = traffic.ratio(gigabits)
    compares_texts = isinstance(plan.task, GradCacheObjective)
    remedies = []
    if train.islands:
        remedies.append(f"train.islands.steps={math.ceil(train.islands.steps * ratio / _TOLERABLE)}")
    elif ratio >= _ISLANDS_PAY_FROM and not (train.zero or train.shard or train.skip_spikes or compares_texts):
        count = min(job.cluster.most_workers, train.smallest_batch // plan.task.properties.min_micro_batch)
        remedies.append(f"train.islands.count={count}, which exchanges once in {Islands().steps} steps")
    if train.exchange == "fp32" and not (train.exact or train.zero):
        remedies.append("train.exchange=bf16, which halves it")
    remedies.append("a larger train.batch_size, or fewer workers")
    return [
        f"At {gigabits:g} Gb/s the link would bound this job: a step's exchange takes about {ratio:,.1f} times as long "
        f"as its compute. Try {'; or '.join(remedies)}."
    ]
