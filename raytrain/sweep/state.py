"""The content of `sweep.json`, which is all that a sweep needs in order to go on. Every decision follows from it."""

import dataclasses
import functools
import statistics
from collections import Counter
from dataclasses import dataclass, field
from typing import Any, Literal

from pydantic import TypeAdapter

from raytrain.errors import InputError
from raytrain.runs.layout import SWEEP
from raytrain.runs.lease import seconds_since_renewal
from raytrain.runs.status import SILENT_AFTER_SECONDS
from raytrain.storage import Location
from raytrain.storage.location import without_nan

FORMAT_VERSION = 1
TRIALS = "trials"

State = Literal["pending", "running", "paused", "finished", "pruned", "failed"]
_STATES_BY_PRIORITY = ("running", "waiting", "interrupted", "failed", "pending", "paused", "pruned", "finished")
"""A setting is shown with the first of these that one of its trials has."""


@dataclass
class Trial:
    """A trial is one setting with one seed. Its run is in `trials/<name>`."""

    name: str
    seed: int
    status: State = "pending"
    step: int = 0
    total_steps: int = 0
    rungs: list[float | None] = field(default_factory=list)
    """The dev score at each rung that it has reached."""
    dev: float | None = None
    """The latest score or, once it has finished, that of its model."""
    error: str | None = None
    idle: Literal["waiting", "interrupted"] | None = None
    """Why a trial that has been given out does no work: it lacks a node or workers, or its sweep's driver is gone."""

    @property
    def state(self) -> str:
        """The status as users see it. The sweep decides by `status`, which has only values that any release knows."""
        return self.idle if self.idle and self.status == "running" else self.status

    @property
    def has_ended(self) -> bool:
        return self.status in ("finished", "pruned", "failed")


@dataclass
class Setting:
    """A setting is one value for each dimension of the space. It has a trial for each seed."""

    name: str
    variant: str
    values: dict[str, Any]
    trials: list[Trial] = field(default_factory=list)
    parent: str | None = None
    """Under PBT, the trial whose checkpoint it began from."""
    parent_step: int = 0
    """The step of that checkpoint."""

    def add_trial(self, seed: int) -> Trial:
        self.trials.append(Trial(f"{self.name}-s{seed}", seed))
        return self.trials[-1]

    def config_of(self, trial: Trial) -> dict[str, Any]:
        """Return a trial's config as Ray Tune and TensorBoard show it: the values, the seed and any variant."""
        config = self.values | {"seed": trial.seed}
        if self.variant:
            config["variant"] = self.variant
        return config

    @property
    def scores(self) -> list[float]:
        """The final score of each seed. The list is empty until all of them have one."""
        found = [trial.dev for trial in self.trials if trial.status == "finished" and trial.dev is not None]
        return found if len(found) == len(self.trials) else []

    @property
    def score(self) -> float | None:
        """The mean over its seeds or, until there is one, its first seed's latest."""
        return statistics.fmean(self.scores) if self.scores else self.trials[0].dev

    @property
    def spread(self) -> float | None:
        return statistics.stdev(self.scores) if len(self.scores) > 1 else None

    @property
    def steps(self) -> int:
        """The steps that its trials have made themselves, without those of a parent."""
        return sum(trial.step - self.parent_step for trial in self.trials)

    @property
    def status(self) -> str:
        found = {trial.state for trial in self.trials}
        return next(state for state in _STATES_BY_PRIORITY if state in found)


@dataclass(frozen=True)
class Metric:
    """The dev metric that ranks the trials of a variant."""

    metric: str
    lower_is_better: bool

    def signed(self, score: float | None) -> float:
        """Return the score with the sign that makes higher better. None stands for NaN, and is the worst of all."""
        if score is None:
            return float("-inf")
        return -score if self.lower_is_better else score


@dataclass(frozen=True)
class SweepStatus:
    """What `raytrain.status` returns for a sweep."""

    name: str
    trials: list[dict[str, Any]]
    """Each has the same keys as in `SweepResult.trials`."""


