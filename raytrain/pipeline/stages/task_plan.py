"""Planning a job that has a task: its model, its tokenized data, and the defaults that follow from them."""

import dataclasses
import math
from dataclasses import dataclass, field
from typing import Any

from raytrain.config.job import Job
from raytrain.config.train import Phase
from raytrain.config.validation import suggest
from raytrain.data.preparation.corpus import PrepareOptions
from raytrain.data.preparation.labelled import prepare
from raytrain.data.prepared import Prepared
from raytrain.data.records import TraitCounter
from raytrain.distillation import teachers
from raytrain.distributed.strategies import strategy_for
from raytrain.errors import InputError
from raytrain.inference.saved_model import SavedModel
from raytrain.pipeline import defaults
from raytrain.pipeline.stages.base import Plan
from raytrain.storage import locate
from raytrain.tasks.core import capabilities
from raytrain.tasks.core.grad_cache import GradCacheObjective
from raytrain.tasks.core.loading import ModelSpec, resolve_model
from raytrain.tasks.core.sequence import SequenceTask
from raytrain.tasks.core.task import Task
from raytrain.tasks.mlm import MaskedLanguageModel
from raytrain.training.optim.registry import optimizer_class
from raytrain.training.run_spec import sampler_of, total_steps


@dataclass(frozen=True, kw_only=True)
class TaskPlan(Plan):
    """The plan of a stage that makes a model for a task."""

    model_spec: ModelSpec
    teacher: SavedModel | None = None
    left_open: list[str] = field(default_factory=list)
    """The keys that the job left to their defaults."""

    @property
    def task(self) -> Task:
        return self.model_spec.task

    @property
    def parameters(self) -> int:
        return self.model_spec.parameters

    @property
    def steps(self) -> int:
        return total_steps(self.job, self.data) if self.job.trains else 0


def plan_task(job: Job, prepare_options: PrepareOptions) -> TaskPlan:
    """Resolve a job's model, prepare its data, and fill in its defaults."""
    model_spec = resolve_model(job)
    task = model_spec.task
    metric = metric_of(job, task)
    optimizer_class(job.train)  # refuses one that is unknown, or that train.zero cannot shard
    _refuse_what_the_task_cannot_do(job, task)
    if job.train.shard:
        _refuse_layerdrop(model_spec.config.to_dict())
    job = job.with_values("data", max_length=task.tokenizer.max_length)
    job = job.with_values("train", phases=_settled_phases(job, model_spec))
    if capabilities.trains_on_a_corpus(task):  # it has no labels to wait for, and a corpus may take hours
        task.check(model_spec.config)

    teacher = teachers.find_suitable(job, task)
    if not job.trains and isinstance(task, TraitCounter):  # a trained model's options are not the data's to choose
        task = task.with_traits({})
    data = prepare(job.data, task, locate(job.storage), teachers.distill_data_of(job, task), prepare_options)
    task = task.with_labels(data.summary.label_counts)
    if isinstance(task, TraitCounter):
        task = task.with_traits(data.summary.traits)
    task.check(model_spec.config)
    train = data.summary.splits["train"]
    if job.trains and not train.examples:
        reasons = "".join(f" {count:,} {caution}." for caution, count in train.cautions.items())
        raise InputError(f"None of the {train.records:,} training records gives an example to learn from.{reasons}")
    options = task.options.model_dump(mode="json", exclude_unset=True) | capabilities.settled_options(task)
    job = job.model_copy(update={"options": options})
    if teacher:
        teachers.match_outputs(job, teacher, task)

    job = _with_training_defaults(job, model_spec, data).with_values("train", metric=metric)
    least = task.properties.min_micro_batch
    if min(each.micro_batch or 1 for each in job.train.phases or [job.train]) < least:
        raise InputError(f"The {job.task} task needs a train.micro_batch of at least {least}.")
    job, warnings = _cap_workers(job, data.summary.splits["train"].examples)
    warnings += _check_islands(job, task)
    model_spec = dataclasses.replace(model_spec, task=task)
    return TaskPlan(job=job, model_spec=model_spec, data=data, warnings=warnings, teacher=teacher)


def metric_of(job: Job, task: Task) -> str:
    """Return the metric that the job's model is judged by, which must be one of the task's."""
    metric = job.train.metric or task.metrics[0]
    if metric not in task.metrics or (metric == "matthews" and task.data_rules == 1):
        raise InputError(
            f"train.metric: the {job.task} task has no {metric!r}.{suggest(metric, task.metrics)} "
            f"Choose from {', '.join(task.metrics)}."
        )
    return metric


