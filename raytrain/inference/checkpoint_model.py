"""A checkpoint as a model. It holds only the weights that learn, and its run's record supplies the rest."""

import os
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file

from raytrain.config.job import Job
from raytrain.config.loading import parse_job
from raytrain.config.validation import some
from raytrain.errors import InputError
from raytrain.inference.trained_model import write_trained_model
from raytrain.models import pins
from raytrain.runs import layout, manifest
from raytrain.storage import Location, locate
from raytrain.storage.cache import cached
from raytrain.storage.location import digest, node_cache
from raytrain.tasks.core.knowledge import knowledge_of
from raytrain.tasks.core.loading import open_task, resolve_model


def model_of_checkpoint(checkpoint: Location) -> Path:
    """Return a local folder with the checkpoint's model. It is cached, and so outlasts the checkpoint."""
    checkpoint = locate(checkpoint.path.resolve()) if checkpoint.path else checkpoint
    run = checkpoint.parent.parent
    stored, inputs = (run / layout.JOB).read(), (run / layout.INPUTS).read_json()
    if stored is None or inputs is None:
        raise InputError(f"A checkpoint is a model only in its run's folder, and {run} has no {layout.JOB}.")
    job = parse_job(stored.decode(errors="replace"), str(run / layout.JOB))
    job = job.with_values("data", rules=job.data.rules or 1)

    def build(folder: Path) -> None:
        _refuse_if_absent(checkpoint)
        with checkpoint.reading() as files, torch.random.fork_rng([]):
            try:
                manifest.verify(files)
            except manifest.Damaged as reason:
                raise InputError(f"The checkpoint {checkpoint} cannot be used: {reason}.") from None
            start = _starting_model(job, inputs, checkpoint)
            task = open_task(job, start).with_labels(dict.fromkeys(inputs["labels"], 1))
            weights = load_file(files / "weights.safetensors")
            write_trained_model(job, task, start, weights, manifest.step_of(checkpoint.name), {}, folder)
        if provenance := (run / layout.PROVENANCE).read():
            (folder / layout.PROVENANCE).write_bytes(provenance)

    return cached(_cache_for(job, run), "checkpoints", digest(str(checkpoint)), build).fetch()


def _refuse_if_absent(checkpoint: Location) -> None:
    folders = manifest.list_checkpoints(checkpoint.parent)
    if checkpoint.name not in folders:
        kept = some([name for name, whole in folders.items() if whole]) or "none"
        raise InputError(
            f"There is no checkpoint {checkpoint}. The run has {kept}. It removes the older ones (checkpoint.keep)."
        )


def _cache_for(job: Job, run: Location) -> Location:
    """Return the run's storage, which every node sees. A run that was moved, or is a colleague's, gets this node's."""
    storage = locate(job.storage)
    if not storage.path:
        return storage if str(run).startswith(f"{storage}/") else locate(node_cache())
    is_ours = run.path and run.path.is_relative_to(storage.path.resolve()) and os.access(storage.path, os.W_OK)
    return storage if is_ours else locate(node_cache())


def _starting_model(job: Job, inputs: dict[str, Any], checkpoint: Location) -> Path:
    """Return the folder that the run's workers started from. If the cache no longer has it, it is made again."""
    storage = _cache_for(job, checkpoint.parent.parent)
    kept = storage / ".cache" / "models" / inputs.get(layout.START, "unknown")
    if (kept / "config.json").is_file():
        return kept.fetch()
    try:
        with pins.pinned(inputs.get(layout.COMMITS, {})):
            spec = resolve_model(job)
            start, weights = spec.upload(job, storage)
        knowledge = knowledge_of(spec.task)
        if weights != inputs["weights"] or (knowledge and knowledge.digest != inputs["knowledge"]):
            raise InputError("It has changed since.")
    except InputError as error:
        raise InputError(f"{checkpoint} needs {job.model}, the model that its run began with. {error}") from None
    return start.fetch()
