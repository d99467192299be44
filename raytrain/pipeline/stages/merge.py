"""The merge stage, which combines the weights of several models into one. The arithmetic is in `merging/`."""

from dataclasses import dataclass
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
from raytrain.models.hf import save_model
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
        check_compatible(models)
        find_sources([path for _, path in job.named_files()])
        first = models[0]
        statistics.refuse_unsuitable(self.options.method, first.task)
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
        first = SavedModel.find(job.model)
        task = first.task
        merged = first.torch_module("cpu")
        accumulator = MergeAccumulator(self.options)

        dev_sets, rows = [], []
        for number, source in enumerate(self.options.sources, 1):
            model = SavedModel.find(source.model)
            module = model.torch_module(device)
            check_same_base((first.name, source.model), _embeddings(merged), _embeddings(module))
            records = self._dev_records(model, source.dev, context)
            dev_sets.append(records)
            context.progress(f"scoring model {number}")
            before = self._score(model.task, _outcomes(model.task, module, records, context))
            rows.append({"model": source.model, "metric": job.train.metric, "before": before})
            context.progress(f"measuring model {number}")
            measured = self._statistics(model, module, source.statistics, context)
            accumulator.add(module.cpu(), measured)
        accumulator.write_into(merged)

        pooled = []
        for row, records in zip(rows, dev_sets, strict=True):
            context.progress("scoring the merge")
            after = _outcomes(task, merged.to(device), records, context)
            row["after"] = self._score(task, after)
            pooled += after
        outcomes = {"dev": pooled} if pooled else {}
        scores = {split: task.score(found) for split, found in outcomes.items()}

        with context.writing_output() as folder:
            save_model(merged, folder)
            capabilities.save(task, folder, merged.config)
            first.metadata.model_copy(update={"onnx": None}).write(folder)
            (folder / "README.md").write_text(model_card(job, task, 0, scores), encoding="utf-8")
        scored_records = [record for records in dev_sets for record in records]
        leave_outcomes(context.run_spec, context.draft, task, outcomes, scored_records)
        return StageResult(scores=reported(scores, outcomes, task), fields={"sources": rows})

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

    def _score(self, task: Task, outcomes: list[Any]) -> float | None:
        return task.score(outcomes).metrics[str(self.job.train.metric)] if outcomes else None


def _file_digests(path: str | None) -> list[str]:
    return [file_digest(source.path) for source in find_sources([path])] if path else []


def _embeddings(module: Any) -> torch.Tensor:
    return module.get_input_embeddings().weight.detach().cpu()


def _outcomes(task: Task, module: Any, records: list[Record], context: StageContext) -> list[Any]:
    outcomes = []
    for chunk in in_chunks(records, *EVALUATION_CHUNK):
        outcomes += outcomes_for(task, module, task.encode(chunk), BATCH_SIZE, context.progress)
    return capabilities.settle(task, outcomes) if outcomes else []