def _refuse_layerdrop(config: dict[str, Any], where: str = "config") -> None:
    """Workers that skip different layers would gather the shards of different layers together."""
    for key, value in config.items():
        if isinstance(value, dict):
            _refuse_layerdrop(value, f"{where}.{key}")
        elif str(key).endswith("layerdrop") and value:
            raise InputError(f"The model skips layers at random, which train.shard cannot. Set {where}.{key}: 0.0.")


def _refuse_what_the_task_cannot_do(job: Job, task: Task) -> None:
    train = job.train
    if job.data.terms and not isinstance(task, MaskedLanguageModel):
        raise InputError("data.terms is for masked LM and its kin.")
    if train.patience and not (job.data.dev or job.data.split.dev):
        raise InputError("train.patience needs dev data to watch. Set data.dev or data.split.dev.")
    reads_windows = isinstance(task, SequenceTask) and task.reads_windows
    if train.shard and isinstance(task, GradCacheObjective):
        raise InputError(f"The {job.task} task compares all the texts of a batch, which train.shard cannot. Use ZeRO.")
    strategy_for(job).check_task(job, task.properties.generates_in_training, reads_windows)


def _check_islands(job: Job, task: Task) -> list[str]:
    """Refuse islands that are too small for the task, and return any warning about them."""
    if not job.train.islands:
        return []
    own = job.train.smallest_batch // job.train.islands.count
    compares_texts = isinstance(task, GradCacheObjective)
    least = max(task.properties.min_micro_batch, 2 if compares_texts else 1)
    if own < least:
        raise InputError(f"The {job.task} task needs {least} examples on each island. Raise train.batch_size.")
    if compares_texts and job.train.islands.count > 1:
        return [
            f"On islands, the {job.task} task compares only the {own} examples of one island, and not a whole batch. "
            "Raise train.batch_size to keep as many negatives."
        ]
    return []


def _with_training_defaults(job: Job, model_spec: ModelSpec, data: Prepared) -> Job:
    train = job.train
    steps_per_epoch = sampler_of(job, data).steps_per_epoch
    return job.with_values(
        "train",
        epochs=train.epochs or (None if train.steps else defaults.EPOCHS),
        micro_batch=train.micro_batch or _default_micro_batch(job, model_spec, data),
        eval_every=train.eval_every or steps_per_epoch,
        unfreeze=steps_per_epoch if train.unfreeze == "epoch" else train.unfreeze,
    )


def _default_micro_batch(job: Job, model_spec: ModelSpec, data: Prepared) -> int:
    task = model_spec.task
    longest = task.tokenizer.max_length
    usual = longest
    if not capabilities.trains_on_a_corpus(task):
        usual = min(data.summary.splits["train"].lengths["median"], longest)
    size = defaults.micro_batch_for(job, model_spec, job.train.batch_size, longest, max(usual, 1))
    return max(size, min(task.properties.min_micro_batch, job.train.batch_size))


def _settled_phases(job: Job, model_spec: ModelSpec) -> tuple[Phase, ...]:
    if job.train.phases and not capabilities.trains_on_a_corpus(model_spec.task):
        raise InputError("train.phases is for pretraining on a corpus. Use `stages` for this task.")
    longest = model_spec.task.tokenizer.max_length
    settled = []
    for phase in job.train.phases:
        length = phase.max_length or longest
        batch = phase.batch_size or job.train.batch_size
        if length > longest:
            raise InputError(f"A phase has a max_length of {length}, and data.max_length is only {longest}.")
        micro_batch = phase.micro_batch or job.train.micro_batch
        micro_batch = micro_batch or defaults.micro_batch_for(job, model_spec, batch, length, length)
        settled.append(phase.model_copy(update={"max_length": length, "batch_size": batch, "micro_batch": micro_batch}))
    return tuple(settled)


def _cap_workers(job: Job, examples: int) -> tuple[Job, list[str]]:
    """Return the job with no more workers than a step has micro-batches, and a warning if it asked for more.

    Under ZeRO a worker with no micro-batch still holds its share of the state, so there is no cap.
    """
    least, most = job.cluster.workers
    replica = job.cluster.replica
    sizes = [(each.batch_size or 1, each.micro_batch or 1) for each in job.train.phases or [job.train]]
    micro_batches = max(math.ceil(min(batch, examples) / micro_batch) for batch, micro_batch in sizes)
    islands = job.train.islands
    cap = math.ceil((islands.count if islands else micro_batches) / replica) * replica
    if strategy_for(job).uses_idle_workers or most <= cap:
        return job, []
    noun = "micro-batches" if micro_batches > 1 else "micro-batch"
    work, advice = f"A step has {micro_batches} {noun}", "lower train.micro_batch or raise train.batch_size"
    if islands:
        work, advice = "Each island needs only one worker", "raise train.islands.count"
    warning = f"{work}, so the run will use at most {cap} of its {most} workers. To use more, {advice}."
    return job.with_values("cluster", workers=(min(least, cap), cap)), [warning]
