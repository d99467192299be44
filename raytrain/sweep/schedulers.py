"""ASHA and population-based training, as decisions on the scores that trials had at their rungs."""

import math
import random
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from raytrain.config.sweep import Scheduler, Sweep
from raytrain.sweep.search import round_and_clip
from raytrain.sweep.state import Metric, Trial

MUTABLE_KEYS = ("train.lr", "train.weight_decay", "train.clip", "distill.temperature", "distill.gold")
_PERTURBATION_FACTORS = (0.8, 1.25)


def rung_steps(scheduler: Scheduler, total_steps: int) -> list[int]:
    """Return the step of each rung. All are multiples of the first, so that evaluations at that interval meet them."""
    rungs = scheduler.rungs
    first = math.ceil(round(rungs[0] * total_steps, 6))
    return [first * round(rung / rungs[0]) for rung in rungs]


def is_mutable(key: str) -> bool:
    """Return whether a run can go on from a checkpoint that was made with another value of this job key."""
    return key in MUTABLE_KEYS or (key.startswith("config.") and "drop" in key)


@dataclass(frozen=True)
class Asha:
    """Asynchronous successive halving, in the form that stops trials: one in `reduction` passes each rung."""

    metric: Metric
    reduction: int

    def should_stop(self, trial: Trial, rivals: Sequence[Trial]) -> bool:
        """Return whether a trial is outside the best share of all that have reached its latest rung."""
        rung = len(trial.rungs) - 1
        own = self.metric.signed(trial.rungs[rung])
        if not math.isfinite(own):
            return True
        scores = [self.metric.signed(each.rungs[rung]) for each in rivals if len(each.rungs) > rung]
        return sum(score > own for score in scores) >= math.ceil(len(scores) / self.reduction)


@dataclass(frozen=True)
class Pbt:
    """Population-based training: at each rung, one trial in `reduction` is replaced by a variation of a better one."""

    metric: Metric
    reduction: int

    def exploit(self, population: Sequence[Trial]) -> list[tuple[Trial, Trial]]:
        """Pair each of the worst trials with one of the best that has a better score."""
        ranked = sorted(population, key=lambda trial: -self._score(trial))
        pairs = list(zip(reversed(ranked), ranked, strict=True))[: max(len(ranked) // self.reduction, 1)]
        return [(loser, winner) for loser, winner in pairs if self._score(winner) > self._score(loser)]

    @staticmethod
    def explore(sweep: Sweep, values: dict[str, Any], keys: Sequence[str], seed: str) -> dict[str, Any]:
        """Return the values with each of `keys` moved up or down at random, within its range."""
        generator = random.Random(f"{sweep.search_seed} {seed}")
        perturbed = dict(values)
        for key in keys:
            perturbed[key] = round_and_clip(sweep.space[key], values[key] * generator.choice(_PERTURBATION_FACTORS))
        return perturbed

    def _score(self, trial: Trial) -> float:
        return self.metric.signed(trial.rungs[-1])
