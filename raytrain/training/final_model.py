"""Writing the finished model as a plain Hugging Face folder."""

import hashlib
import json
from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Any

import torch

from raytrain.data.records import Record
from raytrain.inference.trained_model import write_trained_model
from raytrain.runs.layout import OUTCOMES, new_draft
from raytrain.runs.result import RESULT_FORMAT, FinalScores
from raytrain.storage.location import without_nan
from raytrain.tasks.core import capabilities
from raytrain.tasks.core.task import Scores, Task, outputs_of
from raytrain.training.run_spec import RunSpec


def save_final_model(
    run_spec: RunSpec, task: Task, weights: Mapping[str, torch.Tensor], steps: int, scores: dict[str, Scores]
) -> str:
    """Write the model to a draft folder, and return its path in the run. The driver renames it to `model/`."""
    name = new_draft()
    with (run_spec.run / name).writing() as folder:
        write_trained_model(run_spec.job, task, run_spec.model.fetch(), weights, steps, scores, folder)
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
