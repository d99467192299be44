"""The export stage, which converts a model to ONNX, and keeps it only if it scores nearly as well on dev."""

import copy
import dataclasses
import os
from pathlib import Path
from typing import Any

import torch

from raytrain.config.data import RULES
from raytrain.config.job import Job
from raytrain.config.stage_sections import Export
from raytrain.data.preparation.corpus import PrepareOptions
from raytrain.data.shards import Shards
from raytrain.errors import ExportError, InputError
from raytrain.inference.card import model_card
from raytrain.inference.metadata import ONNX_FILE
from raytrain.inference.saved_model import SavedModel
from raytrain.pipeline.benchmark import BenchmarkedModel, teacher_of
from raytrain.pipeline.stages.base import StageContext, StageResult
from raytrain.pipeline.stages.task_base import TaskStage
from raytrain.pipeline.stages.task_plan import TaskPlan, plan_task
from raytrain.storage import Location
from raytrain.storage.local import scratch_folder
from raytrain.storage.location import digest
from raytrain.tasks import task_class
from raytrain.tasks.core import capabilities
from raytrain.tasks.core.loading import random_model
from raytrain.tasks.core.task import Scores, Task, is_exportable, is_variant_of
from raytrain.training.final_model import leave_outcomes, reported

MAX_PARAMETERS = 500_000_000  # an ONNX file holds 2 GB, and the model passes through one in float32
KNOWN_TO_CONVERT = frozenset(
    {"bert", "distilbert", "roberta", "xlm-roberta", "deberta-v2", "modernbert", "gpt2", "llama", "qwen2", "t5", "bart"}
)
"""The model types whose exports are tested. Any other is tried out when its job is checked."""
_INSTEAD = "It can be served as it is, on PyTorch."
_converted: set[str] = set()
"""A hash of each config and task that this process has tried out, and found to convert."""


class ExportStage(TaskStage[Export]):
    """Adds `model.onnx` to a copy of a model, and compares its score, size and speed with those of its parents."""

    Options = Export
    state = "exporting"

    def plan_model(self, job: Job, prepare_options: PrepareOptions, run: Location) -> TaskPlan:
        plan = plan_task(_fitted_to_its_model(job), prepare_options)
        return dataclasses.replace(plan, warnings=[])  # they are about training

    def run(self, context: StageContext) -> StageResult:
        job = self.job
        data = context.run_spec.data.open()
        torch.set_num_threads(job.cluster.threads or torch.get_num_threads())
        source = context.open_model()
        with context.writing_output() as folder:
            context.progress("converting to ONNX")
            if not _write_export(source, folder, self.options.int8):
                context.warn(f"ONNX Runtime cannot fuse {source.config.model_type}'s attention, so it is slower.")
            # An export of an export is judged against the original weights, which it still has.
            source = dataclasses.replace(source, metadata=source.metadata.model_copy(update={"onnx": None}))
            original = BenchmarkedModel.of(source)
            exported = BenchmarkedModel.of(SavedModel.open(folder, job.path))

            context.progress("scoring")
            outcomes = {"dev": exported.outcomes(data["dev"], context.progress)}
            before = original.score(data["dev"], context.progress)
            self._refuse_a_drop(source.task, before, exported.task.score(outcomes["dev"]))
            if "test" in data:
                outcomes["test"] = exported.outcomes(data["test"], context.progress)
            scores = {split: exported.task.score(found) for split, found in outcomes.items()}

            teacher = teacher_of(source.provenance(), source.task, context.warn)
            parents = {"teacher": teacher, "student": original} if teacher else {"original": original}
            comparison = self._compare(parents | {"export": exported}, scores, data, context)
            card = model_card(job, source.task, source.config, 0, scores, onnx=True)
            (folder / "README.md").write_text(card, encoding="utf-8")
        leave_outcomes(context.run_spec, context.draft, source.task, outcomes)
        return StageResult(scores=reported(scores, outcomes, source.task), fields={"comparison": comparison})

    def _refuse_a_drop(self, task: Task, before: Scores, after: Scores) -> None:
        metric = str(self.job.train.metric)
        was = before.metrics[metric]
        now = after.metrics[metric]
        drop = round(now - was if metric in task.lower_is_better else was - now, 9)
        if not drop <= self.options.max_drop:  # NaN is refused too
            advice = " Set export.int8: false to keep float32." if self.options.int8 else ""
            raise ExportError(
                f"The export is refused: dev {metric} is {was:.4f} before it and {now:.4f} after, and export.max_drop "
                f"is {self.options.max_drop:g}.{advice}"
            )

    def _compare(
        self,
        models: dict[str, BenchmarkedModel],
        export_scores: dict[str, Scores],
        data: dict[str, Shards],
        context: StageContext,
    ) -> dict[str, dict[str, Any]]:
        """Return each model's score, size and speed on test or, if there is none, on dev."""
        metric = str(self.job.train.metric)
        split = "test" if "test" in data else "dev"
        comparison = {}
        for role, model in models.items():
            context.progress(f"measuring the {role}")
            scores = export_scores[split] if role == "export" else model.score(data[split], context.progress)
            row = {"metric": metric, "split": split, "score": scores.metrics[metric]}
            comparison[role] = row | model.costs(data[split], context.progress)
        return comparison


