"""Every key of a job file. `docs/job-file.md` is checked against these classes."""

import codecs
import itertools
import re
from dataclasses import dataclass
from typing import Annotated, Any, Literal, Self

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    JsonValue,
    NonNegativeInt,
    PositiveInt,
    field_validator,
    model_validator,
)

MAX_WORKERS = 1024

Format = Literal["csv", "tsv", "jsonl", "json", "parquet", "text", "conll", "squad", "smart"]
Fraction = Annotated[float, Field(ge=0, lt=1)]
Paths = Annotated[tuple[str, ...], BeforeValidator(lambda value: (value,) if isinstance(value, str) else value or ())]


def as_bounds(value: Any) -> tuple[int, ...]:
    bounds = tuple(value) if isinstance(value, list | tuple) else (value, value)
    if len(bounds) != 2 or any(type(bound) is not int for bound in bounds):
        raise ValueError("expected a whole number, or [min, max]")
    if not 1 <= bounds[0] <= bounds[1] <= MAX_WORKERS:
        raise ValueError(f"expected 1 <= min <= max <= {MAX_WORKERS}")
    return bounds


class Section(BaseModel):
    """A frozen mapping that refuses unknown keys."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False, coerce_numbers_to_str=True)

    @model_validator(mode="before")
    @classmethod
    def _empty_section_means_defaults(cls, value: Any) -> Any:
        return {} if value is None else value


class Split(Section):
    dev: Fraction = 0
    """Share of the training records to hold out as dev."""
    test: Fraction = 0
    """Share of the training records to hold out as test."""
    group: str | None = None
    """A column whose records stay on one side, such as a patient or a contract."""
    seed: NonNegativeInt = 0
    """Apart from `train.seed`, so that runs with different seeds share their test set."""

    @model_validator(mode="after")
    def _leaves_training_data(self) -> Self:
        if self.dev + self.test >= 1:
            raise ValueError("dev and test together must be less than 1, to leave something to train on")
        return self


class Collection(Section):
    """Passages and queries with ids. The data's own files are then judgements: a query, a passage and a grade."""

    corpus: Paths = Field(min_length=1)
    queries: Paths = Field(min_length=1)
    format: Format | None = None
    by_position: bool = False
    """Whether judgements count the queries from 1, rather than give their ids."""
    gains: dict[int, float] = {}
    """What a grade is worth, if not itself."""


class Reading(Section):
    """How the rows of a file are read. `evaluate` and `predict` take these keys too."""

    text: str | None = None
    """Column that holds the text."""
    text_pair: str | None = None
    """Column that holds the second text of a pair."""
    label: str | None = None
    """Column that holds the label, labels or tags."""
    target: str | None = None
    """Column that holds the number or the text to predict; `label` does the same."""
    choices: Paths = ()
    """Column that holds a list of choices, or one column for each."""
    domain: str | None = None
    """Column that holds the domain or the language."""
    collection: Collection | None = None
    format: Format | None = None
    """By default, taken from the file's extension."""
    encoding: str = "utf-8"
    """Any encoding that Python knows."""
    separator: str | None = Field(default=None, min_length=1, max_length=1)
    """By default, whichever of comma, semicolon, tab and bar gives the columns asked for."""
    quoting: bool | None = None
    """Whether double quotes enclose cells. By default yes in CSV, and in TSV only if the file shows it."""
    columns: tuple[str, ...] | None = None
    """Column names for a file with no header."""
    records: str | None = None
    """Key under which a JSON file keeps its records."""
    unit: Literal["line", "paragraph", "file"] | None = None
    """One record of plain text. By default a file inside a folder or glob, otherwise a line."""
    bad_rows: Literal["error", "skip"] = "error"
    """Whether a row that cannot be used stops the job, or is left out and counted."""

    @field_validator("separator", mode="before")
    @classmethod
    def _tab_by_name(cls, value: Any) -> Any:
        return "\t" if value in ("tab", "\\t") else value

    @field_validator("format", mode="before")
    @classmethod
    def _any_case(cls, value: Any) -> Any:
        return value.lower() if isinstance(value, str) else value

    @field_validator("encoding")
    @classmethod
    def _known_encoding(cls, value: str) -> str:
        try:
            return codecs.lookup(value).name
        except LookupError:
            raise ValueError(f"{value!r} is not an encoding; try utf-8, latin-1, cp1252 or utf-16") from None

    def carried_over(self, same_kind: bool) -> dict[str, Any]:
        """The keys that hold for another file: column names and, if it has the same extension, the layout."""
        layout = {"format", "separator", "columns", "records", "unit"} if same_kind else set()
        return self.model_dump(include={"text", "text_pair", "label", "target", "choices", "domain"} | layout)


