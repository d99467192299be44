"""What raytrain adds to a Hugging Face model folder."""

import json
from pathlib import Path
from typing import Any, Literal

from pydantic import Field, JsonValue

from raytrain.config.job import Job, Reading, Section
from raytrain.config.validation import validate
from raytrain.data.sources import suffix_of
from raytrain.errors import InputError

FORMAT_VERSION = 1
FILE = "raytrain.json"
ONNX_FILE = "model.onnx"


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
    onnx: Literal["int8", "fp32"] | None = None
    """Set in an export, whose `model.onnx` is what answers."""

    @classmethod
    def of(cls, job: Job) -> "Description":
        reading = Reading(**job.data.model_dump(include=set(Reading.model_fields)))
        suffix = suffix_of(job.data.train[0])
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
