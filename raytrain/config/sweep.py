"""The keys of a sweep file. `docs/sweeps.md` is checked against these classes."""

import math
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal, Self

from pydantic import Field, JsonValue, NonNegativeInt, PositiveInt, field_validator, model_validator

from raytrain.config.job import Interval, Job
from raytrain.config.loading import JobTree, copy_of, read_yaml
from raytrain.config.overrides import Overrides, parse_overrides, set_key
from raytrain.config.section import Section
from raytrain.config.stage_kinds import section_kinds
from raytrain.config.stages import dotted
from raytrain.config.trackers import Trackers
from raytrain.config.validation import suggest
from raytrain.errors import InputError

MAX_TRIALS = 10_000

Keys = dict[str, JsonValue]
SweepSource = str | os.PathLike[str] | Mapping[str, Any]

_VARIANT = re.compile(r"[A-Za-z0-9][\w-]{0,63}")
_SWEEP_FOLDERS = {"trials", "tune", "model", "lease"}  # a variant's folder lies beside these
_IMPORT_PATH = re.compile(r"\w+(\.\w+)*:\w+(\.\w+)*")


class Dimension(Section):
    """One entry of `space`: a range, or options to choose from.

    Options in a list are values of the job key that names the dimension. Those in a mapping are named sets of job keys.
    """

    grid: list[JsonValue] | dict[str, Keys | None] | None = None
    choice: list[JsonValue] | dict[str, Keys | None] | None = None
    uniform: tuple[float, float] | None = None
    loguniform: tuple[float, float] | None = None
    randint: tuple[int, int] | None = None
    """Both ends are included."""

    @model_validator(mode="before")
    @classmethod
    def _is_a_mapping(cls, value: Any) -> Any:
        if not isinstance(value, dict) or len(value) != 1:
            raise ValueError("expected one of grid, choice, uniform, loguniform and randint, as in {grid: [16, 32]}")
        return value

    @model_validator(mode="after")
    def _has_values(self) -> Self:
        if not (self.options or self.bounds):
            raise ValueError("there is nothing to choose from")
        if self.bounds:
            low, high = self.bounds
            floor = 0 if self.loguniform else -math.inf
            if not floor < low < high:
                raise ValueError("expected [low, high], with low below high, and above 0 for loguniform")
        if any(option in self.options[:number] for number, option in enumerate(self.options)):
            raise ValueError("an option is listed twice")
        return self

    @property
    def options(self) -> list[Any]:
        return list(self.grid or self.choice or ())

    @property
    def bounds(self) -> tuple[float, float] | None:
        return self.uniform or self.loguniform or self.randint

    @property
    def has_names(self) -> bool:
        return isinstance(self.grid or self.choice, dict)

    def keys_for(self, name: str, value: Any) -> dict[str, Any]:
        """Return the job keys that are set when the dimension `name` has this value."""
        named = self.grid or self.choice
        return dict(dotted(named[value] or {})) if isinstance(named, dict) else {name: value}


class Scheduler(Section):
    """A scheduler ranks trials at rungs, which are places in a run given as shares of its steps."""

    kind: Literal["asha", "pbt"]
    every: float | None = Field(default=None, ge=0.01, le=0.5)
    """The first rung."""
    reduction: int = Field(default=3, ge=2)
    """One trial in this many passes an ASHA rung, or is replaced at one of PBT."""

    @model_validator(mode="before")
    @classmethod
    def _by_name(cls, value: Any) -> Any:
        return {"kind": value.lower()} if isinstance(value, str) else value

    @property
    def rungs(self) -> list[float]:
        if self.kind == "pbt":
            every = self.every or 0.25
            return [number * every for number in range(1, round(1 / every))]
        rungs = [(self.every or 0.1) * self.reduction**power for power in range(7)]
        return [rung for rung in rungs if rung <= 0.5]


class Variant(Section):
    """A variant changes the job for a search of its own, which has its own winner."""

    job: str | None = None
    metric: str | None = None
    set: Keys = Field(default_factory=dict)


