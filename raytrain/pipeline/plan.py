"""Planning and materializing a job of any kind, with each name for a model held to one revision."""

import dataclasses

from raytrain.config.job import Job
from raytrain.data.io.formats import check_formats
from raytrain.data.preparation.corpus import PrepareOptions
from raytrain.models import pins
from raytrain.pipeline.stages.base import Plan, stage_for
from raytrain.pipeline.stages.task_plan import TaskPlan
from raytrain.pipeline.stored_run import Inputs, commits_for, run_folder
from raytrain.pipeline.working_dir import refuse_temporary_storage
from raytrain.runs.layout import COMMITS
from raytrain.runs.tracking.callback import check_trackers
from raytrain.storage import Location
from raytrain.training.run_spec import RunSpec


def plan_for(job: Job, prepare_options: PrepareOptions = PrepareOptions(), run: Location | None = None) -> Plan:
    """Settle all that needs no cluster: a job's data, its defaults and its mistakes.

    `run` is the job's folder, if that is not the usual one. A run that is already there keeps its defaults.
    """
    refuse_temporary_storage(job)
    check_formats(job.data)
    check_trackers(job.trackers)
    run = run or run_folder(job)
    with pins.pinned(commits_for(job, run)) as commits:
        plan = stage_for(job).plan(prepare_options, run)
        summary = stage_for(plan.job).check()
    return dataclasses.replace(plan, summary=summary, commits=commits)


def make_plan(job: Job, prepare_options: PrepareOptions = PrepareOptions(), run: Location | None = None) -> TaskPlan:
    """Do what `plan_for` does, for a job that is known to have a task."""
    plan = plan_for(job, prepare_options, run)
    assert isinstance(plan, TaskPlan)
    return plan


def materialize(plan: Plan) -> tuple[RunSpec, Inputs]:
    """Put what a run needs where its workers can read it, and return that with the hashes by which the run is known."""
    with pins.pinned(plan.commits):
        run_spec, inputs = stage_for(plan.job).materialize(plan)
    if plan.commits:
        inputs = inputs | {COMMITS: plan.commits}
    return run_spec, inputs
