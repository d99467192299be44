"""The actor that starts and owns the Ray Train runs in which a job's workers live.

Each Ray Train run has a *controller* actor, which places, watches and replaces its workers. A controller asks the
launcher which nodes to avoid and whether to end. Killing the launcher ends them all, even those that are still pending.
"""

import functools
import queue
import threading
import time
from dataclasses import dataclass
from typing import Any

import ray

from raytrain.cluster.compat import core as ray_compat
from raytrain.cluster.worker import Assignment, run_worker
from raytrain.distributed.strategies.base import Scaling

_RELAUNCH_SECONDS = 0.5
_POLL_SECONDS = 0.1
_TASK_REPORT_MILLISECONDS = 200
_STRAGGLER_SECONDS = 30.0
"""For this long after a change, a controller that had not heard of it may still ask for a placement group."""


def train_settings(scaling: Scaling) -> dict[str, str]:
    """Return the launcher's environment variables, which Ray Train passes on to its controllers and workers."""
    return {
        "RAY_TRAIN_HEALTH_CHECK_INTERVAL_S": "1",
        "RAY_TRAIN_WORKER_HEALTH_CHECK_TIMEOUT_S": "120",  # how long a frozen worker keeps its slot
        "RAY_TRAIN_WORKER_GROUP_START_TIMEOUT_S": str(scaling.placement_seconds),
        "RAY_TRAIN_ENABLE_PREEMPTION_WATCHER": "0",  # the driver watches for all replicas at once
        "RAY_TRAIN_ENABLE_STATE_TRACKING": "0",
        "RAY_TRAIN_METRICS_ENABLED": "0",
        "RAY_CHDIR_TO_TRIAL_DIR": "0",
        # A task counts as failed unless its caller has reported its end within a second of its actor's exit.
        "RAY_task_events_report_interval_ms": str(_TASK_REPORT_MILLISECONDS),
    }


@dataclass(frozen=True)
class Instructions:
    """What a controller asks the launcher for before each of its decisions."""

    avoided: frozenset[str]
    closing: bool

    @property
    def label_selector(self) -> dict[str, str]:
        """The selector that keeps a placement group off the avoided nodes."""
        if not self.avoided:
            return {}
        return {"ray.io/node-id": f"!in({','.join(sorted(self.avoided))})"}


class ReplicaLauncher:
    """An actor with one thread for each Ray Train run that the strategy's `Scaling` asks for."""

    def __init__(self, assignment: Assignment, scaling: Scaling, avoided: frozenset[str], wanted: int) -> None:
        self._assignment = assignment
        self._scaling = scaling
        self._avoided = avoided
        self._wanted = wanted
        """How many of the Ray Train runs may go on at once."""
        self._under_way = 0
        self._retired: set[str] = set()
        """The runs under way that have been told to end, because fewer are wanted."""
        self._serial = 0
        self._avoided_changed_at = -_STRAGGLER_SECONDS
        self._closing = False
        self._threads: list[threading.Thread] = []
        self._controllers: dict[str, Any] = {}
        """The controllers that may have asked the cluster for something, by Ray Train's run id."""
        self._launch_lock = threading.Lock()
        self._state_lock = threading.Lock()
        self._errors: queue.SimpleQueue[str] = queue.SimpleQueue()

    def run(self) -> str | None:
        """Keep every Ray Train run going or pending until `close`. If Ray Train gives up on one, return its reason."""
        ray_compat.start_autoscaling_coordinator()
        for _ in range(self._scaling.runs):
            thread = threading.Thread(target=self._fit_until_closed, daemon=True)
            thread.start()
            self._threads.append(thread)
        while not self._closing:
            try:
                return self._errors.get(timeout=1)
            except queue.Empty:
                if time.monotonic() - self._avoided_changed_at < _STRAGGLER_SECONDS or self._surplus > 0:
                    self._cancel_outdated_groups()
        return None

    def steer(self, avoided: frozenset[str], wanted: int, serial: int) -> None:
        """Place no new worker on the `avoided` nodes, and none beyond `wanted` runs. Running workers are left alone.

        Calls may overtake each other, so the highest `serial` counts.
        """
        with self._state_lock:
            if serial > self._serial:
                self._avoided = avoided
                self._wanted = wanted
                self._serial = serial
                self._avoided_changed_at = time.monotonic()
        self._cancel_outdated_groups()

    def register(self, run_id: str, controller: Any) -> bool:
        """Take note of a controller that has just started, and return whether it is still wanted."""
        with self._state_lock:
            if not self._closing:
                self._controllers[run_id] = controller
            return not self._closing

    def instructions(self, unplaced_run: str | None = None) -> Instructions:
        """A controller that has no workers gives its run's id, and is retired if more runs go on than are wanted."""
        with self._state_lock:
            if unplaced_run and self._surplus > 0:
                self._retired.add(unplaced_run)
            return Instructions(self._avoided, self._closing or unplaced_run in self._retired)

    def close(self, seconds: float, graceful: bool) -> dict[str, Any]:
        """Give the controllers this long to end by themselves, and return those that have not.

        One that is still starting holds nothing, so it is waited for only if the end is `graceful`.
        """
        with self._state_lock:
            self._closing = True
        deadline = time.monotonic() + seconds
        while self._controllers or (graceful and any(thread.is_alive() for thread in self._threads)):
            self._cancel_outdated_groups()
            if time.monotonic() > deadline:
                break
            time.sleep(_POLL_SECONDS)
        if graceful:  # this actor is killed next, and its last report of tasks would be lost
            time.sleep(2 * _TASK_REPORT_MILLISECONDS / 1000)
        return dict(self._controllers)

    @property
    def _surplus(self) -> int:
        return self._under_way - len(self._retired) - self._wanted

    def _cancel_outdated_groups(self) -> None:
        """A controller hears nothing while it waits for a placement group, but asks again once that is removed."""
        instructions = self.instructions()
        for group, selector in ray_compat.pending_groups(list(self._controllers.values())):
            if instructions.closing or self._surplus > 0 or selector != instructions.label_selector:
                ray.util.remove_placement_group(group)

    def _fit_until_closed(self) -> None:
        try:
            while not self._closing:  # Ray Train counts workers that left on notice as a success, and starts no others
                if self._admit():
                    self._fit()
                if not self._closing:
                    time.sleep(_RELAUNCH_SECONDS)
        except Exception as error:  # noqa: BLE001 - raised by the driver, unless that has asked for the end
            if not self._closing:
                self._errors.put(str(error))

    def _admit(self) -> bool:
        """Count one more run as under way, if one more is wanted."""
        with self._state_lock:
            is_wanted = self._surplus < 0
            if is_wanted:
                self._under_way += 1
            return is_wanted

    def _fit(self) -> None:
        """Start one Ray Train run that has been admitted, and wait for its end."""
        launcher = ray.get_runtime_context().current_actor
        job = self._assignment.run_spec.job
        with self._launch_lock:
            from raytrain.cluster.compat.train import make_trainer

            work = functools.partial(run_worker, self._assignment)
            trainer = make_trainer(job.name, work, job.cluster, self._scaling, launcher)
        run_id = trainer.train_run_context.run_id
        try:
            if not self._closing:
                trainer.fit()
        except ray.exceptions.RayActorError:  # its controller was killed
            ray_compat.withdraw_demand([run_id])
            ray_compat.release_orphaned_groups(launcher, wait=False)
        except Exception:
            if run_id not in self._retired:  # a controller can end early only by raising
                raise
        finally:
            with self._state_lock:
                self._controllers.pop(run_id, None)
                self._retired.discard(run_id)
                self._under_way -= 1
