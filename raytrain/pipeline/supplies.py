"""Putting what a run needs into the storage, where every node can read it."""

from typing import Any

from raytrain.inference.trained import Trained
from raytrain.pipeline import identity, merging
from raytrain.pipeline.plan import Plan
from raytrain.pipeline.teachers import stage_teacher
from raytrain.pipeline.texts import TextPlan
from raytrain.storage import locate
from raytrain.tasks import hub
from raytrain.tasks.blueprint import stage
from raytrain.training.workload import Workload


def lay_in(plan: Plan | TextPlan) -> tuple[Workload, dict[str, Any]]:
    """Also returns the hashes by which the run is known, with the commits of its models from the hub."""
    planned = plan.commits if isinstance(plan, Plan) else identity.commits_for(plan.job)
    with hub.pinned(planned) as used:
        workload, inputs = _lay_in(plan)
    commits = planned if isinstance(plan, Plan) else used
    return workload, inputs | ({identity.COMMITS: commits} if commits else {})


def _lay_in(plan: Plan | TextPlan) -> tuple[Workload, dict[str, Any]]:
    if isinstance(plan, TextPlan):
        return plan.lay_in()
    job, storage = plan.job, locate(plan.job.storage)
    if not job.trains:  # the driver does it alone
        source = Trained.find(job.model)
        inputs = identity.inputs_of(plan, source.weights_digest(), None)
        inputs |= {"merged": merging.digests_of(job.merge)} if job.merge else {}
        return Workload(job, locate(source.folder), plan.data, storage / job.path), inputs
    drawn = plan.blueprint
    model, staged_weights = stage(job, drawn.config, drawn.task.tokenizer, storage, drawn.stack, drawn.grafted)
    teacher = stage_teacher(job, drawn.task, plan.teacher, plan.data, storage) if plan.teacher else None
    inputs = identity.inputs_of(plan, staged_weights, teacher.weights if teacher else None)
    return Workload(job, model, plan.data, storage / job.path, teacher), inputs
