"""`Job`, the typed form of a job file. A test checks `docs/job-file.md` against it and its sections."""

import re
import unicodedata
from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated, Any, Literal, Self, get_args

from pydantic import (
    BeforeValidator,
    ByteSize,
    ConfigDict,
    Field,
    JsonValue,
    NonNegativeInt,
    PositiveInt,
    field_validator,
    model_validator,
)
from pydantic_core import PydanticKnownError

from raytrain.config.data import Data
from raytrain.config.section import Fraction, Section, Strings
from raytrain.config.stage_kinds import StageSection, section_kinds, stage_class
from raytrain.config.stage_sections import Corpus, Export, Merge, Vocabulary
from raytrain.config.trackers import Trackers
from raytrain.config.train import Train
from raytrain.process import default_storage

MAX_WORKERS = 1024


def is_users_own(task: str) -> bool:
    """Return whether a task is named by its import path. Other processes then need the driver's `sys.path`."""
    return ":" in task


def _is_mark(character: str) -> bool:
    """Return whether this is an accent, or a vowel sign of a script such as Devanagari or Thai."""
    return unicodedata.category(character).startswith("M")


def as_bounds(value: Any) -> tuple[int, ...]:
    """Validate a number of workers or replicas, or a range of them, and return it as (min, max)."""
    bounds = tuple(value) if isinstance(value, list | tuple) else (value, value)
    if len(bounds) != 2 or any(type(bound) is not int for bound in bounds):
        raise ValueError("expected a whole number, or [min, max]")
    if not 1 <= bounds[0] <= bounds[1] <= MAX_WORKERS:
        raise ValueError(f"expected 1 <= min <= max <= {MAX_WORKERS}")
    return bounds


class Cluster(Section):
    """The `cluster` section: how many workers train, and what each of them has."""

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
    memory: ByteSize | None = None
    """The host's memory for each worker, which `check` sets its estimate against."""
    gpu_memory: ByteSize | None = None
    """The same for each worker's card."""
    gigabits: float | None = Field(default=None, gt=0)
    """The speed of the link between nodes in Gb/s, which `check` sets a step's exchange against."""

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
        if self.most_workers % self.replica:
            raise ValueError(f"the most workers ({self.most_workers}) must be a multiple of cluster.replica")
        return self

    @property
    def least_workers(self) -> int:
        return self.workers[0]

    @property
    def most_workers(self) -> int:
        return self.workers[1]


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
        unit_seconds = {"s": 1, "m": 60, "min": 60, "h": 3600}[match[3]]
        return cls(seconds=float(match[2]) * unit_seconds)


class Checkpoint(Section):
    """The `checkpoint` section: how often a run saves, and how many saves it keeps."""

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
    """The `distill` section: a teacher for the job's model to learn from."""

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
    pseudo_labels: bool = False
    """Whether that share of an unlabelled text's loss comes from the teacher's likeliest answer."""
    hidden: float = Field(default=0, ge=0)
    """The weight of hidden-state matching."""


class Lora(Section):
    """The `lora` section: low-rank adapters to train in place of the pretrained weights."""

    rank: PositiveInt = 8
    alpha: float | None = Field(default=None, gt=0)
    """The update is scaled by this over the rank. By default twice the rank."""
    dropout: Fraction = 0
    targets: Strings = ()
    """The ends of the names of the layers to adapt. By default every pretrained linear layer."""
    bits: Literal[4, 16] | None = None
    """What the frozen matrices are kept in. By default that is `train.precision`."""


@dataclass(frozen=True)
class _ExtraKey:
    """A top-level key that is no field of `Job`, with its value. pydantic would give its validator only the value."""

    name: str
    value: Any


def _parse_extra_key(key: _ExtraKey) -> StageSection:
    if key.name not in section_kinds():
        raise PydanticKnownError("extra_forbidden")
    return section_class(key.name).model_validate(key.value)