@dataclass
class SweepState:
    """A sweep's settings and trials, as `sweep.json` stores them."""

    name: str
    definition: dict[str, Any]
    """The keys of the sweep file that may not change."""
    goals: dict[str, Metric] = field(default_factory=dict)
    """The metric of each variant."""
    scales: dict[str, str | None] = field(default_factory=dict)
    """A digest of what each variant's scores depend on, such as a tokenizer, once a trial has been planned."""
    settings: list[Setting] = field(default_factory=list)
    seconds: float = 0
    """How long the sweep has run, summed over its resumes."""
    format_version: int = FORMAT_VERSION
    owner: str = ""
    workers: int = 0
    """How many workers its runs had at `updated`."""
    worker_seconds: dict[str, float] = field(default_factory=dict)
    """The `Status.worker_seconds` of each trial and shared stage."""
    updated: float = 0.0

    @classmethod
    def read(cls, folder: Location) -> "SweepState | None":
        """Return the sweep in a folder, if there is one. Trials whose driver has gone are marked as interrupted."""
        stored = (folder / SWEEP).read_json()
        if stored is None:
            return None
        if stored["format_version"] != FORMAT_VERSION:
            raise InputError(f"{folder} was written by a newer raytrain. Upgrade to read it.")
        state: SweepState = _adapter().validate_python(stored)
        if running := [trial for _, trial in state.trials() if trial.status == "running"]:
            silence = seconds_since_renewal(folder)
            if silence is None or silence > SILENT_AFTER_SECONDS:
                for trial in running:
                    trial.idle = "interrupted"
        return state

    def write(self, folder: Location) -> None:
        (folder / SWEEP).write_json(without_nan(dataclasses.asdict(self)))

    def settings_of(self, variant: str) -> list[Setting]:
        return [setting for setting in self.settings if setting.variant == variant]

    def trials(self, variant: str | None = None) -> list[tuple[Setting, Trial]]:
        """Return each trial with its setting, for one variant or for all."""
        return [(each, trial) for each in self.settings if variant in (None, each.variant) for trial in each.trials]

    def find_trial(self, name: str) -> tuple[Setting, Trial] | None:
        """Return the trial of that name with its setting, or None if it is the name of a shared stage."""
        return next(((setting, trial) for setting, trial in self.trials() if trial.name == name), None)

    def rows(self) -> list[dict[str, Any]]:
        """Return the trials as `SweepResult` and `SweepStatus` list them."""
        return [
            {
                "name": trial.name,
                "variant": setting.variant,
                "values": setting.values,
                "seed": trial.seed,
                "status": trial.state,
                "steps": trial.step,
                "dev": trial.dev,
                "error": trial.error,
                "parent": setting.parent,
            }
            for setting, trial in self.trials()
        ]

    def add_setting(self, variant: str, values: dict[str, Any]) -> Setting:
        name = f"{variant}-{len(self.settings_of(variant)) + 1:03d}".removeprefix("-")
        self.settings.append(Setting(name, variant, values))
        return self.settings[-1]

    def counts(self, variant: str | None = None) -> Counter[str]:
        return Counter(trial.state for _, trial in self.trials(variant))

    def tally(self, variant: str | None = None) -> str:
        """Return the counts in words, such as `2 finished, 1 running`."""
        return ", ".join(f"{count:,} {status}" for status, count in self.counts(variant).items()) or "no trial yet"

    def leaderboard(self, variant: str) -> list[Setting]:
        """Return the settings, best first. Those whose seeds have all finished lead, and the earlier wins a tie."""
        metric = self.goals[variant]
        return sorted(self.settings_of(variant), key=lambda each: (not each.scores, -metric.signed(each.score)))

    def ranked(self, variant: str) -> list[Setting]:
        """Return the part of the leaderboard whose seeds have all finished."""
        return [setting for setting in self.leaderboard(variant) if setting.scores]

    def best_trial(self, setting: Setting) -> Trial:
        return max(setting.trials, key=lambda trial: self.goals[setting.variant].signed(trial.dev))


@functools.cache
def _adapter() -> TypeAdapter[SweepState]:
    return TypeAdapter(SweepState)
