"""A job file. `docs/job-file.md` is checked against these classes and their sections."""

import itertools
import re
import unicodedata
from dataclasses import dataclass
from typing import Any, Literal, Self

from pydantic import (
    Field,
    JsonValue,
    NonNegativeInt,
    PositiveInt,
    field_validator,
    model_validator,
)

from raytrain.config.data import Data
from raytrain.config.section import Fraction, Section, Strings
from raytrain.config.texts import Corpus, Vocabulary
from raytrain.config.trackers import Trackers
from raytrain.config.train import Train

MAX_WORKERS = 1024
CHORES = ("export", "merge", "vocabulary", "corpus")
"""The sections that make a job something other than training."""


def is_users_own(task: str) -> bool:
    """Named by its import path, so that other processes need the driver's to find it."""
    return ":" in task


def _is_mark(character: str) -> bool:
    """Accents, and the vowel signs of scripts such as Devanagari and Thai."""
    return unicodedata.category(character).startswith("M")


def as_bounds(value: Any) -> tuple[int, ...]:
    bounds = tuple(value) if isinstance(value, list | tuple) else (value, value)
    if len(bounds) != 2 or any(type(bound) is not int for bound in bounds):
        raise ValueError("expected a whole number, or [min, max]")
    if not 1 <= bounds[0] <= bounds[1] <= MAX_WORKERS:
        raise ValueError(f"expected 1 <= min <= max <= {MAX_WORKERS}")
    return bounds


class Cluster(Section):
    workers: tuple[int, int] = (1, 1)
    """A number, or [min, max]."""
    cpus: float = Field(default=1, gt=0)
    """CPUs that each worker reserves."""
    gpus: Literal["auto"] | float = "auto"
    """GPUs for each worker. `auto` is 1 if the cluster has, or can start, a node with one."""
    threads: PositiveInt | None = None
    """Compute threads of each worker. By default its share of the cores, and 1 under `train.exact`."""
    replica: PositiveInt = 1
    """Workers that are placed, and replaced, together on one node."""
    backend: Literal["auto", "gloo", "nccl"] = "auto"
    """`auto` is NCCL when each worker has a GPU of its own."""
    audit: float = Field(default=0, ge=0, le=1)
    """The share of steps in which one micro-batch is computed by every worker, to catch a card that is wrong."""

    @field_validator("workers", mode="before")
    @classmethod
    def _number_or_range(cls, value: Any) -> Any:
        return as_bounds(value)

    @field_validator("gpus", mode="before")
    @classmethod
    def _at_most_one_gpu(cls, value: Any) -> Any:
        if value != "auto" and not (type(value) in (int, float) and 0 <= value <= 1):
            raise ValueError("expected auto, or a number from 0 to 1; to use more GPUs, raise cluster.workers")
        return value

    @model_validator(mode="after")
    def _whole_replicas(self) -> Self:
        if self.workers[1] % self.replica:
            raise ValueError(f"the most workers ({self.workers[1]}) must be a multiple of cluster.replica")
        return self


@dataclass(frozen=True)
class Interval:
    """A number of steps or of seconds; the other is 0."""

    steps: int = 0
    seconds: float = 0

    @classmethod
    def parse(cls, value: int | str) -> "Interval":
        match = re.fullmatch(r"(\d+)|(\d+\.?\d*) ?(s|m|min|h)", str(value).lower())
        if not match or float(match[1] or match[2]) == 0:
            raise ValueError("expected a number of steps, or a duration such as 30s, 5m or 2h")
        if match[1]:
            return cls(steps=int(match[1]))
        return cls(seconds=float(match[2]) * {"s": 1, "m": 60, "h": 3600}[match[3][0]])


class Checkpoint(Section):
    every: int | str = "5m"
    """A duration, or a number of steps."""
    keep: PositiveInt = 2
    """How many checkpoints stay in the run folder."""

    @field_validator("every", mode="before")
    @classmethod
    def _is_interval(cls, value: Any) -> Any:
        Interval.parse(value)
        return value

    @property
    def interval(self) -> Interval:
        return Interval.parse(self.every)


class Distill(Section):
    teacher: str
    """A trained model for the same task."""
    unlabeled: Strings = ()
    """More texts for the teacher to label."""
    reading: dict[str, JsonValue] = {}
    """Keys of `data` that differ for those files."""
    labels: dict[str, str | None] = {}
    """The data's name for each of the teacher's labels that it calls otherwise; None drops one."""
    loss: Literal["cross_entropy", "mse"] = "cross_entropy"
    temperature: float = Field(default=2, gt=0)
    gold: float = Field(default=0.25, ge=0, le=1)
    """The share of a labelled example's loss that comes from its own answer."""
    hidden: float = Field(default=0, ge=0)
    """The weight of hidden-state matching."""


class Export(Section):
    model: str
    max_drop: float = Field(default=0.01, ge=0)
    """How much worse the dev metric may get."""
    int8: bool = True


class Lora(Section):
    rank: PositiveInt = 8
    alpha: float | None = Field(default=None, gt=0)
    """The update is scaled by this over the rank. By default twice the rank."""
    dropout: Fraction = 0
    targets: Strings = ()
    """The ends of the names of the layers to adapt. By default every pretrained linear layer."""


