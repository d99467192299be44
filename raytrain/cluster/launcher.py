"""The actor that owns a run's Ray Train runs, and tells their controllers which nodes to avoid and when to end."""

import functools
import queue
import threading
import time
from dataclasses import dataclass
from typing import Any

import ray

from raytrain.cluster.compat import core as ray_compat
from raytrain.cluster.worker import Assignment, work

_RELAUNCH_SECONDS = 0.5
_GLANCE_SECONDS = 0.1
_REPORT_MILLISECONDS = 200
_STRAGGLER_SECONDS = 30.0
"""For this long after a change, a controller that had not heard of it may still ask for a placement group."""


def train_settings(gang: bool) -> dict[str, str]:
    """The owner's environment, which Ray Train passes on to its controllers and workers."""
    return {
        "RAY_TRAIN_HEALTH_CHECK_INTERVAL_S": "1",
        "RAY_TRAIN_WORKER_HEALTH_CHECK_TIMEOUT_S": "120",  # how long a frozen worker keeps its slot
        # After a loss, Ray Train first tries a gang of the old size, and waits this long for it.
        "RAY_TRAIN_WORKER_GROUP_START_TIMEOUT_S": "5" if gang else "600",
        "RAY_TRAIN_ENABLE_PREEMPTION_WATCHER": "0",  # the driver watches for all replicas at once
        "RAY_TRAIN_ENABLE_STATE_TRACKING": "0",
        "RAY_TRAIN_METRICS_ENABLED": "0",
        "RAY_CHDIR_TO_TRIAL_DIR": "0",
        # A task counts as failed unless its caller has reported its end within a second of its actor's exit.
        "RAY_task_events_report_interval_ms": str(_REPORT_MILLISECONDS),
    }


@dataclass(frozen=True)
class Instructions:
    """What a controller asks for before each of its decisions."""

    avoided: frozenset[str]
    closing: bool

    @property
    def label_selector(self) -> dict[str, str]:
        return {"ray.io/node-id": f"!in({','.join(sorted(self.avoided))})"} if self.avoided else {}


class ReplicaLauncher:
    def __init__(self, assignment: Assignment, avoided: frozenset[str]) -> None:
        self._assignment, self._avoided = assignment, avoided
        self._closing, self._serial, self._changed = False, 0, -_STRAGGLER_SECONDS
        self._threads: list[threading.Thread] = []
        self._controllers: dict[str, Any] = {}
        """By Ray Train's run id, those that may have asked the cluster for something."""
        self._launching, self._changing = threading.Lock(), threading.Lock()
        self._errors: queue.SimpleQueue[str] = queue.SimpleQueue()

    def keep(self) -> str | None:
        """Keep every replica running or pending. Returns early only if Ray Train gives up on one, with its reason."""
        job = self._assignment.run_spec.job
        ray_compat.start_taking_demand()
        for _ in range(1 if job.train.zero else job.cluster.workers[1] // job.cluster.replica):
            thread = threading.Thread(target=self._keep_one, daemon=True)
            thread.start()
            self._threads.append(thread)
        while not self._closing:
            try:
                return self._errors.get(timeout=1)
            except queue.Empty:
                if time.monotonic() - self._changed < _STRAGGLER_SECONDS:
                    self._cancel_outdated_groups()
        return None

    def avoid(self, nodes: frozenset[str], serial: int) -> None:
        """Calls may overtake each other, so they are numbered."""
        with self._changing:
            if serial > self._serial:
                self._avoided, self._serial, self._changed = nodes, serial, time.monotonic()
        self._cancel_outdated_groups()

    def enrol(self, run_id: str, controller: Any) -> bool:
        """A controller's first question is whether it is still wanted."""
        with self._changing:
            if not self._closing:
                self._controllers[run_id] = controller
            return not self._closing

    def instructions(self) -> Instructions:
        return Instructions(self._avoided, self._closing)

    def close(self, seconds: float, unhurried: bool) -> dict[str, Any]:
        """Let the controllers end by themselves for that long, and return those that have not.

        One that is still starting holds nothing, and is waited for only if `unhurried`.
        """
        with self._changing:
            self._closing = True
        deadline = time.monotonic() + seconds
        while self._controllers or (unhurried and any(thread.is_alive() for thread in self._threads)):
            self._cancel_outdated_groups()
            if time.monotonic() > deadline:
                break
            time.sleep(_GLANCE_SECONDS)
        if unhurried:
            time.sleep(2 * _REPORT_MILLISECONDS / 1000)  # this actor is killed next, and its last report would be lost
        return dict(self._controllers)

    def _cancel_outdated_groups(self) -> None:
        """A controller hears nothing while it waits for a placement group, but asks again once that is removed."""
        now = self.instructions()
        for group, selector in ray_compat.pending_groups(list(self._controllers.values())):
            if now.closing or selector != now.label_selector:
                ray.util.remove_placement_group(group)

    def _keep_one(self) -> None:
        try:
            while not self._closing:  # a replica that left on notice counts as a success, and is not replaced
                self._fit()
                if not self._closing:
                    time.sleep(_RELAUNCH_SECONDS)
        except Exception as error:  # noqa: BLE001 - raised by the driver, unless that has asked for the end
            if not self._closing:
                self._errors.put(str(error))

    def _fit(self) -> None:
        myself, job = ray.get_runtime_context().current_actor, self._assignment.run_spec.job
        with self._launching:
            from raytrain.cluster.compat.train import make_trainer

            loop = functools.partial(work, self._assignment)
            trainer = make_trainer(job.name, loop, job.cluster, job.train.zero > 0, owner=myself)
        run_id = trainer.train_run_context.run_id
        try:
            if not self._closing:
                trainer.fit()
        except ray.exceptions.RayActorError:  # its controller was killed
            ray_compat.withdraw_demand([run_id])
            ray_compat.release_orphaned_groups(myself, wait=False)
        finally:
            self._controllers.pop(run_id, None)
