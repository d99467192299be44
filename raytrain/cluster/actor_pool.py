"""Independent pieces of work, shared among as many workers as the cluster has room for at the moment."""

import heapq
import uuid
from collections.abc import Callable, Generator, Iterable
from dataclasses import dataclass, field
from typing import Any

import ray

from raytrain.cluster.devices import missing_gpu
from raytrain.cluster.worker_env import WorkerEnv
from raytrain.config.job import Cluster
from raytrain.distributed.retry_policy import RetryPolicy
from raytrain.errors import RaytrainError

Make = Callable[[], Callable[[Any], Any]]

_GLANCE_SECONDS = 0.25
_AHEAD_FOR_EACH_WORKER = 8


def map_on_actors(
    cluster: Cluster, worker_env: WorkerEnv, make: Make, items: Iterable[Any]
) -> Generator[Any, None, None]:
    """Each worker calls `make` once, and what that returns on its items. Yields results in order, and None in a wait.

    Only a worker that has started is given an item, so none waits on a node that may never come. The item of a worker
    that is lost goes to another. No more workers are asked for than there are items, as each may cost a node.
    """
    hands, fresh = _Hands(cluster, worker_env, make), enumerate(items)
    taken = given = 0
    exhausted = False
    try:
        while not exhausted or given < taken:
            hungry = not hands.waiting or hands.unfinished < cluster.workers[1]
            if hungry and not exhausted and taken - given < _AHEAD_FOR_EACH_WORKER * cluster.workers[1]:
                if piece := next(fresh, None):
                    heapq.heappush(hands.waiting, piece)
                    taken += 1
                exhausted = piece is None
            elif given in hands.results:
                yield hands.results.pop(given)
                given += 1
            elif not hands.move_on():
                yield None
    finally:
        hands.dismiss()


class _Worker:
    def node(self) -> str:
        return str(ray.get_runtime_context().get_node_id())

    def start(self, worker_env: WorkerEnv, make: bytes, gpus: float) -> None:
        worker_env.adopt()  # unpickling `make` may need the import paths
        self._work = ray.cloudpickle.loads(make)()
        if gpus and (reason := missing_gpu()):
            raise RaytrainError(reason)

    def do(self, item: Any) -> Any:
        return self._work(item)


@dataclass
class _Hand:
    actor: Any
    name: str = field(default_factory=lambda: uuid.uuid4().hex)
    node: str | None = None
    piece: tuple[int, Any] | None = None


class _Hands:
    def __init__(self, cluster: Cluster, worker_env: WorkerEnv, make: Make) -> None:
        self.waiting: list[tuple[int, Any]] = []
        self.results: dict[int, Any] = {}
        self._actor = ray.remote(num_cpus=cluster.cpus, num_gpus=cluster.gpus)(_Worker)
        self._start, self._most = (worker_env, ray.cloudpickle.dumps(make), cluster.gpus), cluster.workers[1]
        self._calls: dict[Any, _Hand] = {}
        self._idle: list[_Hand] = []
        self._faults, self._done = RetryPolicy(), 0

    @property
    def unfinished(self) -> int:
        return len(self.waiting) + sum(hand.piece is not None for hand in self._calls.values())

    def move_on(self) -> bool:
        """Give an item out or take an answer in. False if there was neither to do for a while."""
        while len(self._calls) + len(self._idle) < min(self._most, self.unfinished):
            hand = _Hand(self._actor.remote())
            self._calls[hand.actor.node.remote()] = hand
        if self.waiting and self._idle:
            hand = self._idle.pop()
            hand.piece = heapq.heappop(self.waiting)
            self._calls[hand.actor.do.remote(hand.piece[1])] = hand
            return True
        answered = ray.wait(list(self._calls), timeout=_GLANCE_SECONDS)[0]
        for call in answered:
            try:
                result = ray.get(call)
            except ray.exceptions.RayTaskError as error:
                raise error.cause if isinstance(error.cause, RaytrainError) else error from None
            except ray.exceptions.RayError:
                self._lose(self._calls.pop(call))
            else:
                self._take(self._calls.pop(call), result)
        return bool(answered)

    def dismiss(self) -> None:
        for hand in [*self._idle, *self._calls.values()]:
            ray.kill(hand.actor)

    def _take(self, hand: _Hand, result: Any) -> None:
        if hand.node is None:
            hand.node = result
            self._faults.arrived(hand.name, result)
            self._calls[hand.actor.start.remote(*self._start)] = hand
            return
        if hand.piece:
            self.results[hand.piece[0]], hand.piece = result, None
            self._done += 1
            self._faults.reached(self._done)
        self._idle.append(hand)

    def _lose(self, hand: _Hand) -> None:
        ray.kill(hand.actor)
        if hand.piece:
            heapq.heappush(self.waiting, hand.piece)
        if hand.node:
            self._faults.vanished(hand.name, hand.node)
        if self._faults.verdict:
            raise RaytrainError("Workers keep dying on a node that stays up. The usual cause is lack of memory.")
