"""From the weights that a run has learnt to a plain Hugging Face folder."""

from collections.abc import Mapping
from pathlib import Path

import torch

from raytrain.config.job import Job
from raytrain.inference.batching import with_index
from raytrain.inference.card import model_card
from raytrain.inference.metadata import ModelMetadata
from raytrain.models.frozen import stored_dtype
from raytrain.models.hf import save_model
from raytrain.models.lora import fold_adapters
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
    state = model.state_dict()
    for name, tensor in weights.items():
        state[name].copy_(tensor.detach())
    if job.lora:
        fold_adapters(model, dtype)
    save_model(model, folder)
    capabilities.save(with_index(task, model.eval()), folder, model.config)
    ModelMetadata.of(job).write(folder)
    (folder / "README.md").write_text(model_card(job, task, model.config, steps, scores), encoding="utf-8")
