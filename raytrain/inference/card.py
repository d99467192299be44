"""The model card, which is the `README.md` of a finished model."""

import re
from collections.abc import Mapping
from pathlib import PurePosixPath
from typing import Any

from raytrain.config.job import Job
from raytrain.config.paths import names_a_checkpoint
from raytrain.inference.card_code import example_for
from raytrain.models.architectures import OWN_TYPES
from raytrain.tasks.core.task import Scores, Task, outputs_of

_MARKUP = re.compile(r"[^\w .,+=()/@'-]|(?<![^\W_])_|_(?![^\W_])")
"""Markdown or HTML might act on these characters. An underscore inside a word is harmless."""
_MODEL_LABELLED = " Its training data was model-labelled, in whole or in part."


def model_card(job: Job, task: Task, config: Any, steps: int, scores: Mapping[str, Scores], onnx: bool = False) -> str:
    labels = task.labels if outputs_of(task) else ()
    has_labels = f" and has {len(labels):,} labels" if labels else ""
    lines = [
        "---\nlibrary_name: transformers\ntags: [raytrain]\n---\n",
        f"# {_escape(job.path)}\n",
        f"A model for the {_as_code(job.task)} task. It reads {task.tokenizer.max_length} tokens at a time"
        f"{has_labels}.\n",
        _origin(job, steps) + (_MODEL_LABELLED if job.data.is_model_labelled("train") else "") + "\n",
        "`provenance.json` has the hashes of its parents and its data, the whole job, and the library versions.\n",
    ]
    if scores:
        lines.append("| Split | Metric | Score |\n| --- | --- | --- |")
        for split, found in scores.items():
            lines += [f"| {split} | {_escape(metric)} | {value:.4f} |" for metric, value in found.metrics.items()]
        lines.append("\nThese scores hold for data like the training data. Nothing else was measured.")
    return "\n".join(lines).rstrip() + "\n\n" + _usage(job, task, config.model_type, onnx)


def _usage(job: Job, task: Task, model_type: str, onnx: bool) -> str:
    start = "## Use\n\nWith raytrain, run `raytrain predict FOLDER FILE`, or open the folder with `raytrain.load`."
    example = None if job.merge and job.merge.method == "ensemble" else example_for(task, job.data)
    if example is None:
        return f"{start} This card has no code that gives the same answers with transformers alone.\n"
    if model_type in OWN_TYPES:
        example = f"import raytrain.models.architectures.{model_type}  # tells transformers of this type\n{example}"
    same = "the answers of `model.safetensors`" if onnx else "the same answers"
    return (
        f"{start} With transformers alone, this gives {same}, for any text that does not spell one of the "
        f"tokenizer's special tokens.\n\n```python\n{example}```\n"
    )


def _origin(job: Job, steps: int) -> str:
    start = _short_name(job.model)
    if job.section:
        return job.section.describe_origin(_short_name)
    if job.layers:
        start = f"layers {', '.join(map(str, job.layers))} of {start}"
    if job.weights == "random":
        start = f"random weights in the architecture of {start}"
    if job.distill:
        start += f", with {_short_name(job.distill.teacher)} as its teacher"
    if job.lora:
        start += f", through LoRA adapters of rank {job.lora.rank} that are folded in"
    if job.train.phases:
        return f"Trained with raytrain for {steps:,} steps in {len(job.train.phases)} phases from {start}."
    return (
        f"Trained with raytrain for {steps:,} steps from {start}. "
        f"Batch size {job.train.batch_size}, peak learning rate {job.train.lr:g}, seed {job.train.seed}."
    )


def _short_name(model: str) -> str:
    """Return a hub name whole, and a folder's own name or its run's without the path that leads to it."""
    if not (model.startswith("/") or "://" in model):
        return _as_code(model)
    path = PurePosixPath(model)
    if names_a_checkpoint(model):
        return _as_code("/".join(path.parts[-3:]))
    return _as_code(path.parent.name if path.name == "model" else path.name)


def _as_code(name: str) -> str:
    """Put a name in backticks, unless it has a character that could end them."""
    return f"`{name}`" if re.fullmatch(r"[\w .,+=()/@:~-]+", name) else _escape(name)


def _escape(text: str) -> str:
    """Escape a user's words so that they show as they are and stay on their line."""
    shown = "".join(each if each.isprintable() else ascii(each)[1:-1] for each in text)
    return _MARKUP.sub(lambda sign: f"&#{ord(sign[0])};", shown)
