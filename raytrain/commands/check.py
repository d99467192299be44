"""`raytrain check`: what a job's plan says of its data, its model and its steps."""

import dataclasses
from dataclasses import dataclass, field
from pathlib import Path

from raytrain.commands.fitting import fitting_warnings, memory_of
from raytrain.commands.link_speed import link_warnings, traffic_of
from raytrain.config.job import Job
from raytrain.data.preparation.corpus import PrepareOptions
from raytrain.pipeline.multi_stage import plans_of
from raytrain.pipeline.plan import plan_for
from raytrain.pipeline.stages.base import Plan
from raytrain.pipeline.stages.task_plan import TaskPlan
from raytrain.pipeline.working_dir import upload_warnings
from raytrain.tasks.core.capabilities import ShowsExample


@dataclass(frozen=True)
class Check:
    """What was found in a job that is ready to run. A figure that its kind of stage does not have is 0 or empty."""

    name: str
    task: str
    examples: dict[str, int]
    """Records in train, dev and test."""
    labels: list[str]
    label_counts: dict[str, dict[str, int]]
    """The number of records in each split that have each label."""
    lengths: dict[str, dict[str, int]]
    """Tokens in a record, by split: `median`, `p95`, `longest` and `total`."""
    truncated: dict[str, int]
    windowed: dict[str, int]
    """Records that are read in several windows or blocks."""
    overlap: dict[str, int]
    """Dev and test records whose text is also in train."""
    bad_rows: int
    parameters: int
    max_length: int
    steps: int
    batch_size: int
    micro_batch: int
    workers: tuple[int, int]
    warnings: list[str]
    pool: dict[str, int] = field(default_factory=dict)
    """Unlabelled texts: `kept`, `held_out` (they are in dev or test) and `repeated`."""
    kind: str = "training"
    """`training`, or another kind of stage, such as `export`, `merge`, `vocabulary` or `corpus`."""
    phases: list[dict[str, int]] = field(default_factory=list)
    """The `steps`, `max_length`, `batch_size` and `micro_batch` of each phase."""
    stages: dict[str, "Check"] = field(default_factory=dict)
    """Each stage's check, if the job has stages. The other fields are then the first stage's."""
    summary: str = ""
    """Whatever else the job's kind of stage has to say of it."""
    memory: dict[str, dict[str, int]] = field(default_factory=dict)
    """An estimate of one worker's bytes on its `card` and on the `host`, by what they hold."""
    example: list[tuple[str, bool]] = field(default_factory=list)
    """For conversations, the first training example as stretches of text, each with whether it is learnt."""
    gigabits_needed: float | None = None
    """For several replicas, about how fast the link between them must be if it is not to slow the job."""


def check_jobs(
    jobs: Job | list[Job], prepare_options: PrepareOptions = PrepareOptions(), uploading: bool = True
) -> Check:
    """Plan a job, or each of its stages. Raise `InputError` for whatever would stop it.

    With `uploading`, also warn of what `ray job submit` would leave out.
    """
    if isinstance(jobs, Job):
        return _check(plan_for(jobs, prepare_options), uploading)
    stages = {str(plan.job.stage): _check(plan, uploading) for plan, _ in plans_of(jobs, prepare_options)}
    return dataclasses.replace(next(iter(stages.values())), stages=stages)


def _check(plan: Plan, uploading: bool) -> Check:
    job = plan.job
    summary = plan.data.summary
    splits = summary.splits
    examples = {name: splits[name].records if name in splits else 0 for name in ("train", "dev", "test")}
    warnings = plan.warnings + (upload_warnings(list(plan.data.files), Path.cwd()) if uploading else [])
    memory = {}
    example = []
    traffic = None
    if isinstance(plan, TaskPlan) and job.trains:
        estimate = memory_of(plan)
        memory = dataclasses.asdict(estimate)
        warnings += fitting_warnings(plan, estimate)
        if traffic := traffic_of(plan):
            warnings += link_warnings(plan, traffic)
        if isinstance(plan.task, ShowsExample):
            example = plan.task.shown_example(plan.data.open()["train"][0])
    return Check(
        name=job.path,
        task=job.task,
        examples=examples | {"train": examples["train"] - summary.pool.get("kept", 0)},
        labels=list(plan.task.labels) if plan.task else [],
        label_counts={name: split.labels for name, split in splits.items()},
        lengths={name: split.lengths for name, split in splits.items()},
        truncated={name: split.truncated for name, split in splits.items()},
        windowed={name: split.windowed for name, split in splits.items()},
        overlap={name: split.also_in_train for name, split in splits.items() if name != "train"},
        bad_rows=summary.leftovers.bad_count,
        parameters=plan.parameters,
        max_length=plan.task.tokenizer.max_length if plan.task else 0,
        steps=plan.steps,
        batch_size=job.train.batch_size,
        micro_batch=job.train.micro_batch or job.train.batch_size,
        workers=job.cluster.workers,
        warnings=warnings,
        pool=summary.pool,
        kind="training" if job.trains else job.kind,
        phases=[
            {"steps": len(steps)} | phase.model_dump(include={"max_length", "batch_size", "micro_batch"})
            for phase, steps in zip(job.train.phases, job.train.phase_steps(), strict=True)
        ],
        summary=plan.summary,
        memory=memory,
        example=example,
        gigabits_needed=traffic.gigabits_needed if traffic else None,
    )
