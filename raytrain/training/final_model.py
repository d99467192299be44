"""Writing the finished model as a plain Hugging Face folder."""

import hashlib
import json
from collections import Counter
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import torch

from raytrain.data.records import Record
from raytrain.inference.card import model_card
from raytrain.inference.metadata import ModelMetadata
from raytrain.models.frozen import stored_dtype
from raytrain.models.hf import save_model
from raytrain.models.lora import fold_adapters
from raytrain.runs.layout import OUTCOMES, new_draft
from raytrain.runs.result import RESULT_FORMAT, FinalScores
from raytrain.storage.location import without_nan
from raytrain.tasks.core import capabilities
from raytrain.tasks.core.loading import build_model
from raytrain.tasks.core.task import Scores, Task, outputs_of
from raytrain.training.run_spec import RunSpec


def save_final_model(
    run_spec: RunSpec, task: Task, weights: Mapping[str, torch.Tensor], steps: int, scores: dict[str, Scores]
) -> str:
    """Write the model to a draft folder, and return its path in the run. The driver renames it to `model/`."""
    # The model is built afresh, since the one in training may be sharded, compiled or in half precision.
    start = run_spec.model.fetch()
    dtype = stored_dtype(start) if run_spec.job.lora else torch.float32
    model = build_model(run_spec.job, task, start, frozen=dtype)
    state = model.state_dict()
    for name, tensor in weights.items():
        state[name].copy_(tensor.detach())
    if run_spec.job.lora:
        fold_adapters(model, dtype)
    name = new_draft()
    with (run_spec.run / name).writing() as folder:
        save_model(model, folder)
        capabilities.save(task, folder, model.config)
        ModelMetadata.of(run_spec.job).write(folder)
        Path(folder, "README.md").write_text(model_card(run_spec.job, task, steps, scores), encoding="utf-8")
    return name


def leave_outcomes(
    run_spec: RunSpec, draft: str, task: Task, outcomes: Mapping[str, list[Any]], judged: Iterable[Record] = ()
) -> None:
    """Write each split's outcomes beside the draft of the model, so that `compare` can rescore them with no model.

    `judged` are the records that the outcomes belong to, if those are not the run's own.
    """
    job = run_spec.job
    for split, found in outcomes.items():
        records = hashlib.sha256()
        for record in judged or run_spec.data.open()[split].records():
            records.update(record.to_json().encode())
        stored = {
            "format_version": RESULT_FORMAT,
            "task": job.task,
            "options": job.options,
            "outputs": outputs_of(task),
        }
        stored |= {"records": records.hexdigest(), "outcomes": without_nan(found)}
        (run_spec.run / f"{draft}-{OUTCOMES}" / f"{split}.json").write(json.dumps(stored).encode())


def reported(scores: Mapping[str, Scores], outcomes: Mapping[str, list[Any]], task: Task) -> FinalScores:
    """Return the scores of each split, as `result.json` holds them."""
    confusions = {
        split: Counter(capabilities.confusions(task, found)).most_common() for split, found in outcomes.items()
    }
    return FinalScores(
        confusions={split: [[*pair, count] for pair, count in found] for split, found in confusions.items() if found},
        scale=capabilities.scale(task),
        lower_is_better=[name for name in task.metrics if name in task.lower_is_better],
        metrics={split: found.metrics for split, found in scores.items()},
        per_label={split: found.per_label for split, found in scores.items() if found.per_label},
        scoring=task.properties.scoring,
    )
