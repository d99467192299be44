"""The actors of one run on the cluster, from their start to the release of all that they held."""

import dataclasses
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
from raytrain.distributed.strategies import strategy_for
from raytrain.errors import TrainingError
from raytrain.training.run_spec import RunSpec

_MAX_LAUNCHER_DEATHS_IN_A_MINUTE = 3
_CLOSE_SECONDS = 2
"""How long the controllers have to end by themselves after a stop or a failure."""
_GRACEFUL_CLOSE_SECONDS = 20
"""How long they have after a success."""


class WorkerGroup:
    """The driver's handle on a run's coordinator and launcher, which live on its node for the length of a block."""

    def __init__(self, run_spec: RunSpec, worker_env: WorkerEnv, workers: int) -> None:
        """`workers` is how many it may have for a start, which must be at least the job's fewest."""
        self.name = f"{run_spec.job.name}-{uuid.uuid4().hex[:8]}"
        self._worker_env = worker_env
        self._strategy = strategy_for(run_spec.job)
        if self._strategy.lost_worker_costs_steps:  # such a group keeps its size for life
            job = run_spec.job.with_values("cluster", workers=(run_spec.job.cluster.least_workers, workers))
            run_spec = dataclasses.replace(run_spec, job=job)
        self._run_spec = run_spec
        self.workers = workers
        self._on_this_node = NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), soft=False)
        self._unanswered_poll: Any = None
        self._launcher_deaths: list[float] = []
        self._avoided: frozenset[str] = frozenset()
        self._serial = 0
        self._stopping = False
        self._titles = Titles(run_spec.job.path)
        self._last_announcement: list[Any] = []

    def __enter__(self) -> Self:
        options = {"name": self.name, "namespace": NAMESPACE, "scheduling_strategy": self._on_this_node}
        actor = ray.remote(num_cpus=0, max_restarts=-1, enable_task_events=False, **options)(Coordinator)
        self._coordinator = actor.remote(self._strategy, *self._run_spec.job.cluster.workers)
        self._start_launcher()
        return self

    def __exit__(self, error: object, *_: object) -> None:
        self._stop_launcher(graceful=not (error or self._stopping))
        ray.wait(self._last_announcement, timeout=1)  # or the dashboard would show it as failed
        ray.kill(self._coordinator)

    def poll(self, request: PollRequest) -> PollReply | None:
        """Poll the coordinator. Return None while it is starting or restarting."""
        self._check_launcher()
        self._stopping = request.stopping
        call = self._unanswered_poll or self._coordinator.poll.remote(request)
        self._unanswered_poll = None
        try:
            reply: PollReply = ray.get(call, timeout=0.5)
        except ray.exceptions.GetTimeoutError:
            self._unanswered_poll = call
            return None
        except ray.exceptions.RayActorError:
            return None
        for title in self._titles.of((report.entry for report in reply.reports), time.monotonic()):
            self._last_announcement = [announce(self._coordinator, title)]
        return reply

    def avoid(self, nodes: frozenset[str]) -> None:
        """Place no new worker on these nodes, until the next call. Workers that are there already stay."""
        self._avoided = nodes
        self._steer()

    def resize(self, workers: int) -> bool:
        """Launch up to this many workers from now on. Return False if that takes a new group."""
        if self._strategy.lost_worker_costs_steps:
            return False
        self.workers = workers
        self._steer()
        return True

    def draining_nodes(self) -> frozenset[str]:
        return ray_compat.draining_nodes()

    def another_run_is_starved(self) -> bool:
        return another_run_is_starved(self.name)

    @property
    def _wanted_runs(self) -> int:
        _, workers_in_a_run = self._strategy.scaling(self._run_spec.job.cluster).workers
        return self.workers // workers_in_a_run

    def _steer(self) -> None:
        self._serial += 1
        self._launcher.steer.remote(self._avoided, self._wanted_runs, self._serial)

    def _start_launcher(self) -> None:
        scaling = self._strategy.scaling(self._run_spec.job.cluster)
        runtime = {"env_vars": train_settings(scaling)}
        options = {"scheduling_strategy": self._on_this_node, "runtime_env": runtime, "enable_task_events": False}
        actor = ray.remote(num_cpus=0, max_concurrency=4, **options)(ReplicaLauncher)
        assignment = Assignment(self._run_spec, self._strategy, self._coordinator, self._worker_env)
        self._launcher = actor.remote(assignment, scaling, self._avoided, self._wanted_runs)
        self._launcher_result = self._launcher.run.remote()

    def _check_launcher(self) -> None:
        """Raise if Ray Train has given up, and start a new launcher if the last has died."""
        finished, _ = ray.wait([self._launcher_result], timeout=0)
        if not finished:
            return
        try:
            reason = ray.get(self._launcher_result)
        except ray.exceptions.RayActorError as error:
            now = time.monotonic()
            self._launcher_deaths = [then for then in self._launcher_deaths if now - then < 60] + [now]
            if len(self._launcher_deaths) >= _MAX_LAUNCHER_DEATHS_IN_A_MINUTE:
                raise TrainingError(f"Cannot keep an actor alive on the driver's node: {error}") from None
            self._stop_launcher(graceful=False)
            self._start_launcher()
        else:
            raise TrainingError(f"Ray Train cannot start the workers: {reason}")

    def _stop_launcher(self, graceful: bool) -> None:
        """A controller that ends by itself gives back all that it holds. For one that is killed, that is done here."""
        seconds = _GRACEFUL_CLOSE_SECONDS if graceful else _CLOSE_SECONDS
        controllers: dict[str, Any] = {}
        answered = False
        with suppress(ray.exceptions.RayError):
            controllers = ray.get(self._launcher.close.remote(seconds, graceful), timeout=seconds + 3)
            answered = True
        for controller in controllers.values():
            ray.kill(controller)
        ray.kill(self._launcher)
        if controllers:
            ray_compat.withdraw_demand(list(controllers))
        if controllers or not answered:
            ray_compat.release_orphaned_groups(self._launcher, wait=True)
