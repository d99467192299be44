"""The actor that owns a run's Ray Train runs. `fit()` cannot be cancelled, but killing its owner ends it."""

import functools
import queue
import threading
import time

import ray

from raytrain.cluster import ray_internals
from raytrain.cluster.worker import Assignment, work

_RELAUNCH_SECONDS = 0.5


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
    }


class Replicas:
    def __init__(self, assignment: Assignment) -> None:
        self._assignment = assignment
        self._run_ids: set[str] = set()
        self._closing = False
        self._launching = threading.Lock()
        self._errors: queue.SimpleQueue[str] = queue.SimpleQueue()

    def keep(self) -> str:
        """Keep every replica running or pending. Returns only if Ray Train gives up on one, with its reason."""
        job = self._assignment.workload.job
        ray_internals.start_taking_demand()
        for _ in range(1 if job.train.zero else job.cluster.workers[1] // job.cluster.replica):
            threading.Thread(target=self._keep_one, daemon=True).start()
        return self._errors.get()

    def close(self) -> list[str]:
        """Launch nothing more. Returns the ids of the Ray Train runs that are under way."""
        self._closing = True
        return list(self._run_ids)

    def _keep_one(self) -> None:
        try:
            while not self._closing:  # a replica that left on notice counts as a success, and is not replaced
                self._fit()
                time.sleep(_RELAUNCH_SECONDS)
        except Exception as error:  # noqa: BLE001 - raised by the driver
            self._errors.put(str(error))

    def _fit(self) -> None:
        with self._launching:
            from raytrain.cluster.ray_train import make_trainer

            job = self._assignment.workload.job
            trainer = make_trainer(job.name, functools.partial(work, self._assignment), job.cluster, job.train.zero > 0)
        run_id = trainer.train_run_context.run_id
        self._run_ids.add(run_id)
        try:
            trainer.fit()
        except ray.exceptions.RayActorError:  # its controller was killed
            ray_internals.release_orphaned_groups(ray.get_runtime_context().current_actor, wait=False)
            ray_internals.withdraw_demand([run_id])
        self._run_ids.remove(run_id)
