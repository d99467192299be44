"""MLflow and Weights & Biases, through Ray's own callbacks. They are given settings and scores, and no files."""

import importlib.util
import pkgutil
from typing import Any

from raytrain.config.sweep import Sweep
from raytrain.errors import InputError
from raytrain.sweep.trial_planner import TrialSpec
from raytrain.sweep.trial_runner import TrialReport

_CALLBACKS = {
    "mlflow": ("ray.air.integrations.mlflow:MLflowLoggerCallback", "experiment_name"),
    "wandb": ("ray.air.integrations.wandb:WandbLoggerCallback", "project"),
}


class Tracker:
    """Shows a callback a trial's values in place of Tune's config, and its evaluations alone."""

    def __init__(self, callback: Any) -> None:
        self._callback, self._started = callback, set[str]()
        callback.setup()

    def hear(self, trial: Any, order: TrialSpec, report: TrialReport) -> None:
        config, trial.config = trial.config, dict(order.values)
        try:
            if trial.trial_id not in self._started:
                self._started.add(trial.trial_id)
                self._callback.log_trial_start(trial)
            if report.dev:
                scores = {f"dev/{name}": value for name, value in report.dev.items() if value is not None}
                self._callback.log_trial_result(report.step, trial, scores | {"training_iteration": report.step})
            if report.ending:
                self._callback.log_trial_end(trial, failed=report.ending == "failed")
        finally:
            trial.config = config

    def close(self, trials: Any) -> None:
        self._callback.on_experiment_end(trials)


def trackers_of(sweep: Sweep) -> list[Tracker]:
    trackers = []
    for name, settings in sweep.trackers.items():
        if not importlib.util.find_spec(name):
            raise InputError(f"trackers.{name} needs its library: pip install 'raytrain[{name}]'")
        path, named_by = _CALLBACKS[name]
        try:
            callback = pkgutil.resolve_name(path)(**{named_by: sweep.name} | (settings or {}))
        except TypeError as error:
            raise InputError(f"trackers.{name}: {error}.") from None
        trackers.append(Tracker(callback))
    return trackers
