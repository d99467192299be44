"""Executing a sweep's runs with `ray.tune.Tuner`, which places, reuses and restarts the actors.

Each trial of this `Tuner` is one attempt at one run, and each of its results is a report or a mere heartbeat. So users
are not shown these, but the trials and results of `sweep/experiment`. The controller is the search algorithm.
"""

import logging
import os
import time
import uuid
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter
from ray import tune
from ray.tune.search import Searcher

from raytrain.cluster.compat.tune import keeping_an_idle_actor_only_while
from raytrain.cluster.dashboard import dashboard_link
from raytrain.cluster.grant import current_grant
from raytrain.cluster.worker_env import WorkerEnv, leave_marker
from raytrain.distributed.retry_policy import RetryPolicy
from raytrain.errors import RaytrainError
from raytrain.storage import Location
from raytrain.storage.local import scratch_folder
from raytrain.sweep.driver import SweepDriver
from raytrain.sweep.experiment.callbacks import CALLBACKS_VARIABLE
from raytrain.sweep.share import SweepShare
from raytrain.sweep.state import TRIALS
from raytrain.sweep.trial_planner import STOP_FILES, TrialSpec
from raytrain.sweep.trial_runner import TrialReport
from raytrain.sweep.tune.actor import ActorConfig, TrialActor
from raytrain.sweep.tune.resources import ResourceBudget, budget_for

_TUNE_SETTINGS = {
    "RAY_AIR_NEW_OUTPUT": "0",  # the new one prints every result, whatever `verbose` says
    "TUNE_DISABLE_AUTO_CALLBACK_LOGGERS": "1",  # they would log the heartbeats
    "TUNE_DISABLE_SIGINT_HANDLER": "1",
    "TUNE_DISABLE_STRICT_METRIC_CHECKING": "1",
    "TUNE_GLOBAL_CHECKPOINT_S": "1000000000",
    "TUNE_MAX_PENDING_TRIALS_PG": "64",  # so that an autoscaler sees the demand
    "TUNE_WARN_INSUFFICENT_RESOURCE_THRESHOLD_S": "1000000000",
    "TUNE_WARN_INSUFFICENT_RESOURCE_THRESHOLD_S_AUTOSCALER": "1000000000",
}

_PAUSED_POLL_SECONDS = 0.2

_REPORT = TypeAdapter(TrialReport)


def run_trials(driver: SweepDriver) -> None:
    """Start or join a cluster, and execute the sweep's runs on it until the controller is finished."""
    sweep, folder, callback = driver.jobs.sweep, driver.jobs.folder, driver.callback
    jobs = driver.jobs.every_kind_of_job()
    callback.note("Starting the cluster")
    with scratch_folder() as scratch, _tune_environment(), _ray_log(folder, scratch) as log:
        callback.divert(log)
        with budget_for(jobs, sweep.parallel) as budget:
            own_task = any(job.has_users_code or job.distill for job in jobs)
            worker_env = WorkerEnv.capture(str(folder), own_task, leave_marker(folder / STOP_FILES))
            callback.links(dashboard_link(), str(folder / TRIALS))
            share = SweepShare(current_grant(), driver.controller, jobs, budget.parallel)
            listener = _Listener(driver, share)
            with driver.experiment.running(), keeping_an_idle_actor_only_while(lambda: share.room > 0):
                while not listener.done and _wait_for_room(driver, share):
                    _fit(_Searcher(driver, budget, share, worker_env), listener, scratch)
    if listener.error:
        raise listener.error


def _wait_for_room(driver: SweepDriver, share: SweepShare) -> bool:
    """Wait while the queue has paused the sweep, and return whether there is still work to do."""
    driver.tick()  # Ctrl-C may have come meanwhile, or a callback's setup may have failed
    while share.is_paused and not driver.controller.finished:
        time.sleep(_PAUSED_POLL_SECONDS)
        share.tick({})
        driver.tick()
    return not driver.controller.finished


class _Unsaved:
    """A base for what is given to Tune, which pickles and copies such objects in order to be able to restore them."""

    def __reduce__(self) -> Any:
        return object, ()

    def __deepcopy__(self, _: Any) -> Any:
        return self


class _Searcher(_Unsaved, Searcher):
    """Suggests the controller's next run whenever the cluster can take it."""

    def __init__(self, driver: SweepDriver, budget: ResourceBudget, share: SweepShare, worker_env: WorkerEnv) -> None:
        super().__init__()
        self._driver = driver
        self._controller = driver.controller
        self._budget = budget
        self._share = share
        self._worker_env = worker_env

    def suggest(self, trial_id: str) -> Any:
        if len(self._controller.running) >= self._budget.parallel:
            return None
        self._share.has_more = False
        if spec := self._driver.next_run(self._fits):
            self._share.has_more = True  # until the next call shows otherwise
            cluster = self._share.charge(spec, self._budget.fit(spec.run_spec.job))
            return {"actor": ActorConfig(spec, cluster, self._worker_env)}
        # With no trial left, Tune would wait for the next in a loop that neither frees its actors nor calls back.
        is_paused = self._share.has_more and not self._controller.running
        return Searcher.FINISHED if self._controller.finished or is_paused else None

    def _fits(self, spec: TrialSpec) -> bool:
        if self._share.is_limited:
            return self._share.fits(spec)
        return self._budget.takes(spec.run_spec.job, (each.run_spec.job for each in self._controller.running.values()))

    def on_trial_complete(self, trial_id: str, result: Any = None, error: bool = False) -> None:
        """Do nothing, since the listener has passed the last report on already."""

    def save(self, checkpoint_path: str) -> None:
        """Do nothing, since `sweep.json` holds the state of the search."""