def _fitted_to_its_model(job: Job) -> Job:
    """Return the job with its model's own task, options and length, or refuse a model that cannot be exported."""
    source = SavedModel.find(job.model)
    task = source.task
    metadata = source.metadata
    if not is_variant_of(task, task_class(job.task)):
        raise InputError(f"export.model: {job.model} is a model for {metadata.task}, not for {job.task}.")
    if not is_exportable(task):
        raise InputError(f"This {source.config.model_type} model for {metadata.task} cannot be exported. {_INSTEAD}")
    if not (job.data.dev or job.data.split.dev):
        raise InputError("An export is judged on dev data. Set data.dev or data.split.dev.")
    if capabilities.sample(task, job.data) != capabilities.sample(task, metadata.reading):
        raise InputError(f"export.model: one of {job.model} and this job takes pairs of texts, and the other does not.")
    if source.meta_model().num_parameters() > MAX_PARAMETERS:
        raise InputError(f"{job.model} is too large to export: the limit is {MAX_PARAMETERS:,} parameters.")
    _refuse_what_will_not_convert(source)
    job = job.with_values(
        "data", max_length=task.tokenizer.max_length, rules=min(task.data_rules, job.data.rules or RULES)
    )
    return job.model_copy(update={"task": metadata.task, "options": metadata.options})


def _refuse_what_will_not_convert(source: SavedModel) -> None:
    """Try a conversion with random weights, since those of an earlier stage may be hours away."""
    config = source.config
    if config.model_type == "longformer":  # a trace of it takes minutes, and holds for one length only
        raise InputError(f"A longformer model cannot be exported: its sliding attention does not convert. {_INSTEAD}")
    key = digest([config.to_json_string(), source.metadata.task])
    if config.model_type in KNOWN_TO_CONVERT or key in _converted:
        return
    with torch.random.fork_rng([]), scratch_folder() as folder:
        torch.manual_seed(0)
        model = random_model(source.task, copy.deepcopy(config), attn_implementation="eager").eval()
        try:
            # An untrained model's outputs say little about the text, so a smaller difference counts.
            _convert(source, model, folder / ONNX_FILE, int8=False, tolerance=1e-4)
        except ExportError as error:
            raise InputError(f"{str(error).rstrip('.')}. {_INSTEAD}") from None
    _converted.add(key)


def _write_export(source: SavedModel, folder: Path, int8: bool) -> int:
    """Write the model with its ONNX file, and return how many attention layers were fused."""
    source.copy_to(folder)
    source.metadata.model_copy(update={"onnx": "int8" if int8 else "fp32"}).write(folder)
    return _convert(source, source.torch_module("cpu", attn_implementation="eager"), folder / ONNX_FILE, int8=int8)


def _convert(source: SavedModel, model: Any, file: Path, **settings: Any) -> int:
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # or ONNX Runtime reports to its maker, from its import on
    from raytrain.inference.onnx.convert import convert

    return convert(source.task, model, source.metadata.reading, file, **settings)