class Merge(Section):
    models: tuple[str, ...]
    method: Literal["average", "fisher", "regmean"] = "average"
    alpha: float = Field(default=0.9, ge=0, le=1)
    """RegMean's factor for what is off the diagonal."""
    examples: PositiveInt = 1000
    """Of each model's training data, for its statistics."""
    statistics: tuple[str | None, ...] = ()
    """For each model, a file from `raytrain statistics` to use in place of its training data."""
    dev: tuple[str | None, ...] = ()
    """For each model, a file to score on in place of the dev data that it was trained with."""

    @model_validator(mode="after")
    def _one_for_each_model(self) -> Self:
        if len({*self.models}) < max(len(self.models), 2):
            raise ValueError("models: name two or more, each once")
        for name in ("statistics", "dev"):
            if len(getattr(self, name)) not in (0, len(self.models)):
                raise ValueError(f"{name}: give one file, or null, for each of the {len(self.models)} models")
        return self

    @property
    def sources(self) -> list[tuple[str, str | None, str | None]]:
        """Each model, with its statistics and its dev file."""
        return list(itertools.zip_longest(self.models, self.statistics, self.dev))


class Job(Section):
    """One run: training, or one of the `CHORES`."""

    name: str = "job"
    """The run folder's name. By default the job file's."""
    stage: str | None = Field(default=None, pattern=r"^\w[\w-]*$")
    """Set for each of a file's `stages`, which has a folder of this name in the run's."""
    storage: str = "~/raytrain-runs"
    """A folder that every node sees, or an s3://, gs:// or az:// address."""
    task: str
    """A built-in task, or `package.module:Class`."""
    options: dict[str, JsonValue] = {}
    """Settings of that task."""
    model: str
    """A hub name, a folder or an s3://, gs:// or az:// path. With random weights, also a model type such as `bert`."""
    weights: Literal["pretrained", "random"] = "pretrained"
    """Whether to start from the model's weights or only from its architecture."""
    init: Literal["default", "t-fixup"] = "default"
    """How random weights are drawn. T-Fixup also takes the LayerNorms out."""
    config: dict[str, JsonValue] = {}
    """Changes to the model's Hugging Face config, such as its size or dropout."""
    tokenizer: str | None = None
    """Where the tokenizer comes from, if not from `model`."""
    lowercase: bool | None = None
    """Overrides the lower-casing of a WordPiece tokenizer."""
    layers: tuple[NonNegativeInt, ...] | None = Field(default=None, min_length=1)
    """The layers of `model` to keep, counted from 0."""
    data: Data
    lora: Lora | None = None
    distill: Distill | None = None
    export: Export | None = None
    merge: Merge | None = None
    vocabulary: Vocabulary | None = None
    corpus: Corpus | None = None
    train: Train = Train()
    cluster: Cluster = Cluster()
    checkpoint: Checkpoint = Checkpoint()
    trackers: Trackers = {}
    """Experiment trackers, each with its settings. No dump of a job has this key."""

    @field_validator("name")
    @classmethod
    def is_folder_name(cls, value: str) -> str:
        """An accent may be a character of its own, as in a Mac's file names. Either way the run has one folder."""
        name = unicodedata.normalize("NFC", value) if any(map(_is_mark, value)) else value
        letters = name[:1] + "".join("_" if _is_mark(character) else character for character in name[1:])
        if not re.fullmatch(r"\w[\w .,+=()@-]{0,127}", letters) or name != name.strip():
            raise ValueError("use up to 128 letters, digits, spaces and .,+=()@_- and start with a letter or digit")
        return name

    @model_validator(mode="before")
    @classmethod
    def _a_chore_needs_fewer_keys(cls, value: Any) -> Any:
        """An export or a merge names the model, and a merge takes its task and its data from it."""
        if not isinstance(value, dict):
            return value
        if len(kinds := [kind for kind in ("distill", *CHORES) if value.get(kind) is not None]) > 1:
            raise ValueError(f"{' and '.join(kinds)} are both set; make each a stage of its own")
        if isinstance(value.get("export"), dict):
            model = value["export"].get("model") or value.get("model")
            return value | ({"model": model, "export": value["export"] | {"model": model}} if model else {})
        if isinstance(value.get("merge"), dict):
            models = value["merge"].get("models")
            first = models[0] if isinstance(models, list | tuple) and models else ""
            return {"task": ""} | value | {"model": first, "data": {}}
        if kinds == ["corpus"]:
            return value | {"task": "", "model": "", "tokenizer": None, "options": {}}
        return value | {"task": "", "options": {}} if kinds == ["vocabulary"] else value

    @model_validator(mode="after")
    def _keys_agree(self) -> Self:
        if not (self.data.train or self.data.mix or self.merge):
            raise ValueError("data.train is required")
        if self.lora and self.weights == "random":
            raise ValueError("lora adapts pretrained weights, and weights is random")
        if self.cluster.audit and self.train.zero:
            raise ValueError("cluster.audit cannot be used with train.zero, where no worker has a whole gradient")
        if self.init != "default" and self.weights != "random":
            raise ValueError(f"init: {self.init} draws new weights, so set weights: random")
        return self

    @property
    def chore(self) -> str | None:
        return next((kind for kind in CHORES if getattr(self, kind)), None)

    @property
    def trains(self) -> bool:
        """If not, the driver does it."""
        return self.chore is None

    @property
    def output(self) -> str:
        """What it leaves in its run folder for later stages."""
        return "corpus" if self.corpus else "model"

    @property
    def path(self) -> str:
        """The run folder, within the storage."""
        return f"{self.name}/{self.stage}" if self.stage else self.name

    def with_values(self, section: str, **values: Any) -> Self:
        """A copy with some keys of one section replaced."""
        return self.model_copy(update={section: getattr(self, section).model_copy(update=values)})
