"""Everything about a job that can be settled with no cluster: its data, its defaults and its mistakes."""

import dataclasses
import math
from dataclasses import dataclass, field

from raytrain.config.data import RULES
from raytrain.config.job import Job
from raytrain.config.train import Phase
from raytrain.config.validation import suggest
from raytrain.data.corpus.prepare import PrepareOptions
from raytrain.data.labelled.prepare import prepare
from raytrain.data.prepared import Prepared
from raytrain.distillation import teachers
from raytrain.distributed.strategies import strategy_for
from raytrain.errors import InputError
from raytrain.inference.saved_model import SavedModel
from raytrain.models import hf, hub, padding
from raytrain.models.spec import ModelSpec, resolve_model
from raytrain.models.warm_start import WarmStart
from raytrain.pipeline import defaults
from raytrain.pipeline import fingerprint as fingerprints
from raytrain.pipeline.data_warnings import about_data, differences_in_reading
from raytrain.pipeline.stages import export, merge
from raytrain.pipeline.stages.text_plan import TextPlan, plan_text
from raytrain.pipeline.working_dir import refuse_temporary_storage
from raytrain.storage import Location, locate
from raytrain.tasks.core.hooks import unused_hooks
from raytrain.tasks.core.sequence import SequenceTask
from raytrain.training.run_spec import sampler_of, total_steps


@dataclass(frozen=True)
class Plan:
    job: Job
    """With every default filled in that does not depend on the cluster."""
    model_spec: ModelSpec
    data: Prepared
    warnings: list[str]
    teacher: SavedModel | None
    left_open: list[str] = field(default_factory=list)
    """The keys that the job left to their defaults."""
    commits: dict[str, str] = field(default_factory=dict)
    """Of the models that it names on the hub."""

    @property
    def steps(self) -> int:
        return total_steps(self.job, self.data) if self.job.trains else 0


def plan_for(
    job: Job, prepare_options: PrepareOptions = PrepareOptions(), run: Location | None = None
) -> Plan | TextPlan:
    """`run` is the job's folder, if that is not the usual one. A run that is already there keeps its defaults."""
    refuse_temporary_storage(job)
    if not (job.vocabulary or job.corpus):
        return make_plan(job, prepare_options, run)
    with hub.pinned(fingerprints.commits_for(job, run)):
        if job.vocabulary and job.weights == "pretrained":
            hf.refuse_pickled_weights(job.model)
        return plan_text(job)


def make_plan(job: Job, prepare_options: PrepareOptions = PrepareOptions(), run: Location | None = None) -> Plan:
    """Of a job that has a task."""
    with hub.pinned(fingerprints.commits_for(job, run)) as commits:
        settled = defaults.as_settled_in(run or locate(job.storage) / job.path, job)
        plan = _plan(settled.with_values("data", rules=fingerprints.rules_for(job, run)), prepare_options)
        warnings = plan.warnings + (_faults_of_the_first_rules(plan) if plan.job.data.rules == 1 else [])
    return dataclasses.replace(plan, warnings=warnings, left_open=defaults.left_open(job), commits=commits)


def _faults_of_the_first_rules(plan: Plan) -> list[str]:
    """The data is prepared under both rules, and compared. A corpus is read alike under both."""
    job, task = plan.job, plan.model_spec.task
    if not job.trains:
        return []
    faults = task.faults_of_the_first_rules() + padding.faults_of_the_first_rules(task, plan.model_spec.config)
    if job.weights == "pretrained":
        faults += WarmStart.of(job, task, plan.model_spec.config).faults_of_the_first_rules()
    if not task.spelling:
        data = job.data.model_copy(update={"rules": RULES})
        present = dataclasses.replace(task, rules=RULES, label_counts={})
        try:
            now = prepare(data, present, locate(job.storage), teachers.distill_data_of(job, present)).summary
        except InputError as error:
            faults.append(f"A new run would refuse its data: {error}")
        else:
            faults += differences_in_reading(plan.data.summary, now)
    cure = "To start afresh without this fault, give the job another name."
    return [f"This run follows the first release's rules (data.rules: 1). {fault} {cure}" for fault in faults]


