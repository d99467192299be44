"""What the stages share that make a model for a task: training, an export and a merge."""

import copy
import dataclasses
from abc import abstractmethod
from pathlib import Path
from typing import Any

from raytrain.config.data import RULES
from raytrain.config.job import Job
from raytrain.data.preparation.corpus import PrepareOptions
from raytrain.inference.metadata import ModelMetadata
from raytrain.inference.saved_model import SavedModel
from raytrain.models.hf import make_config, meta_model
from raytrain.pipeline import defaults
from raytrain.pipeline.stages.base import OptionsT, Plan, Stage
from raytrain.pipeline.stages.task_plan import TaskPlan
from raytrain.pipeline.stored_run import DEFAULTS, INPUTS_FORMAT, Inputs, rules_for, run_folder
from raytrain.runs.layout import COMMITS
from raytrain.storage import Location, locate
from raytrain.tasks.core.knowledge import knowledge_of
from raytrain.tasks.core.loading import head_changes
from raytrain.training.run_spec import RunSpec


class TaskStage(Stage[OptionsT]):
    """A stage whose output is a model for a task, which can be scored, and so swept."""

    def plan(self, prepare_options: PrepareOptions, run: Location) -> TaskPlan:
        job = self.job.with_values("data", rules=rules_for(self.job, run))
        plan = self.plan_model(job, prepare_options, run)
        return dataclasses.replace(plan, left_open=defaults.left_open(self.job))

    @abstractmethod
    def plan_model(self, job: Job, prepare_options: PrepareOptions, run: Location) -> TaskPlan:
        """Do the rest of `plan` for `job`, which is this stage's with `data.rules` settled."""

    def write_stand_in(self, plan: Plan, folder: Path) -> None:
        """A plan reads only a model's config, tokenizer, knowledge and metadata."""
        assert isinstance(plan, TaskPlan)
        start = plan.model_spec.config
        config = make_config(**(start.to_dict() | head_changes(plan.task, start)))
        config.architectures = [type(meta_model(plan.task.head, copy.deepcopy(config))).__name__]
        config.save_pretrained(folder)
        plan.task.tokenizer.save(folder)
        if knowledge := knowledge_of(plan.task):
            knowledge.save(folder)
        self.output_metadata().write(folder)

    def output_metadata(self) -> ModelMetadata:
        """Return what the stage's model will say of its task and of how to read its data."""
        return ModelMetadata.of(self.job)

    def materialize(self, plan: Plan) -> tuple[RunSpec, Inputs]:
        """The driver does the work alone, so the model can stay where the driver found it."""
        assert isinstance(plan, TaskPlan)
        source = SavedModel.find(self.job.model)
        inputs = inputs_of(plan, source.weights_digest(), teacher=None)
        return RunSpec(self.job, locate(source.folder), plan.data, run_folder(self.job)), inputs

    def fingerprint_keys(self) -> dict[str, Any]:
        return super().fingerprint_keys() | scoring_keys(self.job)

    def changed_inputs(self, before: Job, old: Inputs, new: Inputs) -> list[str]:
        now = self.job
        differences = []
        if old.get("terms") != new.get("terms"):
            differences.append("data.terms has changed")
        if old.get("knowledge") != new.get("knowledge"):
            differences.append("the dictionary or the graph has changed")
        if before.distill and now.distill and old["teacher"] != new["teacher"]:
            differences.append(f"the teacher {now.distill.teacher} is not the model that taught it")
        if any(old[key] != new[key] for key in ("weights", "architecture", "parameters")):
            differences.append(_changed_model(before, now, old, new))
        elif before.data.max_length == now.data.max_length:  # or the data differs for a reason already given
            differences += _changed_splits(old, new)
            if old["labels"] != new["labels"] and not differences:
                differences.append("the labels have other names")
        return differences

    def parents(self, run_spec: RunSpec, inputs: Inputs) -> dict[str, Any]:
        return {"model": {"source": self.job.model, "weights": inputs["weights"]}}


def inputs_of(plan: TaskPlan, weights: str | None, teacher: str | None) -> Inputs:
    """Return the inputs of a planned job, given the hashes of its starting weights and of its teacher's."""
    summary = plan.data.summary
    knowledge = knowledge_of(plan.task)
    inputs = {
        "format_version": INPUTS_FORMAT,
        "data": {name: split.content for name, split in summary.splits.items()},
        "records": {name: split.records for name, split in summary.splits.items()},
        "labels": sorted(summary.label_counts),
        "terms": summary.terms,
        "weights": weights,
        "teacher": teacher,
        "architecture": plan.model_spec.config.model_type,
        "parameters": plan.model_spec.parameters,
        DEFAULTS: plan.left_open,
    }
    return inputs | {"knowledge": knowledge.digest} if knowledge else inputs


def scoring_keys(job: Job) -> dict[str, Any]:
    """Return the keys that decide how a model's data is read and scored. The first release had no `data.rules`."""
    rules = {"data.rules": RULES} if job.data.rules == RULES else {}
    return rules | {"data.max_length": job.data.max_length, "train.metric": job.train.metric}


def _changed_model(before: Job, now: Job, old: Inputs, new: Inputs) -> str:
    if before.model != now.model:
        return f"model was {before.model} and is now {now.model}"
    if now.model in new.get(COMMITS, {}) and COMMITS not in old:
        return f"model {now.model} has changed (name the commit that the run began with, as {now.model}@COMMIT)"
    return f"model {now.model} has changed"


def _changed_splits(old: Inputs, new: Inputs) -> list[str]:
    differences = []
    for name in old["data"] | new["data"]:
        if old["data"].get(name) != new["data"].get(name):
            then = old["records"].get(name, 0)
            now = new["records"].get(name, 0)
            how = f"{then:,} records then, {now:,} now" if then != now else "other texts, labels or tokens"
            differences.append(f"the {name} data has changed ({how})")
    return differences