class Job(Section):
    """One run: training or, if the job has the section of another kind of stage, that stage.

    The section of a kind that is not a field here is kept as one of pydantic's extra keys. It is read, copied and
    stored as a field is. Any other unknown key is refused.
    """

    model_config = ConfigDict(extra="allow", json_schema_extra={"additionalProperties": False})
    __pydantic_extra__: dict[str, Annotated[Any, BeforeValidator(_parse_extra_key)]] = Field(init=False)

    name: str = "job"
    """The run folder's name. By default the job file's."""
    stage: str | None = Field(default=None, pattern=r"^\w[\w-]*$")
    """The job's name among a file's `stages`, which is also its folder within the run's."""
    storage: str = Field(default_factory=default_storage)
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
        """Validate a run's name. Accents are composed, so that a name from a Mac's file system has the same folder."""
        name = unicodedata.normalize("NFC", value) if any(map(_is_mark, value)) else value
        letters = name[:1] + "".join("_" if _is_mark(character) else character for character in name[1:])
        if not re.fullmatch(r"\w[\w .,+=()@-]{0,127}", letters) or name != name.strip():
            raise ValueError("use up to 128 letters, digits, spaces and .,+=()@_- and start with a letter or digit")
        return name

    @model_validator(mode="before")
    @classmethod
    def _complete_for_its_kind(cls, value: Any) -> Any:
        """Fill in the keys that the job's kind of stage does not need, and mark the keys that are not fields."""
        if not isinstance(value, dict):
            return value
        kinds = section_kinds()
        chosen = [key for key in ("distill", *kinds) if value.get(key) is not None]
        if len(chosen) > 1:
            raise ValueError(f"{' and '.join(chosen)} are both set; make each a stage of its own")
        for kind in chosen:
            if kind in kinds:
                value = section_class(kind).complete_job(value, kind)
        keys = {}
        for key, each in value.items():
            if key in cls.model_fields:
                keys[key] = each
            elif each is not None or key not in kinds:  # a section that is null is absent
                keys[key] = _ExtraKey(key, each)
        return keys

    @model_validator(mode="after")
    def _keys_agree(self) -> Self:
        reads_data = self.section is None or "data" in self.section.job_keys
        if reads_data and not (self.data.train or self.data.mix):
            raise ValueError("data.train is required")
        if self.lora and self.weights == "random":
            raise ValueError("lora adapts pretrained weights, and weights is random")
        sharding = "train.zero" if self.train.zero else "train.shard" if self.train.shard else None
        if self.cluster.audit and sharding:
            raise ValueError(f"cluster.audit cannot be used with {sharding}, where no worker has a whole gradient")
        if self.lora and self.lora.bits and sharding:
            raise ValueError(f"lora.bits cannot be used with {sharding}, which keeps frozen weights in train.precision")
        if self.train.shard and self.cluster.replica == 1:
            raise ValueError(
                "train.shard divides the model among a replica's workers; set cluster.replica to 2 or more"
            )
        if self.init != "default" and self.weights != "random":
            raise ValueError(f"init: {self.init} draws new weights, so set weights: random")
        return self

    @classmethod
    def extra_sections(cls) -> dict[str, type[Section]]:
        return {kind: section_class(kind) for kind in section_kinds() if kind not in cls.model_fields}

    @property
    def kind(self) -> str:
        """The kind of stage that this job is, which is a key of `STAGES`."""
        return next((key for key, value in self if isinstance(value, StageSection)), "train")

    @property
    def section(self) -> StageSection | None:
        """The section that gives the job its kind, or None if it trains."""
        return None if self.trains else getattr(self, self.kind)

    @property
    def has_users_code(self) -> bool:
        """Whether the job names a task or an optimizer by its import path."""
        return is_users_own(self.task) or is_users_own(self.train.optimizer)

    @property
    def trains(self) -> bool:
        """Whether the job trains on workers. The driver does every other kind of stage itself."""
        return self.kind == "train"

    @property
    def chore(self) -> str | None:
        """The job's kind, or None if it trains. Programs that were written for the first release may read this."""
        return None if self.trains else self.kind

    @property
    def output(self) -> str:
        """The name of the folder that the job leaves in its run folder for later stages."""
        return self.section.output if self.section else "model"

    @property
    def path(self) -> str:
        """The run folder, within the storage."""
        return f"{self.name}/{self.stage}" if self.stage else self.name

    def with_values(self, section: str, **values: Any) -> Self:
        """Return a copy with some keys of one section replaced."""
        return self.model_copy(update={section: getattr(self, section).model_copy(update=values)})

    def named_models(self) -> list[tuple[str, str]]:
        """Return each model or tokenizer that the job names, after its dotted key."""
        found = [("model", self.model), ("tokenizer", self.tokenizer)]
        if self.distill:
            found.append(("distill.teacher", self.distill.teacher))
        if self.section:
            found += [(f"{self.kind}.{key}", name) for key, name in self.section.names_in(self.section.model_keys)]
        return [(key, name) for key, name in found if name]

    def named_files(self) -> list[tuple[str, str]]:
        """Return each file that the section of the job's kind names, after its dotted key."""
        if self.section is None:
            return []
        return [(f"{self.kind}.{key}", path) for key, path in self.section.names_in(self.section.file_keys)]

    def with_names(self, change_model: Callable[[str, str], str], change_file: Callable[[str, str], str]) -> Self:
        """Return a copy with each of `named_models` and `named_files` replaced. Both functions take the key first."""
        update: dict[str, Any] = {
            "model": change_model("model", self.model) if self.model else self.model,
            "tokenizer": change_model("tokenizer", self.tokenizer) if self.tokenizer else self.tokenizer,
        }
        if self.distill:
            teacher = change_model("distill.teacher", self.distill.teacher)
            update["distill"] = self.distill.model_copy(update={"teacher": teacher})
        if section := self.section:
            section = section.with_names(section.model_keys, lambda key, name: change_model(f"{self.kind}.{key}", name))
            section = section.with_names(section.file_keys, lambda key, path: change_file(f"{self.kind}.{key}", path))
            update[self.kind] = section
            if section.main_model:
                update["model"] = section.main_model
        return self.model_copy(update=update)


def section_class(kind: str) -> type[StageSection]:
    """Return the class of a kind's section. The stage's own module is imported only if `Job` has no such field."""
    if kind in Job.model_fields:
        section, _none = get_args(Job.model_fields[kind].annotation)
        return section
    return stage_class(kind).Options
