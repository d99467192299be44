"""The model card."""

import re
from collections.abc import Mapping
from pathlib import PurePosixPath

from raytrain.config.job import Job
from raytrain.inference.usage import example_for
from raytrain.tasks.core.task import Scores, Task, outputs_of

_MARKUP = re.compile(r"[^\w .,+=()/@'-]|(?<![^\W_])_|_(?![^\W_])")
"""All that Markdown or HTML might act on. An underscore inside a word is only that."""


def model_card(job: Job, task: Task, steps: int, scores: Mapping[str, Scores]) -> str:
    labels = task.labels if outputs_of(task) else ()
    lines = [
        "---\nlibrary_name: transformers\ntags: [raytrain]\n---\n",
        f"# {_text(job.path)}\n",
        f"A model for the {_name(job.task)} task. It reads {task.tokenizer.max_length} tokens at a time"
        + (f" and has {len(labels):,} labels.\n" if labels else ".\n"),
        _origin(job, steps) + "\n",
        "`provenance.json` has the hashes of its parents and its data, the whole job, and the library versions.\n",
    ]
    if scores:
        lines.append("| Split | Metric | Score |\n| --- | --- | --- |")
        lines += [
            f"| {split} | {_text(k)} | {v:.4f} |" for split, found in scores.items() for k, v in found.metrics.items()
        ]
        lines.append("\nThese scores hold for data like the training data. Nothing else was measured.")
    return "\n".join(lines).rstrip() + "\n\n" + _usage(job, task)


def _usage(job: Job, task: Task) -> str:
    start = "## Use\n\nWith raytrain, run `raytrain predict FOLDER FILE`, or open the folder with `raytrain.load`."
    if (example := example_for(task, job.data)) is None:
        return f"{start} This card has no code that gives the same answers with transformers alone.\n"
    same = "the answers of `model.safetensors`" if job.export else "the same answers"
    return (
        f"{start} With transformers alone, this gives {same}, for any text that does not spell one of the "
        f"tokenizer's special tokens.\n\n```python\n{example}```\n"
    )


def _origin(job: Job, steps: int) -> str:
    start = _short(job.model)
    if job.export:
        return (
            f"`model.onnx` is {start} in {'int8' if job.export.int8 else 'float32'} for ONNX Runtime, and the scores "
            "are its own. `model.safetensors` is the original."
        )
    if job.merge:
        return f"A merge of {', '.join(map(_short, job.merge.models))} by the {job.merge.method} method."
    if job.layers:
        start = f"layers {', '.join(map(str, job.layers))} of {start}"
    if job.weights == "random":
        start = f"random weights in the architecture of {start}"
    teacher = f", with {_short(job.distill.teacher)} as its teacher" if job.distill else ""
    teacher += f", through LoRA adapters of rank {job.lora.rank} that are folded in" if job.lora else ""
    if job.train.phases:
        return f"Trained with raytrain for {steps:,} steps in {len(job.train.phases)} phases from {start}{teacher}."
    return (
        f"Trained with raytrain for {steps:,} steps from {start}{teacher}. "
        f"Batch size {job.train.batch_size}, peak learning rate {job.train.lr:g}, seed {job.train.seed}."
    )


def _short(model: str) -> str:
    """A hub name whole, and a folder by its own name or its run's."""
    if not (model.startswith("/") or "://" in model):
        return _name(model)
    path = PurePosixPath(model)
    return _name(path.parent.name if path.name == "model" else path.name)


def _name(name: str) -> str:
    """As code, if it cannot end that."""
    return f"`{name}`" if re.fullmatch(r"[\w .,+=()/@:~-]+", name) else _text(name)


def _text(text: str) -> str:
    """A user's words, which show as they are and stay on their line. A control character is spelt out."""
    shown = "".join(each if each.isprintable() else ascii(each)[1:-1] for each in text)
    return _MARKUP.sub(lambda sign: f"&#{ord(sign[0])};", shown)
