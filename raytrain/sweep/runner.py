"""One sweep, from its file to its winners, whether it is new, interrupted, grown or already finished."""

from collections.abc import Callable, Iterable
from contextlib import closing
from typing import TYPE_CHECKING, Any

from raytrain.config.sweep import Sweep
from raytrain.errors import InputError, Stopped, TrainingError
from raytrain.pipeline import outages
from raytrain.pipeline.presence import present_in_storage
from raytrain.pipeline.signals import StopSignal
from raytrain.runs import repair
from raytrain.runs.layout import JOB, RESULT, STAGES, SWEEP
from raytrain.runs.lease import Lease
from raytrain.storage import Location
from raytrain.storage.local import scratch_folder
from raytrain.storage.notices import warn, warnings_to
from raytrain.storage.retries import in_parallel
from raytrain.sweep.callback import SweepCallback
from raytrain.sweep.results import SweepResult, write_result
from raytrain.sweep.state import TRIALS, SweepState
from raytrain.sweep.trial_jobs import TrialJobs

if TYPE_CHECKING:
    from raytrain.sweep.driver import SweepDriver

Pool = Callable[["SweepDriver"], None]
"""A pool executes a sweep's runs until its controller is finished."""


def on_ray_tune(driver: "SweepDriver") -> None:
    """Execute the runs in Ray Tune's actors. This is the pool of every sweep outside the tests."""
    from raytrain.sweep.tune.tuner import run_trials

    run_trials(driver)


def run_sweep(
    jobs: TrialJobs,
    callback: SweepCallback,
    pool: Pool = on_ray_tune,
    retry: bool = False,
    tune_callbacks: Iterable[Any] = (),
    overrule_stop: bool = True,
) -> SweepResult:
    """Run or resume a sweep. With `retry`, trials that failed before are tried again.

    `tune_callbacks` are instances of `ray.tune.Callback`, in addition to those that the sweep file names. With
    `overrule_stop`, an earlier `raytrain stop` no longer counts.
    """
    folder = jobs.folder
    stop = StopSignal()
    with (
        warnings_to(callback.warn),
        present_in_storage(folder, "sweep", overrule_stop),
        stop.handled(at_once=True),
        outages.explaining_a_full_disk(),
    ):
        callback.note(f"{jobs.sweep.name}: reading the models and the data")
        from raytrain.sweep.controller import SweepController  # these bring torch and Ray in, which takes seconds
        from raytrain.sweep.driver import SweepDriver
        from raytrain.sweep.experiment.callbacks import TuneCallbacks
        from raytrain.sweep.experiment.publisher import TuneExperiment
        from raytrain.sweep.trackers import SweepTrackers
        from raytrain.sweep.trial_planner import STOP_FILES, TrialPlanner

        callbacks = TuneCallbacks(jobs.sweep.callbacks, tune_callbacks)
        trackers = SweepTrackers(jobs.sweep)
        _open_state(jobs)  # a different sweep is refused without waiting for the lease
        with (
            outages.giving_up_after_a_stop(stop.received),
            Lease(folder, on_wait=callback.note) as lease,
            lease.guarding_retries(),
            scratch_folder() as scratch,
        ):
            state = _open_state(jobs)
            _reopen_damaged_trials(state, folder)
            planner = TrialPlanner(jobs, state, callback.warn)
            planner.check()
            planner.refuse_changes()
            if retry:
                _reopen_failed_trials(state)
            controller = SweepController(jobs, state, planner, lease.check)
            experiment = TuneExperiment(state, folder, callbacks, scratch, lease.check)
            if not controller.finished:
                (folder / RESULT).delete()
                with closing(trackers), stop.handled(at_once=False):
                    pool(SweepDriver(jobs, controller, experiment, trackers, callback, stop.received))
            else:
                variant, values = jobs.probes()[0]
                trackers.catch_up(folder, jobs.chain(variant, values, 0)[-1].trackers)
            (folder / STOP_FILES).delete()
            experiment.flush()
            callback.trials(state, {})
            if not all(trial.has_ended for _, trial in state.trials()):
                raise callbacks.error or Stopped("Stopped. Repeat the command to resume the sweep.")
            result = write_result(jobs, state)
    if callbacks.error:
        raise callbacks.error
    if not (result.best or result.winners):
        reason = next((trial["error"] for trial in result.trials if trial["error"]), "every score was NaN")
        raise TrainingError(f"No setting finished on all its seeds. The first reason: {reason}")
    return result


