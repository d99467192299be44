"""A map over independent items, shared among as many Ray actors as the cluster has room for at the moment."""

import heapq
import time
import uuid
from collections.abc import Callable, Generator, Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import ray

from raytrain.cluster.devices import missing_gpu
from raytrain.cluster.grant import current_grant
from raytrain.cluster.worker_env import WorkerEnv
from raytrain.config.job import Cluster
from raytrain.distributed.retry_policy import RetryPolicy
from raytrain.errors import RaytrainError

MakeFunction = Callable[[], Callable[[Any], Any]]
"""A function that does an actor's set-up, such as loading a model, and returns the function to call on each item."""

_POLL_SECONDS = 0.25
_READ_AHEAD_FOR_EACH_WORKER = 8


def map_on_actors(
    cluster: Cluster,
    worker_env: WorkerEnv,
    make: MakeFunction,
    items: Iterable[Any],
    on_size: Callable[[int], None] = lambda actors: None,
) -> Generator[Any, None, None]:
    """Yield the result of each item in order. While it waits it yields None, so that the caller can do other things.

    Only an actor that has started is given an item, so no item waits for a node that may never come. The item of an
    actor that is lost goes to another. No more actors are asked for than there are items, as each may cost a node,
    or than the queue grants. `on_size` is told from time to time how many have started.
    """
    pool = _ActorPool(cluster, worker_env, make)
    max_workers = cluster.workers[1]
    tasks = (_Task(number, item) for number, item in enumerate(items))
    submitted = 0
    yielded = 0
    exhausted = False
    try:
        while not exhausted or yielded < submitted:
            needs_work = not pool.queue or pool.unfinished < max_workers
            if needs_work and not exhausted and submitted - yielded < _READ_AHEAD_FOR_EACH_WORKER * max_workers:
                task = next(tasks, None)
                if task is None:
                    exhausted = True
                else:
                    heapq.heappush(pool.queue, task)
                    submitted += 1
            elif yielded in pool.results:
                yield pool.results.pop(yielded)
                yielded += 1
            else:
                on_size(pool.size)
                if not pool.advance():
                    yield None
    finally:
        pool.close()
        on_size(0)


class _Task(NamedTuple):
    number: int
    item: Any


class _Worker:
    """The actor. It is asked for its node, then to start, and then to process one item after another."""

    def node(self) -> str:
        return str(ray.get_runtime_context().get_node_id())

    def start(self, worker_env: WorkerEnv, make: bytes, gpus: float) -> None:
        worker_env.apply()  # unpickling `make` may need the import paths
        self._function = ray.cloudpickle.loads(make)()
        if gpus and (reason := missing_gpu()):
            raise RaytrainError(reason)

    def process(self, item: Any) -> Any:
        return self._function(item)


@dataclass
class _WorkerHandle:
    actor: Any
    name: str = field(default_factory=lambda: uuid.uuid4().hex)
    node: str | None = None
    task: _Task | None = None


class _ActorPool:
    """The actors, each of which is either idle or has one call under way."""

    def __init__(self, cluster: Cluster, worker_env: WorkerEnv, make: MakeFunction) -> None:
        self.queue: list[_Task] = []
        """A heap of the tasks that no actor has, so that the earliest is given out first."""
        self.results: dict[int, Any] = {}
        """The results that have yet to be yielded, by their task's number."""
        self._actor_class = ray.remote(num_cpus=cluster.cpus, num_gpus=cluster.gpus)(_Worker)
        self._start_arguments = (worker_env, ray.cloudpickle.dumps(make), cluster.gpus)
        self._max_workers = cluster.workers[1]
        self._grant = current_grant()
        self._calls: dict[Any, _WorkerHandle] = {}
        self._idle: list[_WorkerHandle] = []
        self._retry_policy = RetryPolicy()
        self._finished = 0

    @property
    def unfinished(self) -> int:
        return len(self.queue) + sum(worker.task is not None for worker in self._calls.values())

    @property
    def size(self) -> int:
        return len(self._idle) + sum(worker.node is not None for worker in self._calls.values())

    def advance(self) -> bool:
        """Give a task out or take an answer in. Return False if there was neither to do for a while."""
        allowed = min(self._max_workers, self._grant.workers)
        self._shrink_to(allowed)
        while len(self._calls) + len(self._idle) < min(allowed, self.unfinished):
            worker = _WorkerHandle(self._actor_class.remote())
            self._calls[worker.actor.node.remote()] = worker
        if self.queue and self._idle:
            worker = self._idle.pop()
            worker.task = heapq.heappop(self.queue)
            self._calls[worker.actor.process.remote(worker.task.item)] = worker
            return True
        if not self._calls:
            time.sleep(_POLL_SECONDS)
            return False
        answered, _ = ray.wait(list(self._calls), timeout=_POLL_SECONDS)
        for call in answered:
            try:
                result = ray.get(call)
            except ray.exceptions.RayTaskError as error:
                raise error.cause if isinstance(error.cause, RaytrainError) else error from None
            except ray.exceptions.RayError:
                self._on_lost(self._calls.pop(call))
            else:
                self._on_answer(self._calls.pop(call), result)
        return bool(answered)

    def close(self) -> None:
        for worker in [*self._idle, *self._calls.values()]:
            ray.kill(worker.actor)

    def _shrink_to(self, allowed: float) -> None:
        """End the actors that have least to lose: the idle, then those that are starting, then the latest at work."""
        while len(self._calls) + len(self._idle) > allowed:
            if self._idle:
                self._end(self._idle.pop())
            else:
                call = min(reversed(self._calls), key=lambda call: self._calls[call].task is not None)
                self._end(self._calls.pop(call))

    def _end(self, worker: _WorkerHandle) -> None:
        ray.kill(worker.actor)
        if worker.task is not None:
            heapq.heappush(self.queue, worker.task)

    def _on_answer(self, worker: _WorkerHandle, result: Any) -> None:
        if worker.node is None:
            worker.node = result
            self._retry_policy.on_worker_started(worker.name, result)
            self._calls[worker.actor.start.remote(*self._start_arguments)] = worker
            return
        if worker.task is not None:
            self.results[worker.task.number] = result
            worker.task = None
            self._finished += 1
            self._retry_policy.on_progress(self._finished)
        self._idle.append(worker)

    def _on_lost(self, worker: _WorkerHandle) -> None:
        self._end(worker)
        if worker.node:
            self._retry_policy.on_worker_lost(worker.name, worker.node)
        if self._retry_policy.fatal:
            raise RaytrainError("Workers keep dying on a node that stays up. The usual cause is lack of memory.")
