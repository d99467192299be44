"""From the weights that a run has learnt to a plain Hugging Face folder."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from raytrain.config.job import Job
from raytrain.inference.batching import with_index
from raytrain.inference.card import model_card
from raytrain.inference.metadata import ModelMetadata
from raytrain.models.compact import as_they_were_trained
from raytrain.models.frozen import stored_dtype
from raytrain.models.hf import ADAPTER, save_model
from raytrain.models.lora import fold_adapters, save_adapter
from raytrain.models.mapped import on_disk
from raytrain.tasks.core import capabilities
from raytrain.tasks.core.loading import build_model
from raytrain.tasks.core.task import Scores, Task


def write_trained_model(
    job: Job,
    task: Task,
    start: Path,
    weights: Mapping[str, torch.Tensor],
    steps: int,
    scores: Mapping[str, Scores],
    folder: Path,
) -> None:
    """Write the model in `start` into `folder`, with `weights` in place of the parameters that the job trains."""
    # The model is built afresh, since the one in training may be sharded, compiled or in half precision.
    dtype = stored_dtype(start) if job.lora else torch.float32
    model = build_model(job, task, start, frozen=dtype)
    state = model.state_dict(keep_vars=True)
    for name, tensor in weights.items():
        state[name].data = tensor.detach().to("cpu", state[name].dtype)  # no copy, since they may be mapped from a file
    if job.lora:
        _save_and_fold_adapters(job, model, dtype, folder)
    save_model(model, folder)
    capabilities.save(with_index(task, model.eval()), folder, model.config)
    ModelMetadata.of(job).write(folder)
    (folder / "README.md").write_text(model_card(job, task, model.config, steps, scores), encoding="utf-8")


def _save_and_fold_adapters(job: Job, model: Any, dtype: torch.dtype, folder: Path) -> None:
    """peft could not put an adapter back on a model that has layers of raytrain's own, or only some of its base's."""
    assert job.lora
    if not (job.layers or hasattr(model, "own_head") or model.config.model_type == "encoder-decoder"):
        save_adapter(model, job.model, folder / ADAPTER)
    is_large = job.train.shard or job.lora.bits
    if job.lora.bits:
        for weight in as_they_were_trained(model, job.lora.bits):
            weight.data = on_disk(weight.data)
    fold_adapters(model, dtype, on_disk if is_large else torch.Tensor.detach)
