"""Learning-rate schedules. The rate is a function of the step alone, so a checkpoint holds no scheduler.

Every schedule starts with a linear warm-up. A new one is a function that gives the rate after that, as a share of the
peak, and a line in `SCHEDULES`. Its name also goes into `Train.schedule`, since a job file is checked without torch.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

from raytrain.config.train import Train, in_steps

_SLANTED_FLOOR = 1 / 32
"""ULMFiT's ratio of the lowest rate to the highest."""


class Position(NamedTuple):
    """Where in a run a step lies that comes after the warm-up."""

    step: int
    """The step's number, counting from 1."""
    warmup: int
    """The number of steps in the warm-up."""
    total: int
    """The number of steps in the run, or in the phase if that has a schedule of its own."""
    cooldown: int = 0
    """The number of steps in the cool-down, for a schedule that has one."""

    @property
    def elapsed(self) -> float:
        """The share of the steps after the warm-up that come before this one. It starts at 0 and stays below 1."""
        return (self.step - self.warmup - 1) / (self.total - self.warmup)


class Schedule(NamedTuple):
    """The shape of the learning rate, in shares of its peak."""

    after_warmup: Callable[[Position], float]
    warmup_from: float = 0.0


def linear(at: Position) -> float:
    return 1 - at.elapsed


def cosine(at: Position) -> float:
    return (1 + math.cos(math.pi * at.elapsed)) / 2


def constant(at: Position) -> float:
    return 1.0


def inverse_sqrt(at: Position) -> float:
    return math.sqrt(max(at.warmup, 1) / at.step)


def slanted_triangular(at: Position) -> float:
    return 1 - (1 - _SLANTED_FLOOR) * at.elapsed


def warmup_stable_decay(at: Position) -> float:
    """Until the cool-down the rate does not depend on the length of the run, which can therefore be raised later."""
    return min((at.total - at.step + 1) / (at.cooldown + 1), 1.0)


SCHEDULES = {
    "linear": Schedule(linear),
    "cosine": Schedule(cosine),
    "constant": Schedule(constant),
    "inverse_sqrt": Schedule(inverse_sqrt),
    "slanted_triangular": Schedule(slanted_triangular, warmup_from=_SLANTED_FLOOR),
    "wsd": Schedule(warmup_stable_decay),
}


def learning_rate(train: Train, step: int, total: int) -> float:
    """Return the rate of a step, counting from 1. Neither the first step nor the last has a rate of 0."""
    if any(phase.lr or phase.warmup is not None for phase in train.phases):
        return _rate_within_its_phase(train, step)
    schedule = SCHEDULES[train.schedule]
    warmup = in_steps(train.warmup, total)
    if step <= warmup:
        floor = schedule.warmup_from
        return train.lr * (floor * warmup + (1 - floor) * step) / warmup
    return train.lr * schedule.after_warmup(Position(step, warmup, total, in_steps(train.cooldown, total)))


def _rate_within_its_phase(train: Train, step: int) -> float:
    """Each phase runs through the whole schedule by itself."""
    phases = zip(train.phases, train.phase_steps(), strict=True)
    phase, steps = next((phase, steps) for phase, steps in phases if step in steps)
    own = phase.model_dump(include={"lr", "warmup"}, exclude_none=True) | {"phases": ()}
    return learning_rate(train.model_copy(update=own), step + 1 - steps.start, len(steps))
