"""Putting what a run needs into the storage, where every node can read it."""

from typing import Any

from raytrain.distillation.teachers import stage_teacher
from raytrain.inference.saved_model import SavedModel
from raytrain.models import hub
from raytrain.pipeline import fingerprint as fingerprints
from raytrain.pipeline.plan import Plan
from raytrain.pipeline.stages import merge
from raytrain.pipeline.stages.text_plan import TextPlan
from raytrain.storage import locate
from raytrain.tasks.core.loading import upload_model
from raytrain.training.run_spec import RunSpec


def materialize(plan: Plan | TextPlan) -> tuple[RunSpec, dict[str, Any]]:
    """Also returns the hashes by which the run is known, with the commits of its models from the hub."""
    planned = plan.commits if isinstance(plan, Plan) else fingerprints.commits_for(plan.job)
    with hub.pinned(planned) as used:
        run_spec, inputs = _lay_in(plan)
    commits = planned if isinstance(plan, Plan) else used
    return run_spec, inputs | ({fingerprints.COMMITS: commits} if commits else {})


def _lay_in(plan: Plan | TextPlan) -> tuple[RunSpec, dict[str, Any]]:
    if isinstance(plan, TextPlan):
        return plan.lay_in()
    job, storage = plan.job, locate(plan.job.storage)
    if not job.trains:  # the driver does it alone
        source = SavedModel.find(job.model)
        inputs = fingerprints.inputs_of(plan, source.weights_digest(), None)
        inputs |= {"merged": merge.digests_of(job.merge)} if job.merge else {}
        return RunSpec(job, locate(source.folder), plan.data, storage / job.path), inputs
    drawn = plan.model_spec
    model, staged_weights = upload_model(
        job, drawn.config, drawn.task.tokenizer, storage, drawn.stack, drawn.as_encoder
    )
    teacher = stage_teacher(job, drawn.task, plan.teacher, plan.data, storage) if plan.teacher else None
    inputs = fingerprints.inputs_of(plan, staged_weights, teacher.weights if teacher else None)
    return RunSpec(job, model, plan.data, storage / job.path, teacher), inputs
