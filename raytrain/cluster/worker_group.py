"""A run's actors on the cluster, from their start to the release of all that they held."""

import time
import uuid
from contextlib import suppress
from typing import Any, Self

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from raytrain.cluster.compat import core as ray_compat
from raytrain.cluster.coordinator import NAMESPACE, Coordinator, another_run_is_starved
from raytrain.cluster.dashboard import Titles, announce
from raytrain.cluster.launcher import ReplicaLauncher, train_settings
from raytrain.cluster.worker import Assignment
from raytrain.cluster.worker_env import WorkerEnv
from raytrain.distributed.messages import PollReply, PollRequest
from raytrain.errors import TrainingError
from raytrain.training.run_spec import RunSpec

_OWNER_DEATHS_IN_A_MINUTE = 3
_HURRIED_SECONDS, _UNHURRIED_SECONDS = 2, 20
"""How long controllers have to end by themselves, after a stop or a failure and after a success."""


class WorkerGroup:
    def __init__(self, run_spec: RunSpec, worker_env: WorkerEnv) -> None:
        self.name = f"{run_spec.job.name}-{uuid.uuid4().hex[:8]}"
        self._run_spec, self._worker_env, self._gang = run_spec, worker_env, run_spec.job.train.zero > 0
        self._here = NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), soft=False)
        self._unanswered: Any = None
        self._owner_deaths: list[float] = []
        self._avoided, self._serial, self._stopping = frozenset[str](), 0, False
        self._titles = Titles(run_spec.job.path)
        self._announced: list[Any] = []

    def __enter__(self) -> Self:
        options = {"name": self.name, "namespace": NAMESPACE, "scheduling_strategy": self._here}
        actor = ray.remote(num_cpus=0, max_restarts=-1, enable_task_events=False, **options)(Coordinator)
        self._coordinator = actor.remote(*self._run_spec.job.cluster.workers, self._gang)
        self._launch()
        return self

    def __exit__(self, error: object, *_: object) -> None:
        self._dismiss(unhurried=not (error or self._stopping))
        ray.wait(self._announced, timeout=1)  # or the dashboard would show the last one as failed
        ray.kill(self._coordinator)

    def poll(self, poll: PollRequest) -> PollReply | None:
        """None while the coordinator is starting or restarting."""
        self._watch_owner()
        self._stopping = poll.stopping
        call, self._unanswered = self._unanswered or self._coordinator.poll.remote(poll), None
        try:
            news: PollReply = ray.get(call, timeout=0.5)
        except ray.exceptions.GetTimeoutError:
            self._unanswered = call
            return None
        except ray.exceptions.RayActorError:
            return None
        for title in self._titles.of((line for _, line in news.reports), time.monotonic()):
            self._announced = [announce(self._coordinator, title)]
        return news

    def avoid(self, nodes: frozenset[str]) -> None:
        """Place no new worker on these nodes, until the next call. Workers that are there already stay."""
        self._avoided, self._serial = nodes, self._serial + 1
        self._owner.avoid.remote(nodes, self._serial)

    def draining_nodes(self) -> frozenset[str]:
        return ray_compat.draining_nodes()

    def another_run_is_starved(self) -> bool:
        return another_run_is_starved(self.name)

    def _launch(self) -> None:
        runtime = {"env_vars": train_settings(self._gang)}
        options = {"scheduling_strategy": self._here, "runtime_env": runtime, "enable_task_events": False}
        actor = ray.remote(num_cpus=0, max_concurrency=4, **options)(ReplicaLauncher)
        self._owner = actor.remote(Assignment(self._run_spec, self._coordinator, self._worker_env), self._avoided)
        self._keeping = self._owner.keep.remote()

    def _watch_owner(self) -> None:
        if not ray.wait([self._keeping], timeout=0)[0]:
            return
        try:
            raise TrainingError(f"Ray Train cannot start the workers: {ray.get(self._keeping)}")
        except ray.exceptions.RayActorError as error:
            now = time.monotonic()
            self._owner_deaths = [then for then in self._owner_deaths if now - then < 60] + [now]
            if len(self._owner_deaths) >= _OWNER_DEATHS_IN_A_MINUTE:
                raise TrainingError(f"Cannot keep an actor alive on the driver's node: {error}") from None
            self._dismiss(unhurried=False)
            self._launch()

    def _dismiss(self, unhurried: bool) -> None:
        """A controller that ends by itself gives back all that it holds. For one that is killed, that is done here."""
        seconds, left = _UNHURRIED_SECONDS if unhurried else _HURRIED_SECONDS, None
        with suppress(ray.exceptions.RayError):
            left = ray.get(self._owner.close.remote(seconds, unhurried), timeout=seconds + 3)
        for controller in (left or {}).values():
            ray.kill(controller)
        ray.kill(self._owner)
        if left:
            ray_compat.withdraw_demand(list(left))
        if left or left is None:
            ray_compat.release_orphaned_groups(self._owner, wait=True)
