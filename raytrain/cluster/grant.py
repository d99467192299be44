"""What a driver needs of the cluster, and how much of that the queue lets it have. This does not import Ray."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Self

from raytrain.config.job import Job
from raytrain.distributed.strategies import strategy_for


@dataclass(frozen=True)
class Need:
    """The workers that a run can use: `least`, and then `step` more at a time up to `most`. By default none."""

    least: int = 0
    most: int = 0
    step: int = 1
    replica: int = 1
    """How many workers must share a node. `least` and `step` are multiples of it."""
    cpus: float = 1
    gpus: float | None = 0
    """The GPUs of each worker, or None if the job leaves that to the cluster."""

    @classmethod
    def of(cls, job: Job) -> Self:
        if not job.trains:
            return cls()
        cluster = job.cluster
        replica = cluster.replica if strategy_for(job).scaling(cluster).on_one_node else 1
        least = math.ceil(cluster.least_workers / replica) * replica
        gpus = None if cluster.gpus == "auto" else cluster.gpus
        return cls(least, cluster.most_workers, replica, replica, cluster.cpus, gpus)

    def within(self, workers: float) -> int:
        """Return how many workers the run can use if it may have this many. That is 0 if they are too few."""
        if workers < self.least:
            return 0
        return self.least + int((min(workers, self.most) - self.least) // self.step) * self.step


class Grant:
    """A driver's share of the cluster. This one, for a driver that the queue did not start, sets no limit."""

    workers: float = math.inf
    """How many workers the driver may hold now. Another thread may change this, and the others, at any time."""
    reason: str = ""
    """Why that is fewer than it asked for."""
    vacate: frozenset[str] = frozenset()
    """The nodes that its workers must leave, so that another run's replica fits there."""
    is_in_the_way: bool = False
    """Whether it holds anything on those nodes now."""
    need: Need = Need()
    """What it last asked for."""

    @property
    def is_limited(self) -> bool:
        return math.isfinite(self.workers)

    def ask(self, need: Need) -> None:
        """Say what the driver could use from now on."""

    @contextmanager
    def asking(self, need: Need) -> Iterator[None]:
        """Ask for something else for the length of a block."""
        before = self.need
        self.ask(need)
        try:
            yield
        finally:
            self.ask(before)


_NO_LIMIT = Grant()
_current: ContextVar[Grant] = ContextVar("grant", default=_NO_LIMIT)


def current_grant() -> Grant:
    return _current.get()


@contextmanager
def under(grant: Grant) -> Iterator[None]:
    """Hold whatever this thread starts on the cluster within the block to the grant."""
    token = _current.set(grant)
    try:
        yield
    finally:
        _current.reset(token)
