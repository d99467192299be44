"""`sweep.json`: all that a sweep needs in order to go on. Every decision is a function of it."""

import dataclasses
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
_FIRST_TO_TELL = ("running", "waiting", "interrupted", "failed", "pending", "paused", "pruned", "finished")


@dataclass
class Trial:
    """One setting with one seed: a run in `trials/<name>`."""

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
        """What users are told. `status` is what the sweep decides by, and holds only what any release can read."""
        return self.idle if self.idle and self.status == "running" else self.status

    @property
    def over(self) -> bool:
        return self.status in ("finished", "pruned", "failed")


@dataclass
class Setting:
    name: str
    variant: str
    values: dict[str, Any]
    trials: list[Trial] = field(default_factory=list)
    parent: str | None = None
    """Under PBT, the trial whose checkpoint it began from."""
    parent_step: int = 0

    def add_trial(self, seed: int) -> Trial:
        self.trials.append(Trial(f"{self.name}-s{seed}", seed))
        return self.trials[-1]

    @property
    def scores(self) -> list[float]:
        """One for each seed, or none unless all have one."""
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
        return sum(trial.step - self.parent_step for trial in self.trials)

    @property
    def status(self) -> str:
        found = {trial.state for trial in self.trials}
        return next(state for state in _FIRST_TO_TELL if state in found)


@dataclass(frozen=True)
class Metric:
    metric: str
    lower_is_better: bool

    def merit(self, score: float | None) -> float:
        """Higher is better, and NaN is worst."""
        return float("-inf") if score is None else -score if self.lower_is_better else score


@dataclass(frozen=True)
class SweepStatus:
    name: str
    trials: list[dict[str, Any]]
    """As in `SweepResult`."""


@dataclass
class SweepState:
    name: str
    definition: dict[str, Any]
    """The keys of the sweep file that may not change."""
    goals: dict[str, Metric] = field(default_factory=dict)
    """By variant."""
    scales: dict[str, str | None] = field(default_factory=dict)
    """Of each variant's scores, once a trial has been planned."""
    settings: list[Setting] = field(default_factory=list)
    seconds: float = 0
    format_version: int = FORMAT_VERSION

    @classmethod
    def read(cls, folder: Location) -> "SweepState | None":
        stored = (folder / SWEEP).read_json()
        if stored is None:
            return None
        if stored["format_version"] != FORMAT_VERSION:
            raise InputError(f"{folder} was written by a newer raytrain. Upgrade to read it.")
        record: SweepState = TypeAdapter(cls).validate_python(stored)
        if running := [trial for _, trial in record.trials() if trial.status == "running"]:
            silence = seconds_since_renewal(folder)
            if silence is None or silence > SILENT_AFTER_SECONDS:
                for trial in running:
                    trial.idle = "interrupted"
        return record

    def write(self, folder: Location) -> None:
        (folder / SWEEP).write_json(without_nan(dataclasses.asdict(self)))

    def of(self, variant: str) -> list[Setting]:
        return [setting for setting in self.settings if setting.variant == variant]

    def trials(self, variant: str | None = None) -> list[tuple[Setting, Trial]]:
        return [(each, trial) for each in self.settings if variant in (None, each.variant) for trial in each.trials]

    def rows(self) -> list[dict[str, Any]]:
        """The trials, as users are given them."""
        return [
            {"name": trial.name, "variant": setting.variant, "values": setting.values, "seed": trial.seed}
            | {"status": trial.state, "steps": trial.step, "dev": trial.dev, "error": trial.error}
            | {"parent": setting.parent}
            for setting, trial in self.trials()
        ]

    def add_setting(self, variant: str, values: dict[str, Any]) -> Setting:
        name = f"{variant}-{len(self.of(variant)) + 1:03d}".removeprefix("-")
        self.settings.append(Setting(name, variant, values))
        return self.settings[-1]

    def counts(self, variant: str | None = None) -> Counter[str]:
        return Counter(trial.state for _, trial in self.trials(variant))

    def tally(self, variant: str | None = None) -> str:
        return ", ".join(f"{count:,} {status}" for status, count in self.counts(variant).items()) or "no trial yet"

    def leaderboard(self, variant: str) -> list[Setting]:
        """First those whose seeds have all finished, by their mean on dev. The earlier wins a tie."""
        return sorted(self.of(variant), key=lambda each: (not each.scores, -self.goals[variant].merit(each.score)))

    def ranked(self, variant: str) -> list[Setting]:
        return [setting for setting in self.leaderboard(variant) if setting.scores]

    def best_trial(self, setting: Setting) -> Trial:
        return max(setting.trials, key=lambda trial: self.goals[setting.variant].merit(trial.dev))