class Sweep(Section):
    """A whole sweep file."""

    name: str = "sweep"
    storage: str | None = None
    job: str | None = None
    stage: str | None = None
    metric: str | None = None
    set: Keys = Field(default_factory=dict)
    space: dict[str, Dimension] = Field(default_factory=dict)
    variants: dict[str, Variant] = Field(default_factory=dict)
    search: Literal["random", "grid", "optuna"] = "random"
    search_seed: NonNegativeInt = 0
    scheduler: Scheduler | None = None
    trials: PositiveInt | None = Field(default=None, le=MAX_TRIALS)
    time: str | None = None
    seeds: tuple[NonNegativeInt, ...] = Field(default=(0,), min_length=1)
    parallel: PositiveInt | None = None
    trackers: Trackers = Field(default_factory=dict)
    callbacks: tuple[str, ...] = ()
    """The import paths of Ray Tune callbacks."""

    @field_validator("name")
    @classmethod
    def _is_folder_name(cls, value: str) -> str:
        return Job.is_folder_name(value)

    @field_validator("time")
    @classmethod
    def _is_duration(cls, value: str | None) -> str | None:
        if value is not None and (value.isdecimal() or not Interval.parse(value).seconds):
            raise ValueError("expected a duration, such as 30m or 2h")
        return value

    @field_validator("callbacks", mode="before")
    @classmethod
    def _are_import_paths(cls, value: Any) -> Any:
        paths = [value] if isinstance(value, str) else value or []
        if not isinstance(paths, list | tuple) or not all(_IMPORT_PATH.fullmatch(str(path)) for path in paths):
            raise ValueError("expected a list of import paths, such as [package.module:Class]")
        return paths

    @field_validator("variants", mode="before")
    @classmethod
    def _job_keys_are_set(cls, value: Any) -> Any:
        if not isinstance(value, dict):
            return value
        names = [str(name).lower() for name in value]
        if len({*names}) < len(names) or any(name in _SWEEP_FOLDERS or not _VARIANT.fullmatch(name) for name in names):
            raise ValueError(
                f"a name is up to 64 letters, digits, _ and -, and none of {', '.join(sorted(_SWEEP_FOLDERS))}"
            )
        return {str(name): _as_variant(keys or {}) for name, keys in value.items()}

    @model_validator(mode="after")
    def _keys_agree(self) -> Self:
        if not all(variant.job or self.job for variant in self.each_variant.values()):
            raise ValueError("job is required: the job file that the sweep varies")
        if len({*self.seeds}) < len(self.seeds):
            raise ValueError("seeds: a seed is listed twice")
        if self.sampled and self.search == "grid":
            raise ValueError(f"search is grid, but {next(iter(self.sampled))} is not a grid")
        if self.sampled and not (self.trials or self.time):
            raise ValueError(f"{next(iter(self.sampled))} is drawn by chance, so set a budget: trials or time")
        cells = math.prod(len(dimension.options) for dimension in self.grid.values())
        settings = self.trials if self.sampled and self.trials else cells
        if settings * len(self.seeds) * len(self.each_variant) > MAX_TRIALS:
            raise ValueError(f"that is more than {MAX_TRIALS:,} trials, which is the limit")
        if self.trials and (self.trials % cells if self.sampled else self.trials < cells):
            raise ValueError(f"the grid has {cells:,} cells, so trials must be a multiple of {cells:,}")
        pbt = self.scheduler is not None and self.scheduler.kind == "pbt"
        if pbt and (len(self.seeds) > 1 or self.time or self.search == "optuna"):
            raise ValueError("pbt takes one seed, a number of trials, and neither time nor optuna")
        return self

    @property
    def each_variant(self) -> dict[str, Variant]:
        """The variants by name. A sweep that lists none has one, whose name is empty."""
        return self.variants or {"": Variant()}

    @property
    def grid(self) -> dict[str, Dimension]:
        return {name: dimension for name, dimension in self.space.items() if dimension.grid}

    @property
    def sampled(self) -> dict[str, Dimension]:
        """The dimensions whose values are drawn, which are all but the grids."""
        return {name: dimension for name, dimension in self.space.items() if not dimension.grid}

    @property
    def seconds(self) -> float:
        return Interval.parse(self.time).seconds if self.time else math.inf


def _as_variant(keys: Any) -> Any:
    if not isinstance(keys, dict):
        return keys
    own = {key: value for key, value in keys.items() if key in ("job", "metric")}
    return own | {"set": {key: value for key, value in keys.items() if key not in own}}


def is_sweep(keys: Mapping[str, Any]) -> bool:
    """Return whether these are the keys of a sweep file rather than of a job file."""
    return not {"task", "stages", *section_kinds()} & set(keys) and bool({"job", "space", "variants"} & set(keys))


def read_sweep_tree(source: SweepSource, overrides: Overrides = ()) -> JobTree:
    """Read a sweep's keys and apply the overrides, whose paths start at the working directory.

    An override that is no key of the sweep is one of its job.
    """
    if isinstance(source, Mapping):
        tree = copy_of(source)
        origin = "The sweep"
        folder = Path.cwd()
    else:
        file = Path(source).expanduser().absolute()
        tree = {"name": file.stem} | read_yaml(file, "sweep")
        origin = str(source)
        folder = file.parent
    if "task" in tree or "stages" in tree:
        raise InputError(f"{origin} is a job file. A sweep file names one with `job`, and has a `space`.")
    typed = {_override(tree, key, value): Path.cwd() for key, value in parse_overrides(overrides).items()}
    return JobTree(tree, origin, folder, typed)


def _override(tree: dict[str, Any], key: str, value: Any) -> str:
    """Apply an override, and return its key as the sweep file would have it. A job key stays whole, dots and all."""
    first, _, rest = key.partition(".")
    if first == "variants" and rest:
        name, _, rest = rest.partition(".")
        variants = tree.get("variants") or {}
        if name not in variants or not rest:
            raise InputError(
                f"Cannot set {key}: there is no such variant, or no key.{suggest(name, map(str, variants))}"
            )
        variants[name] = (variants[name] or {}) | {rest: value}
    elif first in ("space", "set") and rest:
        tree[first] = (tree.get(first) or {}) | {rest: value}
    elif first in Sweep.model_fields:
        if first == "scheduler" and rest and isinstance(tree.get(first), str):
            tree[first] = {"kind": tree[first]}
        set_key(tree, key, value)
    else:
        return _override(tree, f"set.{key}", value)
    return key
