"""An export: a model converted to ONNX, and kept only if it scores nearly as well on dev."""

import copy
import dataclasses
import functools
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from raytrain.config.data import RULES
from raytrain.config.job import Job
from raytrain.errors import ExportError, InputError
from raytrain.inference.card import model_card
from raytrain.inference.metadata import ONNX_FILE
from raytrain.inference.saved_model import SavedModel
from raytrain.models.spec import random_model
from raytrain.pipeline.benchmark import BenchmarkedModel, teacher_of
from raytrain.pipeline.stages.base import at_work, finish
from raytrain.runs.layout import new_draft
from raytrain.runs.writer import RunWriter
from raytrain.storage.local import scratch_folder
from raytrain.storage.location import digest
from raytrain.tasks import task_class
from raytrain.tasks.core.task import Scores, Task
from raytrain.training.final_model import leave_outcomes, reported
from raytrain.training.run_spec import RunSpec

MAX_PARAMETERS = 500_000_000  # an ONNX file holds 2 GB, and the model passes through one in float32
KNOWN_TO_CONVERT = frozenset(
    {"bert", "distilbert", "roberta", "xlm-roberta", "deberta-v2", "modernbert", "gpt2", "llama", "qwen2", "t5", "bart"}
)
"""The model types whose exports are tested. Any other is tried out when its job is checked."""
_INSTEAD = "It can be served as it is, on PyTorch."
_tried: set[str] = set()


def fitted_to_its_model(job: Job) -> Job:
    """The model is exported as it was trained, whatever the job says of lengths and options."""
    source = SavedModel.find(job.model)
    task, description = source.task, source.description
    if not task.is_kin_to(task_class(job.task)):
        raise InputError(f"export.model: {job.model} is a model for {description.task}, not for {job.task}.")
    if not task.exportable:
        raise InputError(f"This {source.config.model_type} model for {description.task} cannot be exported. {_INSTEAD}")
    if not (job.data.dev or job.data.split.dev):
        raise InputError("An export is judged on dev data. Set data.dev or data.split.dev.")
    if task.sample(job.data) != task.sample(description.reading):
        raise InputError(f"export.model: one of {job.model} and this job takes pairs of texts, and the other does not.")
    if source.skeleton().num_parameters() > MAX_PARAMETERS:
        raise InputError(f"{job.model} is too large to export: the limit is {MAX_PARAMETERS:,} parameters.")
    _refuse_what_will_not_convert(source)
    job = job.with_values("data", max_length=task.tokenizer.max_length, rules=min(task.rules, job.data.rules or RULES))
    return job.model_copy(update={"task": description.task, "options": description.options})


def _refuse_what_will_not_convert(source: SavedModel) -> None:
    """With random weights, since those of an earlier stage may be hours away."""
    config, task = source.config, source.task
    if config.model_type == "longformer":  # a trace of it takes minutes, and holds for one length only
        raise InputError(f"A longformer model cannot be exported: its sliding attention does not convert. {_INSTEAD}")
    key = digest([config.to_json_string(), source.description.task])
    if config.model_type in KNOWN_TO_CONVERT or key in _tried:
        return
    with torch.random.fork_rng([]), scratch_folder() as folder:
        torch.manual_seed(0)
        model = random_model(task, copy.deepcopy(config), attn_implementation="eager").eval()
        try:
            # An untrained model's outputs say little about the text, so a smaller difference counts.
            _convert(source, model, folder / ONNX_FILE, int8=False, tolerance=1e-4)
        except ExportError as error:
            raise InputError(f"{str(error).rstrip('.')}. {_INSTEAD}") from None
    _tried.add(key)


def export_here(run_spec: RunSpec, run_writer: RunWriter, stopping: Callable[[], bool]) -> None:
    job, data = run_spec.job, run_spec.data.open()
    assert job.export and job.train.metric
    torch.set_num_threads(job.cluster.threads or torch.get_num_threads())
    metric, shown = job.train.metric, "test" if "test" in data else "dev"

    doing = functools.partial(at_work, run_writer, stopping, "exporting")
    draft, source = new_draft(), SavedModel.open(run_spec.model.fetch(), job.model)
    with (run_spec.run / draft).writing() as folder:
        doing("converting to ONNX")
        fused = _write_export(source, folder, job.export.int8)
        if not fused:
            run_writer.callback.warn(
                f"ONNX Runtime cannot fuse {source.config.model_type}'s attention, so it is slower."
            )
        # An export of an export is judged against the original weights, which it still has.
        source = dataclasses.replace(source, description=source.description.model_copy(update={"onnx": None}))
        before, after = BenchmarkedModel.of(source), BenchmarkedModel.of(SavedModel.open(folder, job.path))
        outcomes = {"dev": after.outcomes(data["dev"], doing("scoring"))}
        _refuse_a_drop(job, source.task, before.score(data["dev"], doing("scoring")), after.task.score(outcomes["dev"]))
        if "test" in data:
            outcomes["test"] = after.outcomes(data["test"], doing("scoring"))
        scores = {split: after.task.score(found) for split, found in outcomes.items()}

        teacher = teacher_of(source.provenance(), source.task, run_writer.callback.warn)
        entrants = ({"teacher": teacher, "student": before} if teacher else {"original": before}) | {"export": after}
        comparison = {}
        for role, entrant in entrants.items():
            between = doing(f"measuring the {role}")
            found = scores[shown] if entrant is after else entrant.score(data[shown], between)
            row = {"metric": metric, "split": shown, "score": found.metrics[metric]}
            comparison[role] = row | entrant.costs(data[shown], between)
        (folder / "README.md").write_text(model_card(job, source.task, 0, scores), encoding="utf-8")
    leave_outcomes(run_spec, draft, source.task, outcomes)
    finish(run_writer, draft, comparison=comparison, scores=reported(scores, outcomes, source.task))


def _write_export(source: SavedModel, folder: Path, int8: bool) -> int:
    source.copy_to(folder)
    source.description.model_copy(update={"onnx": "int8" if int8 else "fp32"}).write(folder)
    return _convert(source, source.torch_module("cpu", attn_implementation="eager"), folder / ONNX_FILE, int8=int8)


def _convert(source: SavedModel, model: Any, file: Path, **settings: Any) -> int:
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # or ONNX Runtime reports to its maker, from its import on
    from raytrain.inference.onnx.convert import convert

    return convert(source.task, model, source.description.reading, file, **settings)


def _refuse_a_drop(job: Job, task: Task, before: Scores, after: Scores) -> None:
    metric = job.train.metric
    assert job.export and metric
    was, now = before.metrics[metric], after.metrics[metric]
    drop = round((was - now) * (-1 if metric in task.lower_is_better else 1), 9)
    if not drop <= job.export.max_drop:  # NaN is refused too
        raise ExportError(
            f"The export is refused: dev {metric} is {was:.4f} before it and {now:.4f} after, and export.max_drop is "
            f"{job.export.max_drop:g}.{' Set export.int8: false to keep float32.' * job.export.int8}"
        )
