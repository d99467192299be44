"""Ray Tune places, reuses and restarts the actors. The conductor is its search algorithm."""

import logging
import os
import tempfile
import uuid
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter
from ray import tune
from ray.tune.search import Searcher

from raytrain.cluster.dashboard import dashboard_link
from raytrain.cluster.worker_env import WorkerEnv, leave_marker
from raytrain.config.job import is_users_own
from raytrain.distributed.retry_policy import RetryPolicy
from raytrain.errors import RaytrainError
from raytrain.storage import Location
from raytrain.sweep.controller import SweepController
from raytrain.sweep.runner import SweepCallback
from raytrain.sweep.state import TRIALS
from raytrain.sweep.trial_jobs import TrialJobs
from raytrain.sweep.trial_planner import HALTS, TrialSpec
from raytrain.sweep.trial_runner import TrialReport
from raytrain.sweep.tune.actor import TrialActor, TrialConfig
from raytrain.sweep.tune.resources import ResourceBudget, budget_for
from raytrain.sweep.tune.trackers import Tracker, trackers_of

_SETTINGS = {
    "RAY_AIR_NEW_OUTPUT": "0",  # the new one prints every result, whatever `verbose` says
    "TUNE_DISABLE_AUTO_CALLBACK_LOGGERS": "1",  # a run keeps its own logs
    "TUNE_DISABLE_SIGINT_HANDLER": "1",
    "TUNE_DISABLE_STRICT_METRIC_CHECKING": "1",
    "TUNE_GLOBAL_CHECKPOINT_S": "1000000000",
    "TUNE_MAX_PENDING_TRIALS_PG": "64",  # so that an autoscaler sees the demand
    "TUNE_WARN_INSUFFICENT_RESOURCE_THRESHOLD_S": "1000000000",
    "TUNE_WARN_INSUFFICENT_RESOURCE_THRESHOLD_S_AUTOSCALER": "1000000000",
}


def run_trials(
    recipes: TrialJobs, controller: SweepController, callback: SweepCallback, stopping: Callable[[], bool]
) -> None:
    sweep, folder = recipes.sweep, recipes.folder
    trackers = trackers_of(sweep)
    jobs = [job for variant, values in recipes.probes() for job in recipes.chain(variant, values, 0)]
    callback.note("Starting the cluster")
    with (
        tempfile.TemporaryDirectory(prefix="raytrain-") as scratch,
        _environment(_SETTINGS),
        _log(folder, scratch) as log,
    ):
        callback.divert(log)
        with budget_for(jobs, sweep.parallel) as room:
            own_task = any(is_users_own(job.task) or job.distill for job in jobs)
            worker_env = WorkerEnv.capture(str(folder), own_task, leave_marker(folder / HALTS))
            callback.links(dashboard_link(), str(folder / TRIALS))
            listener = _Listener(controller, callback, stopping, trackers)
            logging.getLogger("ray.tune").setLevel(logging.ERROR)
            settings = tune.TuneConfig(
                search_alg=_Search(controller, room, worker_env),
                num_samples=-1,
                reuse_actors=True,
                trial_name_creator=lambda trial: trial.config["parcel"].order.name,
                trial_dirname_creator=lambda trial: trial.trial_id,
            )
            # Tune's own state is thrown away: it is pickles, and the record has all that matters.
            keeping = tune.RunConfig(
                name=f"sweep-{uuid.uuid4().hex[:8]}",
                storage_path=scratch,
                stop=_Stopper(listener),
                failure_config=tune.FailureConfig(max_failures=-1),
                checkpoint_config=tune.CheckpointConfig(checkpoint_at_end=False),
                callbacks=[listener],
                verbose=0,
            )
            tune.Tuner(TrialActor, tune_config=settings, run_config=keeping).fit()
    if listener.error:
        raise listener.error


class _Unsaved:
    """Tune pickles what it is given, to be able to restore it."""

    def __reduce__(self) -> Any:
        return object, ()

    def __deepcopy__(self, _: Any) -> Any:
        return self