class _Listener(_Unsaved, tune.Callback):
    """Passes the actors' reports to the driver, and fails a run whose actors keep dying."""

    def __init__(self, driver: SweepDriver, share: SweepShare) -> None:
        self._driver = driver
        self._share = share
        self._nodes: dict[str, str] = {}
        """The node of each run whose actor is alive."""
        self.error: RaytrainError | None = None
        self._faults: dict[str, RetryPolicy] = defaultdict(RetryPolicy)

    @property
    def done(self) -> bool:
        """Whether Tune should stop at once. After Ctrl-C, a run that still waits for a node is not waited for."""
        return bool(self.error) or (self._driver.controller.stopping and not self._nodes)

    def on_trial_result(self, iteration: int, trials: Any, trial: Any, result: dict[str, Any], **info: Any) -> None:
        report = _REPORT.validate_python(result["report"])
        faults = self._faults[report.name]
        if report.name not in self._nodes:
            self._nodes[report.name] = result["node"]
            faults.on_worker_started(report.name, result["node"])
        faults.on_progress(report.status.step if report.status else 0)
        if faults.fatal and report.ending:
            report = TrialReport(report.name, ending="failed", error=faults.fatal.message)
        if report.ending:
            del self._nodes[report.name]
        with self._keeping_errors():
            self._driver.on_report(report)

    def on_trial_recover(self, iteration: int, trials: Any, trial: Any, **info: Any) -> None:
        spec = trial.config["actor"].spec
        faults = self._faults[spec.name]
        if node := self._nodes.pop(spec.name, None):
            faults.on_worker_lost(spec.name, node)
        with self._keeping_errors():
            if faults.fatal:
                spec.stop_file.write(b"")
            self._driver.on_actor_lost(spec.name)

    def on_step_end(self, iteration: int, trials: Any, **info: Any) -> None:
        with self._keeping_errors():
            self._driver.tick()
            if self._share.is_limited:
                self._share.tick(self._nodes)

    @contextmanager
    def _keeping_errors(self) -> Iterator[None]:
        """Keep an error for `run_trials` to raise. Tune would turn it into a traceback."""
        try:
            yield
        except RaytrainError as error:
            self.error = self.error or error


class _Stopper(_Unsaved, tune.Stopper):
    def __init__(self, listener: _Listener) -> None:
        self._listener = listener

    def __call__(self, trial_id: str, result: Any) -> bool:
        return False

    def stop_all(self) -> bool:
        return self._listener.done


def _fit(searcher: _Searcher, listener: _Listener, scratch: Path) -> None:
    tune_config = tune.TuneConfig(
        search_alg=searcher,
        num_samples=-1,
        reuse_actors=True,
        trial_name_creator=lambda trial: trial.config["actor"].spec.name,
        trial_dirname_creator=lambda trial: trial.trial_id,
    )
    run_config = tune.RunConfig(
        name=f"sweep-{uuid.uuid4().hex[:8]}",
        storage_path=str(scratch),  # its pickles hold the driver's credentials, and nothing resumes from them
        stop=_Stopper(listener),
        failure_config=tune.FailureConfig(max_failures=-1),
        checkpoint_config=tune.CheckpointConfig(checkpoint_at_end=False),
        callbacks=[listener],
        verbose=0,
    )
    logging.getLogger("ray.tune").setLevel(logging.ERROR)
    tune.Tuner(TrialActor, tune_config=tune_config, run_config=run_config).fit()


@contextmanager
def _tune_environment() -> Iterator[None]:
    """Set those of Tune's variables that the user has not, and hide the callbacks that the experiment calls itself."""
    added = {name: value for name, value in _TUNE_SETTINGS.items() if name not in os.environ}
    os.environ.update(added)
    callbacks = os.environ.pop(CALLBACKS_VARIABLE, None)
    try:
        yield
    finally:
        for name in added:
            del os.environ[name]
        if callbacks is not None:
            os.environ[CALLBACKS_VARIABLE] = callbacks


@contextmanager
def _ray_log(folder: Location, scratch: Path) -> Iterator[Path]:
    """Yield a local file for Ray's output. If the sweep is in an object store, the file is uploaded afterwards."""
    log = (folder.path or scratch) / "ray.log"
    try:
        yield log
    finally:
        if folder.path is None and log.is_file():
            (folder / log.name).upload(log)