class Data(Reading):
    root: str | None = None
    """Prefix of the paths below: a folder, s3://, https:// or hf://."""
    train: Paths = ()
    """A file, a glob, a folder, or a list of them."""
    dev: Paths = ()
    """Scored during training, to choose the best model."""
    test: Paths = ()
    """Scored once, with the best model."""
    split: Split = Split()
    max_length: int | None = Field(default=None, ge=8)
    """Tokens in one example. By default 512, or the model's limit if that is lower."""

    @model_validator(mode="after")
    def _each_split_has_one_source(self) -> Self:
        for name in ("dev", "test"):
            if getattr(self, name) and getattr(self.split, name):
                raise ValueError(f"data.{name} and data.split.{name} are both set; keep one")
        return self


class Part(Section):
    lr: float | None = Field(default=None, gt=0)
    warmup: float | None = Field(default=None, ge=0)


class Train(Section):
    epochs: float | None = Field(default=None, gt=0)
    """Passes over the data; 3 unless `steps` is set."""
    steps: PositiveInt | None = None
    """Optimizer steps, in place of `epochs`."""
    batch_size: PositiveInt = 32
    """Examples in a step, over all workers."""
    micro_batch: PositiveInt | None = None
    """Examples in one forward pass. By default a quarter of the batch, or fewer for a large model."""
    lr: float = Field(default=5e-5, gt=0)
    """Peak learning rate of AdamW."""
    schedule: Literal["linear", "cosine", "constant", "inverse_sqrt", "slanted_triangular"] = "linear"
    """What the rate does after the warm-up."""
    warmup: Annotated[float, Field(ge=0)] = 0.06
    """A number of steps or, below 1, a share of all steps."""
    parts: dict[str, Part] = {}
    """A rate and a warm-up of their own for the weights whose names start with a key, such as `decoder`."""
    layer_decay: float = Field(default=1, ge=1)
    """Each layer's rate is that of the layer above, divided by this."""
    unfreeze: Literal["epoch"] | PositiveInt | None = None
    """Only the head learns at first, and one more layer from the top after each epoch, or this many steps."""
    weight_decay: float = Field(default=0.01, ge=0)
    """Not applied to biases and norms."""
    betas: tuple[Fraction, Fraction] = (0.9, 0.999)
    eps: float = Field(default=1e-8, gt=0)
    clip: float = Field(default=1.0, ge=0)
    """Largest gradient norm; 0 turns clipping off."""
    seed: NonNegativeInt = 0
    """Decides new weights, the order of examples, dropout and masks."""
    exact: bool = False
    """The same bits at any worker count."""
    eval_every: PositiveInt | None = None
    """Steps between evaluations on dev. By default one epoch."""
    metric: str | None = None
    """The dev metric that picks the best model. By default the task's own."""
    patience: PositiveInt | None = None
    """Stop after this many evaluations in a row with no gain."""
    keep_best: bool = True
    """Export the weights that scored best on dev, rather than the last."""
    precision: Literal["auto", "fp32", "bf16", "fp16"] = "auto"
    """`auto` is fp32 on a CPU, bf16 on a GPU that has it, and otherwise fp16 with loss scaling."""
    compile: bool = False
    """Run the transformer's blocks through `torch.compile`."""
    activation_checkpointing: bool = False
    """Recompute activations in the backward pass to save memory."""
    zero: Literal[0, 1, 2, 3] = 0
    """DeepSpeed ZeRO stage; 0 keeps a whole copy of the state on each worker."""
    offload: Literal["none", "optimizer", "all"] = "none"
    """What ZeRO keeps in CPU memory. `all` adds the parameters and needs stage 3."""

    @model_validator(mode="after")
    def _keys_agree(self) -> Self:
        if self.epochs and self.steps:
            raise ValueError("train.epochs and train.steps are both set; keep one")
        if self.zero and self.exact:
            raise ValueError("train.exact cannot hold under train.zero, which sums gradients in an order of its own")
        if self.zero and self.unfreeze:
            raise ValueError("train.unfreeze cannot be used with train.zero, which expects a gradient for each weight")
        if self.offload != "none" and self.zero < (least := 3 if self.offload == "all" else 1):
            raise ValueError(f"train.offload: {self.offload} needs train.zero of at least {least}")
        return self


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
    unlabeled: Paths = ()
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
    targets: Paths = ()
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
    """One run: training, an export or a merge."""

    name: str = "job"
    """The run folder's name. By default the job file's."""
    stage: str | None = Field(default=None, pattern=r"^\w[\w-]*$")
    """Set for each of a file's `stages`, which has a folder of this name in the run's."""
    storage: str = "~/raytrain-runs"
    """A folder that every node sees, or s3://bucket/prefix."""
    task: str
    """A built-in task, or `package.module:Class`."""
    options: dict[str, JsonValue] = {}
    """Settings of that task."""
    model: str
    """A hub name, a folder or an s3:// path. With random weights, also a model type such as `bert`."""
    weights: Literal["pretrained", "random"] = "pretrained"
    """Whether to start from the model's weights or only from its architecture."""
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
    train: Train = Train()
    cluster: Cluster = Cluster()
    checkpoint: Checkpoint = Checkpoint()

    @field_validator("name")
    @classmethod
    def is_folder_name(cls, value: str) -> str:
        if not re.fullmatch(r"\w[\w .,+=()@-]{0,127}", value) or value != value.strip():
            raise ValueError("use up to 128 letters, digits, spaces and .,+=()@_- and start with a letter or digit")
        return value

    @model_validator(mode="before")
    @classmethod
    def _an_export_or_a_merge_names_the_model(cls, value: Any) -> Any:
        """A merge also takes its task and its data from its models."""
        if not isinstance(value, dict):
            return value
        if len(kinds := [kind for kind in ("distill", "export", "merge") if value.get(kind)]) > 1:
            raise ValueError(f"{' and '.join(kinds)} are both set; make each a stage of its own")
        if isinstance(value.get("export"), dict):
            model = value["export"].get("model") or value.get("model")
            return value | ({"model": model, "export": value["export"] | {"model": model}} if model else {})
        if isinstance(value.get("merge"), dict):
            models = value["merge"].get("models")
            first = models[0] if isinstance(models, list | tuple) and models else ""
            return {"task": ""} | value | {"model": first, "data": {}}
        return value

    @model_validator(mode="after")
    def _keys_agree(self) -> Self:
        if not (self.data.train or self.merge):
            raise ValueError("data.train is required")
        if self.lora and self.weights == "random":
            raise ValueError("lora adapts pretrained weights, and weights is random")
        return self

    @property
    def trains(self) -> bool:
        """If not, it needs no workers."""
        return not (self.export or self.merge)

    @property
    def path(self) -> str:
        """The run folder, within the storage."""
        return f"{self.name}/{self.stage}" if self.stage else self.name

    def with_values(self, section: str, **values: Any) -> Self:
        """A copy with some keys of one section replaced."""
        return self.model_copy(update={section: getattr(self, section).model_copy(update=values)})
