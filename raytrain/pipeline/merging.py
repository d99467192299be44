"""A merge, which the driver does alone."""

import functools
from collections.abc import Callable
from typing import Any

import torch

from raytrain.config.job import Job, Merge
from raytrain.data.encoding import EVALUATION_CHUNK
from raytrain.data.reading import in_chunks
from raytrain.data.records import Record
from raytrain.data.sources import find_sources
from raytrain.errors import InputError
from raytrain.inference.card import model_card
from raytrain.inference.running import BATCH_SIZE, outcomes_for
from raytrain.inference.trained import Trained
from raytrain.merging import origins, statistics
from raytrain.merging.blending import Blend
from raytrain.merging.fitting import refuse_misfits, refuse_strangers
from raytrain.pipeline.chores import at_work, finish
from raytrain.pipeline.statistics import own_sample
from raytrain.storage import Location, locate
from raytrain.storage.layout import new_draft
from raytrain.storage.location import file_digest
from raytrain.tasks.base import Task
from raytrain.tasks.blueprint import Blueprint
from raytrain.tasks.pretrained import save_model
from raytrain.training.export import leave_outcomes, reported
from raytrain.training.journal import Journal
from raytrain.training.workload import Workload


def fitted_to_its_models(job: Job) -> tuple[Job, Blueprint]:
    """The result is used as the first model is."""
    assert job.merge
    models = [Trained.find(name) for name in job.merge.models]
    refuse_misfits(models)
    find_sources([file for file in (*job.merge.statistics, *job.merge.dev) if file])
    first = models[0]
    statistics.refuse_unsuitable(job.merge.method, first.task)
    job = job.model_copy(update={"task": first.description.task, "options": first.description.options})
    return job, Blueprint(first.config, first.task, first.skeleton().num_parameters(), [])


def digests_of(merge: Merge) -> list[dict[str, Any]]:
    def of(file: str | None) -> list[str]:
        return [file_digest(source.path) for source in find_sources([file] if file else [])]

    return [
        {"weights": Trained.find(name).weights_digest(), "statistics": of(measured), "dev": of(dev)}
        for name, measured, dev in merge.sources
    ]


def merge_here(workload: Workload, journal: Journal, stopping: Callable[[], bool]) -> None:
    job, merge, storage = workload.job, workload.job.merge, locate(workload.job.storage)
    assert merge and job.train.metric
    torch.set_num_threads(job.cluster.threads or torch.get_num_threads())
    doing = functools.partial(at_work, journal, stopping, "merging")
    first, device = Trained.find(job.model), "cuda" if job.cluster.gpus and torch.cuda.is_available() else "cpu"
    merged, blend, devs, rows = first.torch_module("cpu"), Blend(merge), [], []
    for name, measured, dev in merge.sources:
        source = Trained.find(name)
        module = source.torch_module(device)
        embeddings = (each.get_input_embeddings().weight.detach().cpu() for each in (merged, module))
        refuse_strangers((first.name, name), *embeddings)
        devs.append(_dev_records(source, dev, storage, journal.watcher.warn))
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
    with (workload.run / draft).writing() as folder:
        save_model(merged, folder)
        task.save(folder, merged.config)
        first.description.model_copy(update={"onnx": None}).write(folder)
        (folder / "README.md").write_text(model_card(job, task, 0, scores), encoding="utf-8")
    leave_outcomes(workload, draft, task, outcomes, [record for records in devs for record in records])
    finish(journal, draft, sources=rows, **reported(scores, outcomes, task))


def _statistics(
    merge: Merge, source: Trained, module: Any, file: str | None, storage: Location, between: Callable[[], None]
) -> statistics.Tensors:
    if merge.method == "average":
        return {}
    if file:
        return statistics.from_file(find_sources([file])[0].path, file, merge.method, source)
    advice = "Run `raytrain statistics` where the data is, and name its file in merge.statistics."
    sample = own_sample(source, merge.examples, storage, advice)
    return statistics.measure(merge.method, source.task, module, sample, between)


def _dev_records(source: Trained, file: str | None, storage: Location, warn: Callable[[str], None]) -> list[Record]:
    try:
        return origins.dev_records(source, file, storage)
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
