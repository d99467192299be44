"""The cluster that a sweep's trials share, and how many of them it takes at once."""

import math
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass

import torch

from raytrain.cluster.capacity import Capacity, capacity_of, cluster_capacity, demand
from raytrain.cluster.compat import core as ray_compat
from raytrain.cluster.connection import (
    attached,
    cores_here,
    fitted_to_cluster,
    fitted_to_machine,
    has_a_cluster,
    joined,
)
from raytrain.cluster.local.cluster import LocalCluster
from raytrain.config.job import Cluster, Job

_AT_ONCE_ON_A_MACHINE = 4  # each holds a model, its optimizer and a copy of torch


@dataclass(frozen=True)
class ResourceBudget:
    parallel: float
    capacity: Capacity | None
    """As it was at the start, so that trials go on asking for GPUs when those nodes are lost. None if embedded."""

    def fit(self, job: Job) -> Cluster:
        if self.capacity is None:
            return fitted_to_machine(job.cluster, job.train.exact, int(self.parallel))
        return fitted_to_cluster(job.cluster, job.train.exact, self.capacity)

    def takes(self, new: Job, running: Iterable[Job]) -> bool:
        """Each is charged for its most workers, so none waits on another. One alone is always taken."""
        clusters, capacity = [self.fit(job) for job in (new, *running)], self._now()
        if len(clusters) == 1 or len(clusters) > self.parallel:
            return len(clusters) == 1
        if capacity.growth == "unknown":  # one trial more than fits is demand, and the next follows if a node comes
            return math.isfinite(self.parallel) or _fit_together(clusters[1:], capacity)
        return _fit_together(clusters, capacity)

    def refuse_the_impossible(self, job: Job) -> None:
        """A run waits for nodes that someone may add. A sweep would wait with its other trials behind that one."""
        cluster, capacity = self.fit(job), self._now()
        if capacity.growth == "none" and not capacity.is_empty:
            capacity.check_fits(cluster, "A trial")

    def _now(self) -> Capacity:
        if self.capacity and self.capacity.growth == "limited":
            return self.capacity
        unknown = self.capacity and self.capacity.growth == "unknown"
        return capacity_of(None if unknown else {}, ray_compat.live_nodes())


@contextmanager
def budget_for(jobs: Sequence[Job], parallel: int | None) -> Iterator[ResourceBudget]:
    """`jobs` are of every size that a trial can have."""
    with ExitStack() as stack:
        if has_a_cluster():
            stack.enter_context(joined(show_worker_output=False))
            capacity = cluster_capacity(await_a_worker=any(job.cluster.gpus == "auto" for job in jobs))
            room = ResourceBudget(parallel or math.inf, capacity)
        else:
            widest = max(job.cluster.workers[1] * job.cluster.cpus for job in jobs)
            cards = torch.cuda.device_count() * any(job.cluster.gpus for job in jobs)
            room = ResourceBudget(
                parallel or max(min((cards or cores_here()) // widest, cards or _AT_ONCE_ON_A_MACHINE), 1), None
            )
            gpus = None if any([room.fit(job).gpus for job in jobs]) else 0  # noqa: C419 - each may be refused
            local = stack.enter_context(LocalCluster(math.ceil(room.parallel * widest), gpus, dashboard=True))
            stack.enter_context(attached(local.address))
        for job in jobs:
            room.refuse_the_impossible(job)
        yield room


def _fit_together(clusters: list[Cluster], capacity: Capacity) -> bool:
    demands = [demand(cluster, cluster.workers[1]) for cluster in clusters]
    return all(sum(each[name] for each in demands) <= capacity.total(name) + 1e-6 for name in ("CPU", "GPU"))
