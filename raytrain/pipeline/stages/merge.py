"""The merge stage, which combines the weights of several models into one. The arithmetic is in `merging/`."""

import dataclasses
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from raytrain.config.job import Job
from raytrain.config.stage_sections import Merge
from raytrain.data.io.reading import in_chunks
from raytrain.data.io.sources import find_sources
from raytrain.data.preparation.corpus import PrepareOptions
from raytrain.data.preparation.encoding import EVALUATION_CHUNK
from raytrain.data.prepared import Prepared
from raytrain.data.records import Record
from raytrain.errors import InputError
from raytrain.inference.batching import BATCH_SIZE, outcomes_for
from raytrain.inference.card import model_card
from raytrain.inference.metadata import ModelMetadata
from raytrain.inference.saved_model import SavedModel
from raytrain.merging import source_data, statistics
from raytrain.merging.accumulator import MergeAccumulator
from raytrain.merging.compatibility import check_compatible, check_same_base
from raytrain.models.hf import MEMBERS, save_model
from raytrain.pipeline.stages.base import Plan, StageContext, StageResult
from raytrain.pipeline.stages.task_base import TaskStage
from raytrain.pipeline.stages.task_plan import TaskPlan, metric_of
from raytrain.pipeline.stored_run import Inputs
from raytrain.storage import Location, locate
from raytrain.storage.location import file_digest
from raytrain.tasks.core import capabilities
from raytrain.tasks.core.loading import ModelSpec
from raytrain.tasks.core.task import Task
from raytrain.training.final_model import leave_outcomes, reported
from raytrain.training.run_spec import RunSpec

HEADS = "heads"
"""With `merge.heads: keep`, this subfolder has the merged encoder under the head of each model but the first."""


@dataclass(frozen=True, kw_only=True)
class MergePlan(TaskPlan):
    """The plan of a merge, which has no data of its own. It is scored on the dev data of its models."""

    @property
    def has_dev(self) -> bool:
        return True


