"""What `raytrain check` finds."""

import dataclasses
from dataclasses import dataclass, field
from pathlib import Path

from raytrain.config.job import Job
from raytrain.data.corpus.prepare import PrepareOptions
from raytrain.pipeline.multi_stage import plans_of
from raytrain.pipeline.plan import Plan, plan_for
from raytrain.pipeline.stages.text_plan import TextPlan
from raytrain.pipeline.working_dir import upload_warnings


@dataclass(frozen=True)
class Check:
    name: str
    task: str
    examples: dict[str, int]
    """Records in train, dev and test."""
    labels: list[str]
    label_counts: dict[str, dict[str, int]]
    """By split, then by label."""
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
    """Or export, merge, vocabulary or corpus."""
    phases: list[dict[str, int]] = field(default_factory=list)
    """The `steps`, `max_length`, `batch_size` and `micro_batch` of each."""
    stages: dict[str, "Check"] = field(default_factory=dict)
    """Each stage's check, if the job has stages. The other fields are then the first stage's."""


def check_jobs(jobs: Job | list[Job], prepare_options: PrepareOptions = PrepareOptions()) -> Check:
    if isinstance(jobs, Job):
        return _check(plan_for(jobs, prepare_options))
    stages = {str(plan.job.stage): _check(plan) for plan, _ in plans_of(jobs, prepare_options)}
    return dataclasses.replace(next(iter(stages.values())), stages=stages)


def _check(plan: Plan | TextPlan) -> Check:
    job, summary = plan.job, plan.data.summary
    splits, model = summary.splits, plan if isinstance(plan, Plan) else None
    examples = {name: splits[name].records if name in splits else 0 for name in ("train", "dev", "test")}
    return Check(
        name=job.path,
        task=job.task,
        examples=examples | {"train": examples["train"] - summary.pool.get("kept", 0)},
        labels=list(model.model_spec.task.labels) if model else [],
        label_counts={name: split.labels for name, split in splits.items()},
        lengths={name: split.lengths for name, split in splits.items()},
        truncated={name: split.truncated for name, split in splits.items()},
        windowed={name: split.windowed for name, split in splits.items()},
        overlap={name: split.also_in_train for name, split in splits.items() if name != "train"},
        bad_rows=summary.leftovers.bad_count,
        parameters=model.model_spec.parameters if model else 0,
        max_length=model.model_spec.task.tokenizer.max_length if model else 0,
        steps=model.steps if model else 0,
        batch_size=job.train.batch_size,
        micro_batch=job.train.micro_batch or job.train.batch_size,
        workers=job.cluster.workers,
        warnings=plan.warnings + upload_warnings(list(plan.data.files), Path.cwd()),
        pool=summary.pool,
        kind=job.chore or "training",
        phases=[
            {"steps": len(steps)} | phase.model_dump(include={"max_length", "batch_size", "micro_batch"})
            for phase, steps in zip(job.train.phases, job.train.phase_steps(), strict=True)
        ],
    )
