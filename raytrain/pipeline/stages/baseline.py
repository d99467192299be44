"""The baseline stage, which scores a shallow classifier on a job's own splits so that `compare` can show it."""

import dataclasses
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Literal

import numpy as np

from raytrain.config.stage_kinds import StageSection
from raytrain.data.preparation.corpus import PrepareOptions
from raytrain.data.preparation.labelled import records_of
from raytrain.data.records import Record
from raytrain.errors import InputError
from raytrain.pipeline.stages.base import Plan, Stage, StageContext, StageResult
from raytrain.pipeline.stored_run import INPUTS_FORMAT, Inputs, run_folder
from raytrain.storage import Location, locate
from raytrain.training.run_spec import RunSpec

if TYPE_CHECKING:
    from raytrain.tasks.core.task import Task

MAX_RECORDS = 500_000


class Baseline(StageSection):
    """The `baseline` section. The stage keeps the job's `model`, but reads none of its weights."""

    job_keys = ("task", "model", "data")
    not_inherited = ("lora", "distill")

    method: Literal["tfidf", "fasttext"] = "tfidf"


class BaselineStage(Stage[Baseline]):
    """Leaves scores and the outcome of each record, and no model."""

    Options = Baseline

    def plan(self, prepare_options: PrepareOptions, run: Location) -> Plan:
        from raytrain.pipeline.stages.task_plan import plan_task

        if self.job.task.lower() not in ("classification", "multi_label", "regression"):
            raise InputError("A baseline is for the tasks classification, multi_label and regression.")
        plan = plan_task(self.job, prepare_options)
        splits = plan.data.summary.splits
        if len(splits) == 1:
            raise InputError("A baseline needs dev or test data to be scored on. See data.split.")
        if splits["train"].records > MAX_RECORDS:
            raise InputError(f"A baseline takes up to {MAX_RECORDS:,} training records. Set data.limit.")
        return dataclasses.replace(plan, warnings=[])

    def materialize(self, plan: Plan) -> tuple[RunSpec, Inputs]:
        """A split's hash covers only the tokens that the model reads, so the files' hashes count too."""
        splits = [split.content for split in plan.data.summary.splits.values()]
        inputs = {"format_version": INPUTS_FORMAT, "kind": "baseline"}
        inputs |= {"contents": {"data": [splits, sorted(plan.data.files.values())]}}
        return RunSpec(self.job, locate(self.job.storage), plan.data, run_folder(self.job)), inputs

    def fingerprint_keys(self) -> dict[str, Any]:
        return super().fingerprint_keys() | {"train.seed": self.job.train.seed}

    def parents(self, run_spec: RunSpec, inputs: Inputs) -> dict[str, Any]:
        return {}

    def run(self, context: StageContext) -> StageResult:
        from raytrain.tasks.core.loading import resolve_model
        from raytrain.training.final_model import leave_outcomes, reported

        context.progress("fitting")
        data = context.run_spec.data
        task = resolve_model(self.job).task.with_labels(data.summary.label_counts)
        held_out = {name: list(shards.records()) for name, shards in data.open().items() if name != "train"}
        outputs = iter(self._outputs(task, [record for each in held_out.values() for record in each], context))
        outcomes = {
            split: [task.judge(item, [next(outputs)] * len(item.examples)) for item in task.encode(records)]
            for split, records in held_out.items()
        }
        scores = {split: task.score(found) for split, found in outcomes.items()}
        leave_outcomes(context.run_spec, context.draft, task, outcomes)
        return StageResult(f"the {self.options.method} baseline", scores=reported(scores, outcomes, task))

    def _outputs(self, task: "Task", judged: Sequence[Record], context: StageContext) -> np.ndarray:
        from torch.nn import functional

        from raytrain.models import shallow

        train = list(records_of(self.job.data, task, ["train"]))
        texts, others = ([f"{each.text} {each.pair or ''}" for each in records] for records in (train, judged))
        if task.labels:
            answers = np.array([np.isin(task.labels, task.labels_in(record)) for record in train])
        else:
            answers = np.array([[record.answer] for record in train], dtype=float)
        if self.options.method == "tfidf":
            return shallow.tf_idf(texts, answers, others, balanced=bool(self.job.options.get("class_weights")))
        losses: dict[str, shallow.RowLosses] = {
            "classification": functional.cross_entropy,
            "multi_label": functional.binary_cross_entropy_with_logits,
            "regression": functional.mse_loss,
        }
        loss = losses[self.job.task.lower()]
        return shallow.fasttext(texts, answers, others, loss, self.job.train.seed, context.progress)