class MergeStage(TaskStage[Merge]):
    """Merges models, and scores the result on each one's dev data. The result is used as the first model is."""

    Options = Merge
    state = "merging"

    def plan_model(self, job: Job, prepare_options: PrepareOptions, run: Location) -> TaskPlan:
        models = [SavedModel.find(name) for name in self.options.models]
        check_compatible(models, keep_heads=self.options.heads == "keep")
        find_sources([path for _, path in job.named_files()])
        first = models[0]
        for model in models:
            model.refuse_an_ensemble()
            statistics.refuse_unsuitable(self.options.method, model.task)
        job = job.model_copy(update={"task": first.metadata.task, "options": first.metadata.options})
        model_spec = ModelSpec(first.config, first.task, first.meta_model().num_parameters(), [])
        job = job.with_values("train", metric=metric_of(job, first.task))
        return MergePlan(job=job, model_spec=model_spec, data=Prepared.empty(locate(job.storage), {}))

    def output_metadata(self) -> ModelMetadata:
        return SavedModel.find(self.job.model).metadata

    def materialize(self, plan: Plan) -> tuple[RunSpec, Inputs]:
        run_spec, inputs = super().materialize(plan)
        merged = [
            {
                "weights": SavedModel.find(source.model).weights_digest(),
                "statistics": _file_digests(source.statistics),
                "dev": _file_digests(source.dev),
            }
            for source in self.options.sources
        ]
        return run_spec, inputs | {"merged": merged}

    def fingerprint_keys(self) -> dict[str, Any]:
        keys = super().fingerprint_keys()
        keys.pop("data.rules", None)  # each model's data is read by that model's own rules
        return keys

    def changed_inputs(self, before: Job, old: Inputs, new: Inputs) -> list[str]:
        if old["merged"] != new["merged"]:
            return ["the models to merge, or the files for them, are not the same"]
        return super().changed_inputs(before, old, new)

    def run(self, context: StageContext) -> StageResult:
        job = self.job
        torch.set_num_threads(job.cluster.threads or torch.get_num_threads())
        device = "cuda" if job.cluster.gpus and torch.cuda.is_available() else "cpu"
        models = [SavedModel.find(source.model) for source in self.options.sources]
        first = models[0]
        keeps_heads = self.options.heads == "keep"
        accumulator = MergeAccumulator(self.options)
        base = _embeddings(first.torch_module("cpu"))

        dev_sets, rows = [], []
        for number, (source, model) in enumerate(zip(self.options.sources, models, strict=True), 1):
            module = model.torch_module(device)
            records = self._dev_records(model, source.dev, context)
            dev_sets.append(records)
            context.progress(f"scoring model {number}")
            metric = model.task.metrics[0] if type(model.task) is not type(first.task) else str(job.train.metric)
            before = _score(model.task, _outcomes(model.task, module, records, context), metric)
            rows.append({"model": source.model, "metric": metric, "before": before})
            if self.options.method != "ensemble":
                check_same_base((first.name, source.model), base, _embeddings(module))
                context.progress(f"measuring model {number}")
                measured = self._statistics(model, module, source.statistics, context)
                accumulator.add(module.cpu(), measured)

        with context.writing_output() as folder:
            pooled, scored_records = [], []
            merged = self._write(models, accumulator, folder, device)
            for number, (row, records) in enumerate(zip(rows, dev_sets, strict=True)):
                context.progress("scoring the merge")
                has_its_own = keeps_heads and number > 0
                task = models[number].task if has_its_own else first.task
                if has_its_own:
                    own = folder / HEADS / str(number + 1)
                    merged = self._write(models[number:], accumulator, own, device)
                after = _outcomes(task, merged, records, context)
                row["after"] = _score(task, after, str(row["metric"]))
                if not has_its_own:
                    pooled += after
                    scored_records += records
            outcomes = {"dev": pooled} if pooled else {}
            scores = {split: first.task.score(found) for split, found in outcomes.items()}
            (folder / "README.md").write_text(model_card(job, first.task, first.config, 0, scores), encoding="utf-8")
        leave_outcomes(context.run_spec, context.draft, first.task, outcomes, scored_records)
        return StageResult(scores=reported(scores, outcomes, first.task), fields={"sources": rows})

    def _write(self, models: list[SavedModel], accumulator: MergeAccumulator, folder: Path, device: str) -> Any:
        """Write the merge as a model that is used as the first of these is, and return its module."""
        first = models[0]
        folder.mkdir(parents=True, exist_ok=True)
        if self.options.method == "ensemble":
            for number, model in enumerate(models, 1):
                plain = dataclasses.replace(model, metadata=model.metadata.model_copy(update={"onnx": None}))
                plain.copy_to(folder / MEMBERS / str(number) if number > 1 else folder)
            return SavedModel.open(folder, self.job.path).module(device)
        merged = first.torch_module("cpu")
        accumulator.write_into(merged)
        save_model(merged, folder)
        capabilities.save(first.task, folder, merged.config)
        first.metadata.model_copy(update={"onnx": None}).write(folder)
        return merged.to(device)

    def parents(self, run_spec: RunSpec, inputs: Inputs) -> dict[str, Any]:
        merged = zip(self.options.models, inputs["merged"], strict=True)
        return {"models": [{"source": name} | digests for name, digests in merged]}

    def _dev_records(self, model: SavedModel, file: str | None, context: StageContext) -> list[Record]:
        try:
            return source_data.dev_records(model, file, locate(self.job.storage))
        except InputError as error:
            if file:
                raise
            context.warn(f"The merge is not scored for {model.name}, and may have ruined it. {error} See merge.dev.")
            return []

    def _statistics(
        self, model: SavedModel, module: Any, file: str | None, context: StageContext
    ) -> statistics.Tensors:
        method = self.options.method
        if method == "average":
            return {}
        if file:
            return statistics.from_file(find_sources([file])[0].path, file, method, model)
        advice = "Run `raytrain statistics` where the data is, and name its file in merge.statistics."
        sample = source_data.training_sample(model, self.options.examples, locate(self.job.storage), advice)
        return statistics.measure(method, model.task, module, sample, context.progress)


def _score(task: Task, outcomes: list[Any], metric: str) -> float | None:
    return task.score(outcomes).metrics[metric] if outcomes else None


def _file_digests(path: str | None) -> list[str]:
    return [file_digest(source.path) for source in find_sources([path])] if path else []


def _embeddings(module: Any) -> torch.Tensor:
    return module.get_input_embeddings().weight.detach().cpu()


def _outcomes(task: Task, module: Any, records: list[Record], context: StageContext) -> list[Any]:
    outcomes = []
    for chunk in in_chunks(records, *EVALUATION_CHUNK):
        outcomes += outcomes_for(task, module, task.encode(chunk), BATCH_SIZE, context.progress)
    return capabilities.settle(task, outcomes) if outcomes else []
