"""What raytrain adds to a Hugging Face model folder."""

import json
from pathlib import Path
from typing import Any

from pydantic import Field, JsonValue

from raytrain.config.job import Job, Reading, Section
from raytrain.config.validation import validate
from raytrain.errors import InputError
from raytrain.tasks.base import Scores

FORMAT_VERSION = 1
FILE = "raytrain.json"


class Description(Section):
    """How to use the model as it was trained."""

    format_version: int = FORMAT_VERSION
    task: str
    options: dict[str, JsonValue] = Field(default_factory=dict)
    max_length: int | None = None
    reading: Reading = Reading()
    """How the training files were read."""
    suffix: str | None = None
    """Their extension."""

    @classmethod
    def of(cls, job: Job) -> "Description":
        reading = Reading(**job.data.model_dump(include=set(Reading.model_fields)))
        suffix = Path(job.data.train[0].lower().removesuffix(".gz")).suffix
        return cls(task=job.task, options=job.options, max_length=job.data.max_length, reading=reading, suffix=suffix)

    def write(self, folder: Path) -> None:
        (folder / FILE).write_text(self.model_dump_json(indent=2) + "\n", encoding="utf-8")


def describe(folder: Path, config: Any) -> Description:
    """The stored description or, for a model trained elsewhere, what its config implies."""
    if (file := folder / FILE).is_file():
        try:
            stored = json.loads(file.read_bytes())
        except ValueError as error:
            raise InputError(f"{file} is not valid JSON: {error}") from None
        if isinstance(stored, dict) and stored.get("format_version") != FORMAT_VERSION:
            raise InputError(f"{file} was written by a newer raytrain. Upgrade to load it.")
        return validate(Description, stored, str(file))
    architecture = (config.architectures or [""])[0]
    if architecture.endswith("ForSequenceClassification"):
        several = config.problem_type == "multi_label_classification"
        return Description(
            task="multi_label" if several else "classification" if config.num_labels > 1 else "regression"
        )
    tasks = {"ForTokenClassification": "ner", "ForMaskedLM": "mlm", "ForCausalLM": "clm", "LMHeadModel": "clm"}
    for ending, task in tasks.items():
        if architecture.endswith(ending):
            return Description(task=task)
    raise InputError(f"{folder} has no head for any task that raytrain knows. Train one with `raytrain run`.")


def model_card(job: Job, labels: tuple[str, ...], steps: int, scores: dict[str, Scores]) -> str:
    start = f"`{Path(job.model).name if job.model.startswith('/') else job.model}`"
    lines = [
        "---\nlibrary_name: transformers\ntags: [raytrain]\n---\n",
        f"# {job.name}\n",
        f"A model for the `{job.task}` task, trained with raytrain for {steps:,} steps from "
        f"{start if job.weights == 'pretrained' else f'random weights in the architecture of {start}'}. "
        f"It reads {job.data.max_length} tokens at a time"
        + (f" and has {len(labels):,} labels, which `config.json` lists.\n" if labels else ".\n"),
        f"Batch size {job.train.batch_size}, peak learning rate {job.train.lr:g}, seed {job.train.seed}.\n",
    ]
    if scores:
        lines.append("| Split | Metric | Score |\n| --- | --- | --- |")
        lines += [f"| {split} | {k} | {v:.4f} |" for split, found in scores.items() for k, v in found.metrics.items()]
        lines.append("\nThese scores hold for data like the training data. Nothing else was measured.")
    return "\n".join(lines) + "\n"
