"""One sweep, from its file to its winners, whether it is new, interrupted, grown or already finished."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from raytrain.config.sweep import Sweep
from raytrain.errors import InputError, Stopped, TrainingError
from raytrain.pipeline import outages
from raytrain.pipeline.signals import StopSignal
from raytrain.runs import repair
from raytrain.runs.layout import JOB, RESULT, STAGES, SWEEP
from raytrain.runs.lease import Lease
from raytrain.runs.status import Status
from raytrain.runs.writer import Callback
from raytrain.storage import Location
from raytrain.storage.notices import warn, warnings_to
from raytrain.storage.retries import in_parallel
from raytrain.sweep.results import SweepResult, conclude
from raytrain.sweep.state import TRIALS, SweepState
from raytrain.sweep.trial_jobs import TrialJobs

if TYPE_CHECKING:
    from raytrain.sweep.controller import SweepController


class SweepCallback(Callback):
    def links(self, dashboard: str | None, tensorboard: str) -> None: ...
    def trials(self, record: SweepState, running: dict[str, Status]) -> None: ...


Pool = Callable[[TrialJobs, "SweepController", SweepCallback, Callable[[], bool]], None]
"""Where trials run. It carries out the conductor's orders until that is finished."""


def on_ray_tune(
    recipes: TrialJobs, controller: "SweepController", callback: SweepCallback, stopping: Callable[[], bool]
) -> None:
    from raytrain.sweep.tune.tuner import run_trials

    run_trials(recipes, controller, callback, stopping)


def run_sweep(
    recipes: TrialJobs, callback: SweepCallback, pool: Pool = on_ray_tune, retry: bool = False
) -> SweepResult:
    """With `retry`, trials that failed before are tried again."""
    folder, stop = recipes.folder, StopSignal()
    with stop.handled(at_once=True), warnings_to(callback.warn), outages.explaining_a_full_disk():
        callback.note(f"{recipes.sweep.name}: reading the models and the data")
        from raytrain.sweep.controller import SweepController
        from raytrain.sweep.trial_planner import HALTS, TrialPlanner
        from raytrain.sweep.tune.analysis import publish
        from raytrain.sweep.tune.trackers import SweepTrackers

        _record_of(recipes)  # a different sweep is refused without waiting for the lease
        with (
            outages.giving_up_after_a_stop(stop.received),
            Lease(folder, on_wait=callback.note) as lease,
            lease.guarding_retries(),
        ):
            record = _record_of(recipes)
            _reopen_damaged_trials(record, folder)
            orders = TrialPlanner(recipes, record, callback.warn)
            orders.check()
            orders.refuse_changes()
            for _, trial in record.trials():
                if retry and trial.status == "failed":
                    trial.status, trial.error = "pending", None
            controller = SweepController(recipes, record, orders, lease.check)

            def stopping() -> bool:
                """A pool asks this all the time, even when no trial reports."""
                controller.notice_silence()
                return stop.received()

            if not controller.finished:
                (folder / RESULT).delete()
                with stop.handled(at_once=False):
                    pool(recipes, controller, callback, stopping)
            else:
                SweepTrackers(recipes.sweep).catch_up(folder, recipes.chain(*recipes.probes()[0], 0)[-1].trackers)
            (folder / HALTS).delete()
            publish(record, folder)
            callback.trials(record, {})
            if not all(trial.over for _, trial in record.trials()):
                raise Stopped("Stopped. Repeat the command to resume the sweep.")
            result = conclude(recipes, record)
    if not (result.best or result.winners):
        reason = next((trial["error"] for trial in result.trials if trial["error"]), "every score was NaN")
        raise TrainingError(f"No setting finished on all its seeds. The first reason: {reason}")
    return result


def _reopen_damaged_trials(record: SweepState, folder: Location) -> None:
    """A finished trial runs again if its result is damaged. One whose result is gone does so only if it has won."""
    trials = folder / TRIALS
    runs = [trials / name for name in sorted({file.partition("/")[0] for file in trials.files()})]
    found = in_parallel(repair.discard_damaged_records, runs, threads=16)
    again = {run.name for run, damaged in zip(runs, found, strict=True) if RESULT in damaged}
    for variant in record.goals:
        for winner in map(record.best_trial, record.ranked(variant)[:1]):
            if winner.name not in again and not (trials / winner.name / RESULT).is_file():
                warn(f"{trials / winner.name} has lost its {RESULT}, so that trial finishes again.")
                again.add(winner.name)
    for _, trial in record.trials():
        if trial.name in again and trial.status == "finished":
            trial.status = "pending"


def _record_of(recipes: TrialJobs) -> SweepState:
    """A sweep may grow, by seeds, trials, time, variants and options of its grid. Nothing else may change."""
    sweep, folder = recipes.sweep, recipes.folder
    record = SweepState.read(folder)
    if not (folder / SWEEP).is_file() and ((folder / JOB).is_file() or (folder / STAGES).is_file()):
        raise InputError(f"{folder} holds a run. Give the sweep another name (name=...).")
    if record is None or all(trial.status in ("pending", "failed") and not trial.step for _, trial in record.trials()):
        return SweepState(sweep.name, _definition(sweep))
    now = _definition(sweep)
    changes = [f"{key} has changed" for key in record.definition | now if record.definition.get(key) != now.get(key)]
    for setting, trial in record.trials():
        changes += [f"the variant {setting.variant} is gone"] * (setting.variant not in sweep.each_variant)
        changes += [f"seed {trial.seed} is gone"] * (trial.seed not in sweep.seeds)
        gone = [
            name
            for name in sweep.grid
            if name in setting.values and setting.values[name] not in sweep.grid[name].options
        ]
        changes += [f"the option {setting.values[name]} of {name} is gone" for name in gone]
    if changes:
        raise InputError(
            f"{folder} holds a different sweep:\n  "
            + "\n  ".join(dict.fromkeys(changes))
            + "\nUndo the change to resume it, give this sweep another name (name=...), or delete that folder."
        )
    return record


def _definition(sweep: Sweep) -> dict[str, Any]:
    fixed = sweep.model_dump(mode="json", include={"stage", "search", "search_seed", "scheduler"})
    if sweep.scheduler:
        fixed |= {"the first seed": sweep.seeds[0]} | (
            {"trials": sweep.trials} if sweep.scheduler.kind == "pbt" else {}
        )
    ranges = {
        name: each.bounds and each.model_dump(mode="json", exclude_none=True) for name, each in sweep.space.items()
    }
    return fixed | {
        f"space.{name}": ranges[name] or ("grid" if each.grid else each.options) for name, each in sweep.space.items()
    }
