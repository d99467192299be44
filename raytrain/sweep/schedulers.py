"""ASHA and population-based training, as decisions on the scores that trials had at their rungs."""

import math
import random
from collections.abc import Sequence
from typing import Any

from raytrain.config.sweep import Scheduler, Sweep
from raytrain.sweep.search import within
from raytrain.sweep.state import Metric, Trial

CHANGEABLE = ("train.lr", "train.weight_decay", "train.clip", "distill.temperature", "distill.gold")
_FACTORS = (0.8, 1.25)


def rung_steps(scheduler: Scheduler, total_steps: int) -> list[int]:
    """Multiples of the first, so that evaluations at that interval meet them all."""
    rungs = scheduler.rungs
    first = math.ceil(round(rungs[0] * total_steps, 6))
    return [first * round(rung / rungs[0]) for rung in rungs]


def passes(trial: Trial, rivals: Sequence[Trial], goal: Metric, reduction: int) -> bool:
    """ASHA, in its stopping form: whether a trial is in the best share of all that have reached its latest rung."""
    rung = len(trial.rungs) - 1
    scores = [goal.merit(each.rungs[rung]) for each in rivals if len(each.rungs) > rung]
    own = goal.merit(trial.rungs[rung])
    return math.isfinite(own) and sum(score > own for score in scores) < math.ceil(len(scores) / reduction)


def replacements(paused: Sequence[Trial], goal: Metric, reduction: int) -> list[tuple[Trial, Trial]]:
    """PBT: each of the worst, with one of the best that has a better score."""
    ranked = sorted(paused, key=lambda trial: -goal.merit(trial.rungs[-1]))
    pairs = list(zip(reversed(ranked), ranked, strict=True))[: max(len(ranked) // reduction, 1)]
    return [(loser, winner) for loser, winner in pairs if goal.merit(winner.rungs[-1]) > goal.merit(loser.rungs[-1])]


def can_change(key: str) -> bool:
    """Whether a run can go on from a checkpoint that was made with another value."""
    return key in CHANGEABLE or (key.startswith("config.") and "drop" in key)


def perturbed(sweep: Sweep, values: dict[str, Any], names: Sequence[str], seed: str) -> dict[str, Any]:
    draw = random.Random(f"{sweep.search_seed} {seed}")
    return values | {name: within(sweep.space[name], values[name] * draw.choice(_FACTORS)) for name in names}
