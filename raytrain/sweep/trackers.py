"""A sweep's experiment trackers. They run on the driver, and each trial is one run in them."""

from collections.abc import Mapping
from typing import Any

from raytrain.config.sweep import Sweep
from raytrain.runs.tracking.callback import (
    SECONDS_AFTER_A_STOP,
    SECONDS_AT_THE_END,
    TrackerWarnings,
    check_trackers,
    syncs_for,
)
from raytrain.runs.tracking.history import as_params, job_params
from raytrain.runs.tracking.sync import TrackerSync
from raytrain.runs.tracking.tracker import TrackedRun
from raytrain.storage import Location, locate
from raytrain.storage.notices import warn
from raytrain.sweep.state import TRIALS, SweepState
from raytrain.sweep.trial_planner import TrialSpec
from raytrain.sweep.trial_runner import TrialReport

_FINAL_STATES = {"finished": "finished", "pruned": "stopped", "failed": "failed"}
"""How a trial that is over ends in a tracker, by its status."""


class SweepTrackers:
    """Follows each trial's logs from its first report to its last. A sweep with no `trackers` uses its job's."""

    def __init__(self, sweep: Sweep) -> None:
        check_trackers(sweep.trackers)
        self._sweep_name = sweep.name
        self._own_trackers = sweep.trackers
        self._trackers: Mapping[Any, Any] = sweep.trackers
        self._folder: Location | None = None
        self._warnings = TrackerWarnings(warn)
        self._syncs: dict[str, list[TrackerSync]] = {}
        self._running: set[str] = set()

    def on_report(self, spec: TrialSpec, report: TrialReport) -> None:
        """Take note of a report from a trial or a shared stage. This never waits for a tracker."""
        if report.name not in self._running:
            self._start(report.name, spec)
        if report.ending:
            self._running.remove(report.name)
            for sync in self._syncs[report.name]:
                sync.end(report.ending)
        self._warnings.problems(self._syncs[report.name])

    def close(self) -> None:
        """Wait for the trackers to take what is left, and then fill in any trial that they have missed."""
        for name in self._running:
            for sync in self._syncs[name]:
                sync.end("stopped")
        syncs = [sync for of_trial in self._syncs.values() for sync in of_trial]
        if not syncs or self._folder is None:
            return
        state = SweepState.read(self._folder)
        complete = state is not None and all(trial.status in _FINAL_STATES for _, trial in state.trials())
        self._warnings.wait_for(syncs, SECONDS_AT_THE_END if complete else SECONDS_AFTER_A_STOP)
        if complete and not any(sync.is_running for sync in syncs):
            self.catch_up(self._folder, self._trackers)

    def catch_up(self, folder: Location, job_trackers: Mapping[Any, Any]) -> None:
        """Give the trackers whatever they lack of the trials that are over. Give up at the first that fails."""
        trackers = self._own_trackers or job_trackers
        state = SweepState.read(folder) if trackers else None
        if state is None:
            return
        for setting, trial in state.trials():
            if trial.status not in _FINAL_STATES:
                continue
            ending = _FINAL_STATES[trial.status]
            params = as_params(setting.values | {"seed": trial.seed})
            run = self._tracked_run(folder / TRIALS / trial.name, params)
            syncs = [sync for sync in syncs_for(trackers, run) if not sync.has_ended_as(ending)]
            for sync in syncs:
                sync.end(ending)
                sync.start()
            if not self._warnings.wait_for(syncs):
                return

    def _start(self, name: str, spec: TrialSpec) -> None:
        job = spec.run_spec.job
        self._trackers = self._own_trackers or job.trackers
        self._folder = locate(job.storage.removesuffix(f"/{TRIALS}"))
        self._warnings.ignored_settings(self._trackers)
        params = as_params(spec.values) if spec.values else job_params(job)
        earlier = {sync.name: sync for sync in self._syncs.get(name, ())}  # PBT pauses a trial, and starts it again
        self._syncs[name] = syncs_for(self._trackers, self._tracked_run(spec.run_spec.run, params))
        self._running.add(name)
        for sync in self._syncs[name]:
            sync.start(after=earlier.get(sync.name))

    def _tracked_run(self, folder: Location, params: Mapping[str, Any]) -> TrackedRun:
        return TrackedRun(folder, folder.name, experiment=self._sweep_name, group=self._sweep_name, params=params)
