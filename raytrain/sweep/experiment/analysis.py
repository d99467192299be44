"""Reading a sweep's trials as Tune's results, from `sweep.json` and the trials' own run folders."""

import math
from typing import Any

from ray.tune import ResultGrid
from ray.tune.experiment import Trial as TuneTrial

from raytrain.cluster.compat.tune import TrialSnapshot, TuneTrialFactory
from raytrain.errors import InputError
from raytrain.runs import manifest
from raytrain.runs.events import Evaluated
from raytrain.runs.layout import PROVENANCE, RESULT
from raytrain.runs.logs import read_events
from raytrain.storage import Location
from raytrain.storage.location import without_nan
from raytrain.storage.retries import in_parallel
from raytrain.sweep.experiment.filesystem import filesystem_and_path
from raytrain.sweep.state import TRIALS, Setting, SweepState, Trial

TUNE = "tune"
"""The folder, in a sweep's, that has Tune's files for each trial."""
THREADS = 16

Scores = dict[str, float | None]

_TUNE_STATUSES = {
    "running": TuneTrial.RUNNING,
    "paused": TuneTrial.PAUSED,
    "finished": TuneTrial.TERMINATED,
    "pruned": TuneTrial.TERMINATED,
    "failed": TuneTrial.ERROR,
}


class TrialHistory:
    """A trial's evaluations and its latest checkpoint. A new one reads them from the trial's run folder."""

    def __init__(self, folder: Location, state: SweepState, setting: Setting, trial: Trial) -> None:
        self.trial = trial
        self.config = setting.config_of(trial)
        self.metric = state.goals[setting.variant].metric
        self.run = folder / TRIALS / trial.name
        self.checkpoint_step = 0
        self._checkpoint: str | None = None
        self._evaluations: dict[int, Scores] = {}
        self._final: Scores | None = None
        self.reload()

    @property
    def tune_status(self) -> str:
        return str(_TUNE_STATUSES.get(self.trial.state, TuneTrial.PENDING))

    def reload(self) -> None:
        self._evaluations = {}
        for event in read_events(self.run):
            if isinstance(event, Evaluated):
                self.add_evaluation(event.step, event.metrics)
        result = (self.run / RESULT).read_json() if self.trial.status == "finished" else None
        self._final = result["metrics"].get("dev") if result else None
        self.find_checkpoint()

    def add_evaluation(self, step: int, scores: Scores) -> None:
        """Add an evaluation. If the run has gone back to a checkpoint, it replaces those that are being redone."""
        while self._evaluations and next(reversed(self._evaluations)) >= step:
            self._evaluations.popitem()
        self._evaluations[step] = scores

    def find_checkpoint(self) -> None:
        """Look for the trial's model or, until it has one, for its newest complete checkpoint."""
        if self.trial.status == "finished" and (self.run / "model" / PROVENANCE).is_file():
            self._checkpoint = "model"
            self.checkpoint_step = self.trial.step
            return
        complete = [name for name, whole in manifest.list_checkpoints(self.run / "checkpoints").items() if whole]
        self._checkpoint = f"checkpoints/{complete[0]}" if complete else None
        self.checkpoint_step = manifest.step_of(complete[0]) if complete else 0

    def snapshot(self, status: str) -> TrialSnapshot:
        name = self.trial.name
        results = self._results()
        before_checkpoint = [result for result in results if result["step"] <= self.checkpoint_step]
        unscored = self._result({self.metric: None}, self.checkpoint_step, 0)
        return TrialSnapshot(
            name=name,
            folder=f"{TUNE}/{name}",
            config=self.config,
            status=status,
            results=results,
            checkpoint=f"{TRIALS}/{name}/{self._checkpoint}" if self._checkpoint else None,
            checkpoint_metrics=before_checkpoint[-1] if before_checkpoint else unscored,
        )

    def _results(self) -> list[dict[str, Any]]:
        """Return one result for each evaluation and one more for the kept model, so that Tune's "last" is its score."""
        results = [
            self._result(scores, step, iteration)
            for iteration, (step, scores) in enumerate(self._evaluations.items(), start=1)
        ]
        if self._final is not None:
            results.append(self._result(self._final, self.trial.step, len(results) + 1) | {"done": True})
        return results

    def _result(self, scores: Scores, step: int, iteration: int) -> dict[str, Any]:
        # Our files have null for NaN. Tune would skip a None, and rank a trial that has diverged by its earlier score.
        numbers = {name: math.nan if value is None else value for name, value in without_nan(scores).items()}
        return numbers | {
            "step": step,
            "training_iteration": iteration,
            "trial_id": self.trial.name,
            "done": False,
            "config": self.config,
        }


def read_histories(folder: Location, state: SweepState, trials: list[tuple[Setting, Trial]]) -> list[TrialHistory]:
    return in_parallel(lambda pair: TrialHistory(folder, state, *pair), trials, threads=THREADS)


def read_result_grid(folder: Location) -> ResultGrid:
    """Return a sweep's trials as they stand now. If all variants have one metric, it is the grid's default."""
    state = SweepState.read(folder)
    if state is None:
        raise InputError(f"There is no sweep at {folder}.")
    snapshots = [history.snapshot(history.tune_status) for history in read_histories(folder, state, state.trials())]
    factory = TuneTrialFactory(*filesystem_and_path(folder))
    goals = set(state.goals.values())
    if len(goals) != 1:
        return factory.result_grid(snapshots, None, None)
    (goal,) = goals
    return factory.result_grid(snapshots, goal.metric, "min" if goal.lower_is_better else "max")
