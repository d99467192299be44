"""A merge, which the driver does alone."""

import functools
from collections.abc import Callable
from typing import Any

import torch

from raytrain.config.job import Job, Merge
from raytrain.data.io.reading import in_chunks
from raytrain.data.io.sources import find_sources
from raytrain.data.labelled.encoding import EVALUATION_CHUNK
from raytrain.data.records import Record
from raytrain.errors import InputError
from raytrain.inference.batching import BATCH_SIZE, outcomes_for
from raytrain.inference.card import model_card
from raytrain.inference.saved_model import SavedModel
from raytrain.merging import source_data, statistics
from raytrain.merging.accumulator import MergeAccumulator
from raytrain.merging.compatibility import check_compatible, check_same_base
from raytrain.models.hf import save_model
from raytrain.models.spec import ModelSpec
from raytrain.pipeline.stages.base import at_work, finish
from raytrain.runs.layout import new_draft
from raytrain.runs.writer import RunWriter
from raytrain.storage import Location, locate
from raytrain.storage.location import file_digest
from raytrain.tasks.core.task import Task
from raytrain.training.final_model import leave_outcomes, reported
from raytrain.training.run_spec import RunSpec


def fitted_to_its_models(job: Job) -> tuple[Job, ModelSpec]:
    """The result is used as the first model is."""
    assert job.merge
    models = [SavedModel.find(name) for name in job.merge.models]
    check_compatible(models)
    find_sources([file for file in (*job.merge.statistics, *job.merge.dev) if file])
    first = models[0]
    statistics.refuse_unsuitable(job.merge.method, first.task)
    job = job.model_copy(update={"task": first.description.task, "options": first.description.options})
    return job, ModelSpec(first.config, first.task, first.skeleton().num_parameters(), [])


def digests_of(merge: Merge) -> list[dict[str, Any]]:
    def of(file: str | None) -> list[str]:
        return [file_digest(source.path) for source in find_sources([file] if file else [])]

    return [
        {"weights": SavedModel.find(name).weights_digest(), "statistics": of(measured), "dev": of(dev)}
        for name, measured, dev in merge.sources
    ]


def merge_here(run_spec: RunSpec, run_writer: RunWriter, stopping: Callable[[], bool]) -> None:
    job, merge, storage = run_spec.job, run_spec.job.merge, locate(run_spec.job.storage)
    assert merge and job.train.metric
    torch.set_num_threads(job.cluster.threads or torch.get_num_threads())
    doing = functools.partial(at_work, run_writer, stopping, "merging")
    first, device = SavedModel.find(job.model), "cuda" if job.cluster.gpus and torch.cuda.is_available() else "cpu"
    merged, blend, devs, rows = first.torch_module("cpu"), MergeAccumulator(merge), [], []
    for name, measured, dev in merge.sources:
        source = SavedModel.find(name)
        module = source.torch_module(device)
        embeddings = (each.get_input_embeddings().weight.detach().cpu() for each in (merged, module))
        check_same_base((first.name, name), *embeddings)
        devs.append(_dev_records(source, dev, storage, run_writer.callback.warn))
        before = _outcomes(source.task, module, devs[-1], doing(f"scoring model {len(devs)}"))
        rows.append({"model": name, "metric": job.train.metric, "before": _score(source.task, before, job)})
        found = _statistics(merge, source, module, measured, storage, doing(f"measuring model {len(devs)}"))
        blend.add(module.cpu(), found)
    blend.write_into(merged)

    task, pooled = first.task, []
    for row, records in zip(rows, devs, strict=True):
        pooled += (after := _outcomes(task, merged.to(device), records, doing("scoring the merge")))
        row["after"] = _score(task, after, job)
    outcomes = {"dev": pooled} if pooled else {}
    scores, draft = {split: task.score(found) for split, found in outcomes.items()}, new_draft()
    with (run_spec.run / draft).writing() as folder:
        save_model(merged, folder)
        task.save(folder, merged.config)
        first.description.model_copy(update={"onnx": None}).write(folder)
        (folder / "README.md").write_text(model_card(job, task, 0, scores), encoding="utf-8")
    leave_outcomes(run_spec, draft, task, outcomes, [record for records in devs for record in records])
    finish(run_writer, draft, sources=rows, scores=reported(scores, outcomes, task))


def _statistics(
    merge: Merge, source: SavedModel, module: Any, file: str | None, storage: Location, between: Callable[[], None]
) -> statistics.Tensors:
    if merge.method == "average":
        return {}
    if file:
        return statistics.from_file(find_sources([file])[0].path, file, merge.method, source)
    advice = "Run `raytrain statistics` where the data is, and name its file in merge.statistics."
    sample = source_data.own_sample(source, merge.examples, storage, advice)
    return statistics.measure(merge.method, source.task, module, sample, between)


def _dev_records(source: SavedModel, file: str | None, storage: Location, warn: Callable[[str], None]) -> list[Record]:
    try:
        return source_data.dev_records(source, file, storage)
    except InputError as error:
        if file:
            raise
        warn(f"The merge is not scored for {source.name}, and may have ruined it. {error} See merge.dev.")
        return []


def _outcomes(task: Task, module: Any, records: list[Record], between: Callable[[], None]) -> list[Any]:
    chunks = map(task.encode, in_chunks(records, *EVALUATION_CHUNK))
    found = [outcome for items in chunks for outcome in outcomes_for(task, module, items, BATCH_SIZE, between)]
    return found and task.settle(found)


def _score(task: Task, outcomes: list[Any], job: Job) -> float | None:
    return task.score(outcomes).metrics[str(job.train.metric)] if outcomes else None