def check_sweep(jobs: TrialJobs, warn: Callable[[str], None]) -> None:
    """Raise `InputError` for whatever would stop the sweep before its first trial. This needs no cluster."""
    from raytrain.sweep.experiment.callbacks import TuneCallbacks
    from raytrain.sweep.trial_planner import TrialPlanner

    TuneCallbacks(jobs.sweep.callbacks, ())
    planner = TrialPlanner(jobs, _open_state(jobs), warn)
    planner.check()
    planner.refuse_changes()


def _reopen_failed_trials(state: SweepState) -> None:
    for _, trial in state.trials():
        if trial.status == "failed":
            trial.status = "pending"
            trial.error = None


def _reopen_damaged_trials(state: SweepState, folder: Location) -> None:
    """Have a finished trial run again if its result is damaged, or if it has won and its result is gone."""
    trials = folder / TRIALS
    runs = [trials / name for name in sorted({file.partition("/")[0] for file in trials.files()})]
    found = in_parallel(repair.discard_damaged_records, runs, threads=16)
    reopened = {run.name for run, damaged in zip(runs, found, strict=True) if RESULT in damaged}
    for variant in state.goals:
        ranked = state.ranked(variant)
        if not ranked:
            continue
        winner = state.best_trial(ranked[0])
        if winner.name not in reopened and not (trials / winner.name / RESULT).is_file():
            warn(f"{trials / winner.name} has lost its {RESULT}, so that trial finishes again.")
            reopened.add(winner.name)
    for _, trial in state.trials():
        if trial.name in reopened and trial.status == "finished":
            trial.status = "pending"


def _open_state(jobs: TrialJobs) -> SweepState:
    """Return the stored state, or a new one if no trial has made a step. A folder that holds other work is refused."""
    sweep, folder = jobs.sweep, jobs.folder
    state = SweepState.read(folder)
    if not (folder / SWEEP).is_file() and ((folder / JOB).is_file() or (folder / STAGES).is_file()):
        raise InputError(f"{folder} holds a run. Give the sweep another name (name=...).")
    if state is None or all(trial.status in ("pending", "failed") and not trial.step for _, trial in state.trials()):
        return SweepState(sweep.name, _definition(sweep))
    if changes := _forbidden_changes(state, sweep):
        raise InputError(
            f"{folder} holds a different sweep:\n  "
            + "\n  ".join(changes)
            + "\nUndo the change to resume it, give this sweep another name (name=...), or delete that folder."
        )
    return state


def _forbidden_changes(state: SweepState, sweep: Sweep) -> list[str]:
    """Describe how the sweep differs from its state. It may grow by seeds, trials, time, variants and grid options."""
    before = state.definition
    now = _definition(sweep)
    changes = [f"{key} has changed" for key in before | now if before.get(key) != now.get(key)]
    for setting, trial in state.trials():
        if setting.variant not in sweep.each_variant:
            changes.append(f"the variant {setting.variant} is gone")
        if trial.seed not in sweep.seeds:
            changes.append(f"seed {trial.seed} is gone")
        for name, dimension in sweep.grid.items():
            if name in setting.values and setting.values[name] not in dimension.options:
                changes.append(f"the option {setting.values[name]} of {name} is gone")
    return list(dict.fromkeys(changes))


def _definition(sweep: Sweep) -> dict[str, Any]:
    """Return the parts of a sweep file that may not change, as `sweep.json` stores them."""
    definition = sweep.model_dump(mode="json", include={"stage", "search", "search_seed", "scheduler"})
    if sweep.scheduler:
        definition["the first seed"] = sweep.seeds[0]
        if sweep.scheduler.kind == "pbt":
            definition["trials"] = sweep.trials
    for name, dimension in sweep.space.items():
        if dimension.bounds:
            definition[f"space.{name}"] = dimension.model_dump(mode="json", exclude_none=True)
        elif dimension.grid:
            definition[f"space.{name}"] = "grid"
        else:
            definition[f"space.{name}"] = dimension.options
    return definition
