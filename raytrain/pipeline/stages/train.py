"""The stage that trains a model, on the workers that a launcher starts."""

import dataclasses
from typing import Any

from raytrain.config.data import RULES
from raytrain.config.job import Job
from raytrain.config.train import Train
from raytrain.data.preparation.corpus import PrepareOptions
from raytrain.data.preparation.labelled import prepare
from raytrain.distillation import teachers
from raytrain.errors import InputError
from raytrain.models import padding
from raytrain.pipeline import defaults
from raytrain.pipeline.data_warnings import data_warnings, differences_in_reading
from raytrain.pipeline.extension import warnings_about_wsd
from raytrain.pipeline.stages.base import Plan, StageContext, keys_in_sections
from raytrain.pipeline.stages.task_base import TaskStage, inputs_of, scoring_keys
from raytrain.pipeline.stages.task_plan import TaskPlan, plan_task
from raytrain.pipeline.stored_run import Inputs, run_folder
from raytrain.runs import repair
from raytrain.runs.layout import START
from raytrain.storage import Location, locate
from raytrain.tasks.core import capabilities
from raytrain.tasks.core.hooks import unused_hooks
from raytrain.tasks.core.warm_start import WarmStart
from raytrain.training.run_spec import RunSpec

# These say where something is. What is there is compared instead.
_COMPARED_BY_CONTENT = ["distill.teacher", "distill.unlabeled", "distill.reading"]


class TrainStage(TaskStage[Train]):
    """Trains a model for a task, with or without a teacher. The loop itself is in `training/loop.py`."""

    Options = Train

    def plan_model(self, job: Job, prepare_options: PrepareOptions, run: Location) -> TaskPlan:
        plan = plan_task(defaults.as_settled_in(run, job), prepare_options)
        job = plan.job
        task = plan.task
        warnings = plan.model_spec.warnings + data_warnings(job, plan.data.summary)
        warnings += unused_hooks(task, bool(job.distill))
        warnings += plan.warnings + warnings_about_wsd(job.train, plan.steps)
        if job.weights == "pretrained" and task.data_rules > 1:
            warnings += WarmStart.of(job, task, plan.model_spec.config).warnings()
        if job.data.rules == 1:
            warnings += _faults_of_the_first_rules(plan)
        return dataclasses.replace(plan, warnings=warnings)

    def materialize(self, plan: Plan) -> tuple[RunSpec, Inputs]:
        """The model and the teacher go into the storage, where every node can read them."""
        assert isinstance(plan, TaskPlan)
        job = self.job
        storage = locate(job.storage)
        model, weights = plan.model_spec.upload(job, storage)
        teacher = teachers.stage_teacher(job, plan.task, plan.teacher, plan.data, storage) if plan.teacher else None
        inputs = inputs_of(plan, weights, teacher.weights if teacher else None) | {START: model.name}
        if teachers.needs_a_reference(job, plan.task):
            teacher = teachers.reference_of(job, model, plan.data, storage)
        return RunSpec(job, model, plan.data, run_folder(job), teacher), inputs

    def fingerprint_keys(self) -> dict[str, Any]:
        sections = ["options", "config", "train", "lora", "distill"]
        return keys_in_sections(self.job, sections, but=_COMPARED_BY_CONTENT) | scoring_keys(self.job)

    def run(self, context: StageContext) -> None:
        teacher = context.run_spec.teacher
        if teacher and teacher.labelled:
            repair.discard_damaged_labels(teacher.labelled)
        context.train()

    def parents(self, run_spec: RunSpec, inputs: Inputs) -> dict[str, Any]:
        parents = super().parents(run_spec, inputs)
        distill = self.job.distill
        teacher = run_spec.teacher
        if distill and teacher:
            parents["teacher"] = {"source": distill.teacher, "weights": teacher.weights, "columns": teacher.columns}
        return parents


def _faults_of_the_first_rules(plan: TaskPlan) -> list[str]:
    """Return a warning for each thing that a run gets wrong under `data.rules: 1`.

    The data is prepared under the present rules too, and compared. A corpus is read alike under both.
    """
    job = plan.job
    task = plan.task
    faults = capabilities.faults_of_the_first_rules(task) + padding.faults_of_the_first_rules(
        task.head, task.tokenizer, plan.model_spec.config
    )
    if job.weights == "pretrained":
        faults += WarmStart.of(job, task, plan.model_spec.config).faults_of_the_first_rules()
    if not capabilities.trains_on_a_corpus(task):
        data = job.data.model_copy(update={"rules": RULES})
        present = dataclasses.replace(task, data_rules=RULES, label_counts={})
        try:
            now = prepare(data, present, locate(job.storage), teachers.distill_data_of(job, present)).summary
        except InputError as error:
            faults.append(f"A new run would refuse its data: {error}")
        else:
            faults += differences_in_reading(plan.data.summary, now)
    cure = "To start afresh without this fault, give the job another name."
    return [f"This run follows the first release's rules (data.rules: 1). {fault} {cure}" for fault in faults]
