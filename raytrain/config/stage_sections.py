"""The job-file sections of the export, merge, vocabulary and corpus stages.

They are fields of `Job`, and layers below `pipeline` read them, so they are here. The section of any other kind of
stage is in that stage's own file.
"""

import itertools
from collections.abc import Callable
from typing import Any, Literal, NamedTuple, Self

from pydantic import Field, JsonValue, NonNegativeInt, PositiveInt, model_validator

from raytrain.config.section import Section, Strings
from raytrain.config.stage_kinds import ModelStageSection, StageSection


class Export(ModelStageSection):
    """The `export` section: a model to convert to ONNX, and how much of its score that may cost."""

    output = "model"
    job_keys = ("task", "model", "data")
    not_inherited = (*StageSection.not_inherited, "export")

    max_drop: float = Field(default=0.01, ge=0)
    """How much worse the dev metric may get."""
    int8: bool = True

    def describe_origin(self, quote: Callable[[str], str]) -> str:
        return (
            f"`model.onnx` is {quote(self.model)} in {'int8' if self.int8 else 'float32'} for ONNX Runtime, and the "
            "scores are its own. `model.safetensors` is the original."
        )


class MergeSource(NamedTuple):
    """One model of a merge, with the files that the job gives for it."""

    model: str
    statistics: str | None
    dev: str | None


class Merge(StageSection):
    """The `merge` section: models of one task and one base, and how to combine their weights."""

    output = "model"
    model_keys = ("models",)
    file_keys = ("statistics", "dev")
    may_be_bare = False

    models: tuple[str, ...]
    method: Literal["average", "fisher", "regmean", "ensemble"] = "average"
    heads: Literal["merge", "keep"] = "merge"
    """With `keep`, only the encoders are merged, so the models may be for different labels and tasks."""
    alpha: float = Field(default=0.9, ge=0, le=1)
    """RegMean's factor for what is off the diagonal."""
    examples: PositiveInt = 1000
    """How many of each model's training examples its statistics come from."""
    statistics: tuple[str | None, ...] = ()
    """For each model, a file from `raytrain statistics` to use in place of its training data."""
    dev: tuple[str | None, ...] = ()
    """For each model, a file to score on in place of the dev data that it was trained with."""

    @model_validator(mode="after")
    def _one_for_each_model(self) -> Self:
        if len(set(self.models)) < max(len(self.models), 2):
            raise ValueError("models: name two or more, each once")
        if self.method == "ensemble" and self.heads == "keep":
            raise ValueError("an ensemble's models must all have the same labels; leave heads out")
        for name in ("statistics", "dev"):
            if len(getattr(self, name)) not in (0, len(self.models)):
                raise ValueError(f"{name}: give one file, or null, for each of the {len(self.models)} models")
        return self

    @classmethod
    def complete_job(cls, job: dict[str, Any], kind: str) -> dict[str, Any]:
        """A merge takes its task from its first model. The task is kept, since a stored job.yaml has it filled in."""
        if not isinstance(job[kind], dict):
            return job
        models = job[kind].get("models")
        first = models[0] if isinstance(models, list | tuple) and models else ""
        return {"task": ""} | job | {"model": first, "data": {}}

    @property
    def main_model(self) -> str:
        return self.models[0]

    @property
    def sources(self) -> list[MergeSource]:
        return [MergeSource(*each) for each in itertools.zip_longest(self.models, self.statistics, self.dev)]

    def describe_origin(self, quote: Callable[[str], str]) -> str:
        models = ", ".join(map(quote, self.models))
        if self.method == "ensemble":
            return f"An ensemble of {models}. transformers alone would load only the first of them."
        kept = " Only their encoders were merged, and each kept its head." if self.heads == "keep" else ""
        return f"A merge of {models} by the {self.method} method.{kept}"


class Vocabulary(StageSection):
    """The `vocabulary` section: a tokenizer to learn from the job's corpus, for the job's model."""

    output = "model"
    job_keys = ("model", "data")
    not_inherited = ("lora", "distill")
    passed_on = ("weights", "init", "config")  # it makes the same model with other tokens, and no weights of its own
    may_be_bare = False

    kind: Literal["wordpiece", "bpe", "unigram", "extend"]
    size: int = Field(ge=1, le=1_000_000)
    """The number of tokens in all or, to extend a vocabulary, of words to add."""
    megabytes: float = Field(default=200, gt=0)
    """How much of the corpus to learn from."""


class Topics(Section):
    """The `corpus.topics` section: which documents to keep, by a topic model of the corpus."""

    seeds: Strings = Field(min_length=1)
    """Words that name the topics to keep."""
    count: int = Field(default=20, ge=2, le=1000)
    min_share: float = Field(default=0.5, gt=0, le=1)
    """How much of a document those topics must make up."""
    documents: PositiveInt = 20_000
    """How many documents the topics are fitted on."""


class Corpus(StageSection):
    """The `corpus` section: how to clean the job's corpus for later stages."""

    output = "corpus"
    job_keys = ("data",)

    deduplicate: bool = True
    min_words: NonNegativeInt = 1
    max_words: PositiveInt | None = None
    topics: Topics | None = None
    tldr: bool = False
    """Whether to keep only posts that have a TL;DR, as pairs of a text and its summary."""
    keep: Strings = ()
    """Columns to copy to the output."""
    where: dict[str, JsonValue] = {}
    """For some columns, the value or the values that a document must have."""

    @model_validator(mode="after")
    def _some_length_passes(self) -> Self:
        if self.max_words and self.max_words < self.min_words:
            raise ValueError("max_words is less than min_words")
        return self
