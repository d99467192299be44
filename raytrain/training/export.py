"""Writing the finished model as a plain Hugging Face folder."""

import uuid
from collections.abc import Mapping
from pathlib import Path

import torch
from safetensors import SafetensorError

from raytrain.errors import StorageError
from raytrain.inference.folder import Description, model_card
from raytrain.tasks.base import Scores, Task
from raytrain.tasks.blueprint import build_model
from raytrain.training.journal import DRAFTS
from raytrain.training.workload import Workload


def export(
    workload: Workload, task: Task, weights: Mapping[str, torch.Tensor], steps: int, scores: dict[str, Scores]
) -> str:
    """Write to a folder of this worker's own and return its path in the run. The driver makes it `model/`."""
    # A model of its own: the one in training may be sharded, compiled or in half precision.
    model = build_model(workload.job, task, workload.model.fetch())
    with torch.no_grad():
        for name, tensor in weights.items():
            model.get_parameter(name).copy_(tensor)
    name = f"{DRAFTS}/{uuid.uuid4().hex[:8]}"
    with (workload.run / name).writing() as folder:
        try:
            model.save_pretrained(folder)
        except SafetensorError as error:
            raise StorageError(f"Cannot write {folder}: {error}") from error
        task.tokenizer.save(folder)
        Description.of(workload.job).write(folder)
        Path(folder, "README.md").write_text(model_card(workload.job, task.labels, steps, scores), encoding="utf-8")
    return name
