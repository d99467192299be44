"""The trackers of a job: checking them, following its run with them, and filling them in after it has finished."""

import importlib.util
import math
import time
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from raytrain.config.job import Job
from raytrain.config.trackers import SETTINGS, parse_trackers
from raytrain.errors import InputError
from raytrain.runs.callbacks import Callback, CallbackList
from raytrain.runs.lease import Lease
from raytrain.runs.status import Status
from raytrain.runs.tracking.history import job_params
from raytrain.runs.tracking.mlflow import MlflowTracker
from raytrain.runs.tracking.sync import TrackerSync
from raytrain.runs.tracking.tracker import TrackedRun, Tracker
from raytrain.runs.tracking.wandb import WandbTracker
from raytrain.storage import Location, locate

TRACKERS: dict[str, type[Tracker]] = {"mlflow": MlflowTracker, "wandb": WandbTracker}

SECONDS_AT_THE_END = 60
"""The longest that the end of a run waits for a tracker which is still taking in its steps."""
SECONDS_AFTER_A_STOP = 10


def check_trackers(trackers: Mapping[Any, Any]) -> None:
    """Raise `InputError` if a tracker has a wrong setting or its library is not installed. Nothing is contacted."""
    for name in parse_trackers(trackers):
        spec = importlib.util.find_spec(name)
        if spec is None or spec.origin is None:  # the `wandb` folder of an earlier run looks like a package
            raise InputError(f"trackers.{name} needs its library: pip install 'raytrain[{name}]'")


def syncs_for(trackers: Mapping[Any, Any], run: TrackedRun) -> list[TrackerSync]:
    """Return a sync for each tracker that is on. None of them has been started."""
    return [TrackerSync(name, TRACKERS[name](settings, run)) for name, settings in parse_trackers(trackers).items()]


class TrackerWarnings:
    """Tells the user what is wrong with a tracker, once for each tracker."""

    def __init__(self, warn: Callable[[str], None]) -> None:
        self._warn = warn
        self._warned: set[str] = set()

    def ignored_settings(self, trackers: Mapping[Any, Any]) -> None:
        for name, keys in trackers.items():
            for key in SETTINGS[name].IGNORED:
                if isinstance(keys, dict) and keys.get(key):
                    self._once(f"{name}.{key}", f"trackers.{name}.{key} has no effect, and can be removed.")

    def problems(self, syncs: Iterable[TrackerSync]) -> None:
        for sync in syncs:
            problem = sync.problem()
            if problem and not sync.succeeded:
                self._behind(sync.name, problem)

    def wait_for(self, syncs: list[TrackerSync], seconds: float = math.inf) -> bool:
        """Wait for syncs that have been told to end, and warn of those that do not. Return whether all did."""
        deadline = time.monotonic() + seconds
        try:
            for sync in syncs:
                if not sync.wait(deadline):
                    self._behind(sync.name, sync.problem() or "it is slow")
        finally:
            for sync in syncs:
                sync.abandon()
        return all(sync.succeeded for sync in syncs)

    def _behind(self, name: str, problem: str) -> None:
        self._once(
            name,
            f"The tracker {name} is behind: {problem}. Training is not affected. The tracker catches up when it "
            "answers again or, if the run has ended by then, when you repeat the command.",
        )

    def _once(self, topic: str, text: str) -> None:
        if topic not in self._warned:
            self._warned.add(topic)
            self._warn(text)


class TrackerCallback(Callback):
    """Keeps a job's trackers level with its run, from `on_start` to `on_end`."""

    def __init__(self, trackers: Mapping[str, Any], console: Callback) -> None:
        self._trackers = trackers
        self._console = console
        self._warnings = TrackerWarnings(console.warn)
        self._syncs: list[TrackerSync] = []

    def on_start(self, job: Job, folder: str) -> None:
        self._warnings.ignored_settings(self._trackers)
        for sync in syncs_for(self._trackers, _tracked_run(job, locate(folder))):
            sync.expect_a_restart()
            sync.start()
            self._syncs.append(sync)

    def on_status(self, status: Status) -> None:
        self._warnings.problems(self._syncs)

    def on_end(self, status: Status) -> None:
        if status.state == "interrupted":  # the run, and with it the tracker's, may be another driver's now
            for sync in self._syncs:
                sync.abandon()
            return
        for sync in self._syncs:
            sync.end(status.state)
        self._console.note(f"{status.name}: sending the last steps to {' and '.join(self._trackers)}")
        self._warnings.wait_for(self._syncs, SECONDS_AFTER_A_STOP if status.state == "stopped" else SECONDS_AT_THE_END)


def with_trackers(job: Job, callback: Callback) -> Callback:
    """Return the callback together with the job's trackers, if it has any."""
    if not parse_trackers(job.trackers):
        return callback
    return CallbackList([TrackerCallback(job.trackers, callback)], console=callback)


def track_finished_run(job: Job, run: Location, console: Callback) -> None:
    """Give the job's trackers whatever they lack of a run that has already finished."""
    if not job.trackers:
        return
    syncs = [sync for sync in syncs_for(job.trackers, _tracked_run(job, run)) if not sync.has_ended_as("finished")]
    if not syncs:
        return
    with Lease(run, on_wait=console.note):  # or two commands could both send the same steps
        console.note(f"{job.path}: sending the run to {' and '.join(sync.name for sync in syncs)}")
        for sync in syncs:
            sync.end("finished")
            sync.start()
        TrackerWarnings(console.warn).wait_for(syncs)


def _tracked_run(job: Job, folder: Location) -> TrackedRun:
    group = job.name if job.stage else None
    return TrackedRun(folder, name=job.path, experiment=job.name, group=group, params=job_params(job))