def _plan(job: Job, prepare_options: PrepareOptions) -> Plan:
    if job.export:
        job = export.fitted_to_its_model(job)
    job, model_spec = merge.fitted_to_its_models(job) if job.merge else (job, resolve_model(job))
    task, train = model_spec.task, job.train
    metric = train.metric or task.metrics[0]
    if metric not in task.metrics:
        raise InputError(
            f"train.metric: the {job.task} task has no {metric!r}.{suggest(metric, task.metrics)} "
            f"Choose from {', '.join(task.metrics)}."
        )
    if job.merge:
        no_data = Prepared.empty(locate(job.storage), {})
        return Plan(job.with_values("train", metric=metric), model_spec, no_data, [], None)
    if train.patience and not (job.data.dev or job.data.split.dev):
        raise InputError("train.patience needs dev data to watch. Set data.dev or data.split.dev.")

    strategy_for(job).check_task(job, task.generates_to_learn, isinstance(task, SequenceTask) and task.reads_windows)
    if job.data.terms:
        task.with_terms(())
    job = job.with_values("data", max_length=task.tokenizer.max_length)
    job = job.with_values("train", phases=_settled_phases(job, model_spec))
    if task.spelling:  # it has no labels to wait for, and a corpus may take hours
        task.check(model_spec.config)
    teacher = teachers.find_suitable(job, task)
    task = task if job.trains else task.with_traits({})  # a trained model's options are not the data's to choose
    data = prepare(job.data, task, locate(job.storage), teachers.distill_data_of(job, task), prepare_options)
    task = task.with_labels(data.summary.label_counts).with_traits(data.summary.traits)
    task.check(model_spec.config)
    options = task.options.model_dump(mode="json", exclude_unset=True) | task.settled_options()
    job = job.model_copy(update={"options": options})
    if teacher:
        teachers.match_outputs(job, teacher, task)
    job = job.with_values(
        "train",
        epochs=train.epochs or (None if train.steps else defaults.EPOCHS),
        micro_batch=train.micro_batch or _default_micro_batch(job, model_spec, data),
        eval_every=train.eval_every or sampler_of(job, data).steps_per_epoch,
        unfreeze=sampler_of(job, data).steps_per_epoch if train.unfreeze == "epoch" else train.unfreeze,
        metric=metric,
    )
    if min(each.micro_batch or 1 for each in job.train.phases or [job.train]) < task.least_micro_batch:
        raise InputError(f"The {job.task} task needs a train.micro_batch of at least {task.least_micro_batch}.")
    job, capped = _cap_workers(job, data.summary.splits["train"].examples)
    warnings = (
        []
        if job.export
        else model_spec.warnings + about_data(job, data.summary) + unused_hooks(task, bool(job.distill)) + capped
    )
    if job.trains and job.weights == "pretrained" and task.rules > 1:
        warnings += WarmStart.of(job, task, model_spec.config).warnings()
    return Plan(job, dataclasses.replace(model_spec, task=task), data, warnings, teacher)


def _default_micro_batch(job: Job, model_spec: ModelSpec, data: Prepared) -> int:
    task, longest = model_spec.task, model_spec.task.tokenizer.max_length
    usual = longest if task.spelling else min(data.summary.splits["train"].lengths["median"], longest)
    size = defaults.micro_batch_for(job, model_spec, job.train.batch_size, longest, max(usual, 1))
    return max(size, min(task.least_micro_batch, job.train.batch_size))


def _settled_phases(job: Job, model_spec: ModelSpec) -> tuple[Phase, ...]:
    if job.train.phases and not model_spec.task.spelling:
        raise InputError("train.phases is for pretraining on a corpus. Use `stages` for this task.")
    settled, longest = [], model_spec.task.tokenizer.max_length
    for phase in job.train.phases:
        length, batch = phase.max_length or longest, phase.batch_size or job.train.batch_size
        if length > longest:
            raise InputError(f"A phase has a max_length of {length}, and data.max_length is only {longest}.")
        micro_batch = phase.micro_batch or job.train.micro_batch
        micro_batch = micro_batch or defaults.micro_batch_for(job, model_spec, batch, length, length)
        settled.append(phase.model_copy(update={"max_length": length, "batch_size": batch, "micro_batch": micro_batch}))
    return tuple(settled)


def _cap_workers(job: Job, examples: int) -> tuple[Job, list[str]]:
    (least, most), replica = job.cluster.workers, job.cluster.replica
    sizes = [(each.batch_size or 1, each.micro_batch or 1) for each in job.train.phases or [job.train]]
    micro_batches = max(math.ceil(min(batch, examples) / micro_batch) for batch, micro_batch in sizes)
    cap = math.ceil(micro_batches / replica) * replica
    if strategy_for(job).uses_idle_workers or most <= cap:
        return job, []
    warning = (
        f"A step has {micro_batches} micro-batch{'es' * (micro_batches > 1)}, so the run will use at most {cap} of its "
        f"{most} workers. To use more, lower train.micro_batch or raise train.batch_size."
    )
    return job.with_values("cluster", workers=(min(least, cap), cap)), [warning]
