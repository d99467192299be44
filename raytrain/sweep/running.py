"""One sweep, from its file to its winners, whether it is new, interrupted, grown or already finished."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from raytrain.config.sweep import Sweep
from raytrain.errors import InputError, Stopped, TrainingError
from raytrain.pipeline import mending, outages
from raytrain.pipeline.stopping import StopSignal
from raytrain.storage import Location
from raytrain.storage.layout import JOB, RESULT, STAGES, SWEEP
from raytrain.storage.lease import Lease
from raytrain.storage.notices import warn, warnings_to
from raytrain.storage.retries import in_parallel
from raytrain.sweep.recipes import Recipes
from raytrain.sweep.record import TRIALS, Record
from raytrain.sweep.results import SweepResult, conclude
from raytrain.training.journal import Watcher
from raytrain.training.status import Status

if TYPE_CHECKING:
    from raytrain.sweep.conductor import Conductor


class SweepWatcher(Watcher):
    def links(self, dashboard: str | None, tensorboard: str) -> None: ...
    def trials(self, record: Record, running: dict[str, Status]) -> None: ...


Pool = Callable[[Recipes, "Conductor", SweepWatcher, Callable[[], bool]], None]
"""Where trials run. It carries out the conductor's orders until that is finished."""


def on_ray_tune(recipes: Recipes, conductor: "Conductor", watcher: SweepWatcher, stopping: Callable[[], bool]) -> None:
    from raytrain.sweep.on_tune import run_trials

    run_trials(recipes, conductor, watcher, stopping)


def run_sweep(recipes: Recipes, watcher: SweepWatcher, pool: Pool = on_ray_tune, retry: bool = False) -> SweepResult:
    """With `retry`, trials that failed before are tried again."""
    folder, stop = recipes.folder, StopSignal()
    with stop.handled(at_once=True), warnings_to(watcher.warn), outages.explaining_a_full_disk():
        watcher.note(f"{recipes.sweep.name}: reading the models and the data")
        from raytrain.sweep.analysis import publish  # these bring torch and Ray in, which takes seconds
        from raytrain.sweep.conductor import Conductor
        from raytrain.sweep.orders import HALTS, Orders

        _record_of(recipes)  # a different sweep is refused without waiting for the lease
        with (
            outages.giving_up_after_a_stop(stop.received),
            Lease(folder, on_wait=watcher.note) as lease,
            lease.guarding_retries(),
        ):
            record = _record_of(recipes)
            _reopen_damaged_trials(record, folder)
            orders = Orders(recipes, record, watcher.warn)
            orders.check()
            orders.refuse_changes()
            for _, trial in record.trials():
                if retry and trial.status == "failed":
                    trial.status, trial.error = "pending", None
            conductor = Conductor(recipes, record, orders, lease.check)

            def stopping() -> bool:
                """A pool asks this all the time, even when no trial reports."""
                conductor.notice_silence()
                return stop.received()

            if not conductor.finished:
                (folder / RESULT).delete()
                with stop.handled(at_once=False):
                    pool(recipes, conductor, watcher, stopping)
            (folder / HALTS).delete()
            publish(record, folder)
            watcher.trials(record, {})
            if not all(trial.over for _, trial in record.trials()):
                raise Stopped("Stopped. Repeat the command to resume the sweep.")
            result = conclude(recipes, record)
    if not (result.best or result.winners):
        reason = next((trial["error"] for trial in result.trials if trial["error"]), "every score was NaN")
        raise TrainingError(f"No setting finished on all its seeds. The first reason: {reason}")
    return result


def _reopen_damaged_trials(record: Record, folder: Location) -> None:
    """A finished trial runs again if its result is damaged. One whose result is gone does so only if it has won."""
    trials = folder / TRIALS
    runs = [trials / name for name in sorted({file.partition("/")[0] for file in trials.files()})]
    found = in_parallel(mending.discard_damaged_records, runs, threads=16)
    again = {run.name for run, damaged in zip(runs, found, strict=True) if RESULT in damaged}
    for variant in record.goals:
        for winner in map(record.best_trial, record.ranked(variant)[:1]):
            if winner.name not in again and not (trials / winner.name / RESULT).is_file():
                warn(f"{trials / winner.name} has lost its {RESULT}, so that trial finishes again.")
                again.add(winner.name)
    for _, trial in record.trials():
        if trial.name in again and trial.status == "finished":
            trial.status = "pending"


def _record_of(recipes: Recipes) -> Record:
    """A sweep may grow, by seeds, trials, time, variants and options of its grid. Nothing else may change."""
    sweep, folder = recipes.sweep, recipes.folder
    record = Record.read(folder)
    if not (folder / SWEEP).is_file() and ((folder / JOB).is_file() or (folder / STAGES).is_file()):
        raise InputError(f"{folder} holds a run. Give the sweep another name (name=...).")
    if record is None or all(trial.status in ("pending", "failed") and not trial.step for _, trial in record.trials()):
        return Record(sweep.name, _definition(sweep))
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
