"""`raytrain.json`, the file that raytrain adds to a Hugging Face model folder."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal

from pydantic import Field, JsonValue

from raytrain.config.data import RULES, ReadOptions
from raytrain.config.job import Job
from raytrain.config.overrides import change
from raytrain.config.section import Section
from raytrain.config.validation import validate
from raytrain.data.io.sources import suffix_of
from raytrain.errors import InputError
from raytrain.models import sentence_transformers
from raytrain.tasks import task_class
from raytrain.tasks.core import capabilities

FORMAT_VERSION = 1
FILE = "raytrain.json"
ONNX_FILE = "model.onnx"

_TASK_OF_HEAD = {
    "ForTokenClassification": "ner",
    "ForQuestionAnswering": "question_answering",
    "ForMultipleChoice": "multiple_choice",
    "ForConditionalGeneration": "seq2seq",
    "EncoderDecoderModel": "seq2seq",
    "ForMaskedLM": "mlm",
    "ForCausalLM": "clm",
    "LMHeadModel": "clm",
}


class ModelMetadata(Section):
    """The metadata says how to use a model in the way that it was trained."""

    format_version: int = FORMAT_VERSION
    task: str
    options: dict[str, JsonValue] = Field(default_factory=dict)
    max_length: int | None = Field(default=None, ge=8)
    reading: ReadOptions = ReadOptions()
    """The training files were read with these options."""
    suffix: str | None = None
    """The training files had this extension."""
    onnx: Literal["int8", "fp32"] | None = None
    """This is set in an export, which answers with its `model.onnx`."""

    @classmethod
    def of(cls, job: Job) -> "ModelMetadata":
        """Return the metadata of the model that this job trains."""
        reading = ReadOptions(**job.data.model_dump(include=set(ReadOptions.model_fields) - {"collection"}))
        suffix = suffix_of(next(iter(job.data.corpora.values())).train[0])
        return cls(task=job.task, options=job.options, max_length=job.data.max_length, reading=reading, suffix=suffix)

    def write(self, folder: Path) -> None:
        (folder / FILE).write_text(self.with_rules(RULES).model_dump_json(indent=2) + "\n", encoding="utf-8")

    def with_rules(self, default: int) -> "ModelMetadata":
        """Fill in `rules` if it is unset. The first release wrote none, so every later file has to."""
        reading = self.reading.model_copy(update={"rules": self.reading.rules or default})
        return self.model_copy(update={"reading": reading})


def is_about_the_model(key: str) -> bool:
    """Return whether an override changes how the model is used, rather than how a file is read."""
    return key.partition(".")[0] in ("task", "options") or key == "data.max_length"


def load_metadata(folder: Path, config: Any, overrides: Mapping[str, Any]) -> ModelMetadata:
    """Return a folder's metadata with the overrides applied. For a model trained elsewhere, its files imply it."""
    found = _stored(folder)
    if overrides.get("task"):
        task = str(overrides["task"])
    elif found:
        task = found.task
    else:
        task = _implied_task(folder, config)
    if found is None or task.lower() != found.task.lower():
        length = found.max_length if found else sentence_transformers.max_length_of(folder, config)
        found = ModelMetadata(
            task=task, options=capabilities.implied_options(task_class(task), folder), max_length=length
        )
    tree = found.model_dump(mode="json")
    change(tree, {key.removeprefix("data."): value for key, value in overrides.items()})
    return validate(ModelMetadata, tree, "Override")


def _stored(folder: Path) -> ModelMetadata | None:
    file = folder / FILE
    if not file.is_file():
        return None
    try:
        stored = json.loads(file.read_bytes())
    except ValueError as error:
        raise InputError(f"{file} is not valid JSON: {error}") from None
    if isinstance(stored, dict) and stored.get("format_version") != FORMAT_VERSION:
        raise InputError(f"{file} was written by a newer raytrain. Upgrade to load it.")
    return validate(ModelMetadata, stored, str(file)).with_rules(1)


def _implied_task(folder: Path, config: Any) -> str:
    if sentence_transformers.is_model_folder(folder):
        return "retrieval"
    architecture = (config.architectures or [""])[0]
    if architecture.endswith("ForSequenceClassification"):
        if config.problem_type == "multi_label_classification":
            return "multi_label"
        return "classification" if config.num_labels > 1 else "regression"
    for ending, task in _TASK_OF_HEAD.items():
        if architecture.endswith(ending):
            return task
    raise InputError(f"{folder} has no head for any task that raytrain knows. Train one with `raytrain run`.")