class _Search(_Unsaved, Searcher):
    def __init__(self, controller: SweepController, room: ResourceBudget, worker_env: WorkerEnv) -> None:
        super().__init__()
        self._controller, self._room, self._worker_env = controller, room, worker_env

    def suggest(self, trial_id: str) -> Any:
        if len(self._controller.out) >= self._room.parallel:
            return None
        if order := self._controller.next_order(self._has_room):
            return {"parcel": TrialConfig(order, self._room.fit(order.run_spec.job), self._worker_env)}
        return Searcher.FINISHED if self._controller.finished else None

    def _has_room(self, order: TrialSpec) -> bool:
        return self._room.takes(order.run_spec.job, (each.run_spec.job for each in self._controller.out.values()))

    def on_trial_complete(self, trial_id: str, result: Any = None, error: bool = False) -> None:
        """The listener has heard already."""

    def save(self, checkpoint_path: str) -> None:
        """The record is the state."""


class _Listener(_Unsaved, tune.Callback):
    def __init__(
        self,
        controller: SweepController,
        callback: SweepCallback,
        stopping: Callable[[], bool],
        trackers: list[Tracker],
    ) -> None:
        self.controller, self._callback, self._stopping, self._trackers = controller, callback, stopping, trackers
        self.nodes: dict[str, str] = {}
        """Of the orders whose actors are alive."""
        self.error: RaytrainError | None = None
        self._faults: dict[str, RetryPolicy] = defaultdict(RetryPolicy)

    def on_trial_result(self, iteration: int, trials: Any, trial: Any, result: dict[str, Any], **info: Any) -> None:
        report = _REPORT.validate_python(result["report"])
        faults, order = self._faults[report.name], self.controller.out[report.name]
        if report.name not in self.nodes:
            self.nodes[report.name] = result["node"]
            faults.on_worker_started(report.name, result["node"])
        faults.on_progress(report.status.step if report.status else 0)
        if faults.fatal and report.ending:
            report = TrialReport(report.name, ending="failed", error=faults.fatal.message)
        if report.ending:
            del self.nodes[report.name]
        try:
            self.controller.hear(report)
        except RaytrainError as error:  # Tune would turn it into a traceback
            self.error = error
        for tracker in self._trackers:
            tracker.hear(trial, order, report)

    def on_trial_recover(self, iteration: int, trials: Any, trial: Any, **info: Any) -> None:
        order = trial.config["parcel"].order
        if node := self.nodes.pop(order.name, None):
            self._faults[order.name].on_worker_lost(order.name, node)
        if self._faults[order.name].fatal:
            order.halt.write(b"")
        self._callback.warn(f"{order.name} lost its process, and will go on from its last checkpoint.")

    def on_step_end(self, iteration: int, trials: Any, **info: Any) -> None:
        if self._stopping():
            self.controller.stop()
        self._callback.trials(self.controller.record, self.controller.statuses)

    def on_experiment_end(self, trials: Any, **info: Any) -> None:
        for tracker in self._trackers:
            tracker.close(trials)


class _Stopper(_Unsaved, tune.Stopper):
    """After Ctrl-C, an order that still waits for a node is not waited for."""

    def __init__(self, listener: _Listener) -> None:
        self._listener = listener

    def __call__(self, trial_id: str, result: Any) -> bool:
        return False

    def stop_all(self) -> bool:
        return bool(self._listener.error) or (self._listener.controller.stopping and not self._listener.nodes)


_REPORT = TypeAdapter(TrialReport)


@contextmanager
def _environment(settings: dict[str, str]) -> Iterator[None]:
    added = {name: value for name, value in settings.items() if name not in os.environ}
    os.environ.update(added)
    try:
        yield
    finally:
        for name in added:
            del os.environ[name]


@contextmanager
def _log(folder: Location, scratch: str) -> Iterator[Path]:
    log = (folder.path or Path(scratch)) / "ray.log"
    try:
        yield log
    finally:
        if folder.path is None and log.is_file():
            (folder / log.name).upload(log)
