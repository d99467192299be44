"""Everything about a run's state that is not a tensor, and the decisions that follow from it alone."""

import math
from dataclasses import dataclass, field, replace
from typing import Any

from raytrain.config.job import Interval

MAX_SKIPPED_IN_A_ROW = 25
_LOSS_SCALE_GROWS_AFTER = 1000

REPORTED_SPIKE = 6.0
"""How many standard deviations above its mean a loss must be for a run with no `train.skip_spikes` to report it."""
_MAX_SPIKES_IN_A_ROW = 5
_RECENT_STEPS = 50
_MIN_STEPS_FOR_A_SPIKE = 20
_MIN_DEVIATION = 0.03
"""The least deviation, as a share of the highest mean loss so far. Near 0, any hard batch would be a spike."""


@dataclass(frozen=True)
class Progress:
    """How far a run has come, which is the same on every worker. `step` is also the position in the data."""

    step: int = 0
    skipped: int = 0
    """How many steps changed nothing, since their gradient was not finite or their loss was a spike."""
    skipped_in_a_row: int = 0
    """How many of the latest steps in a row were not finite."""
    loss_scale: float = 1.0
    """What the loss is multiplied by before the backward pass. It is above 1 only under fp16."""
    evaluated_step: int = 0
    best_step: int | None = None
    best_value: float | None = None
    evaluations_since_best: int = 0
    dev: dict[str, Any] = field(default_factory=dict)
    """The dev scores of the weights that would be exported now."""
    saved_step: int = 0
    unsaved_seconds: float = 0.0
    losses_seen: int = 0
    loss_mean: float = 0.0
    """A moving average over recent steps, like `loss_variance`."""
    loss_variance: float = 0.0
    highest_loss_mean: float = 0.0
    spikes_in_a_row: int = 0

    @property
    def updates(self) -> int:
        """The number of updates that the optimizer has made."""
        return self.step - self.skipped

    def after_step(self, finite: bool, seconds: float, scaling: bool) -> "Progress":
        """Count a step. With `scaling`, an overflow halves the loss scale, and it doubles at regular intervals."""
        scale = self.loss_scale
        if scaling and not finite:
            scale = max(scale / 2, 1.0)
        elif scaling and (self.step + 1) % _LOSS_SCALE_GROWS_AFTER == 0:
            scale *= 2
        return replace(
            self,
            step=self.step + 1,
            skipped=self.skipped if finite else self.skipped + 1,
            skipped_in_a_row=0 if finite else self.skipped_in_a_row + 1,
            loss_scale=scale,
            unsaved_seconds=self.unsaved_seconds + seconds,
        )

    def spike_above(self, deviations: float) -> float:
        """Return the loss above which the next step is a spike. A rise that lasts is the new level, and no spike."""
        if self.losses_seen < _MIN_STEPS_FOR_A_SPIKE or self.spikes_in_a_row >= _MAX_SPIKES_IN_A_ROW:
            return math.inf
        deviation = max(math.sqrt(self.loss_variance), _MIN_DEVIATION * self.highest_loss_mean)
        return self.loss_mean + deviations * deviation

    def after_loss(self, loss: float, spike: bool, skipped: bool) -> "Progress":
        """Take in a finite loss. A spike stays out of the averages, so that it does not hide the next one."""
        if spike:
            skipped_steps = self.skipped + 1 if skipped else self.skipped
            return replace(self, spikes_in_a_row=self.spikes_in_a_row + 1, skipped=skipped_steps)
        weight = 1 / min(self.losses_seen + 1, _RECENT_STEPS)
        difference = loss - self.loss_mean
        mean = self.loss_mean + weight * difference
        return replace(
            self,
            losses_seen=self.losses_seen + 1,
            loss_mean=mean,
            loss_variance=(1 - weight) * (self.loss_variance + weight * difference**2),
            highest_loss_mean=max(self.highest_loss_mean, abs(mean)),
            spikes_in_a_row=0,
        )

    def after_evaluation(self, value: float, lower_is_better: bool, scores: Any, keep_best: bool) -> "Progress":
        """Take in the `value` of the metric that picks the best model. A tie, like NaN, is not a gain."""
        gain = math.isfinite(value) and (
            self.best_value is None or (value < self.best_value if lower_is_better else value > self.best_value)
        )
        return replace(
            self,
            evaluated_step=self.step,
            best_step=self.step if gain else self.best_step,
            best_value=value if gain else self.best_value,
            evaluations_since_best=0 if gain else self.evaluations_since_best + 1,
            dev=scores if gain or not keep_best or self.best_step is None else self.dev,
        )

    def after_save(self) -> "Progress":
        return replace(self, saved_step=self.step, unsaved_seconds=0.0)

    def evaluation_due(self, every: int, total: int, round_steps: int = 1) -> bool:
        """What falls due within a round of several steps is done at its end."""
        return self.evaluated_step < self.step and (self.step % every < round_steps or self.step == total)

    def save_due(self, every: Interval, round_steps: int = 1) -> bool:
        due = self.step % every.steps < round_steps if every.steps else self.unsaved_seconds >= every.seconds
        return due and self.saved_step < self.step

    def out_of_patience(self, patience: int | None) -> bool:
        return patience is not None and self.evaluations_since_best >= patience
