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
from raytrain.cluster.grant import current_grant
from raytrain.cluster.local.cluster import LocalCluster
from raytrain.config.job import Cluster, Job

_MOST_TRIALS_ON_A_MACHINE = 4  # each holds a model, its optimizer and a copy of torch


@dataclass(frozen=True)
class ResourceBudget:
    """Decides what resources a trial asks for, and whether another trial can start."""

    parallel: float
    """The most trials at once, which may be infinity."""
    capacity: Capacity | None
    """The cluster as it was at the start, so that trials still ask for GPUs after those nodes are lost.

    It is None for an embedded cluster.
    """

    def fit(self, job: Job) -> Cluster:
        """Return the job's `cluster` section, with the keys that it leaves open filled in."""
        if self.capacity is None:
            return fitted_to_machine(job.cluster, job.train.exact, int(self.parallel))
        return fitted_to_cluster(job.cluster, job.train.exact, self.capacity)

    def takes(self, new: Job, running: Iterable[Job]) -> bool:
        """Return whether a job can start beside those that are running. A job that would be alone always can.

        Each is charged for its most workers, so that none waits on another.
        """
        clusters = [self.fit(job) for job in (new, *running)]
        if len(clusters) == 1:
            return True
        if len(clusters) > self.parallel:
            return False
        capacity = self._current_capacity()
        if capacity.growth == "unknown":  # one trial more than fits is demand, and the next follows if a node comes
            return math.isfinite(self.parallel) or _fit_together(clusters[1:], capacity)
        return _fit_together(clusters, capacity)

    def refuse_the_impossible(self, job: Job) -> None:
        """Refuse a trial that the cluster cannot hold. A run would wait for new nodes, but this blocks all others."""
        cluster = self.fit(job)
        capacity = self._current_capacity()
        if capacity.growth == "none" and not capacity.is_empty:
            capacity.check_fits(cluster, "A trial")

    def _current_capacity(self) -> Capacity:
        if self.capacity and self.capacity.growth == "limited":
            return self.capacity
        unknown = self.capacity and self.capacity.growth == "unknown"
        return capacity_of(None if unknown else {}, ray_compat.live_nodes())


@contextmanager
def budget_for(jobs: Sequence[Job], parallel: int | None) -> Iterator[ResourceBudget]:
    """Join the user's cluster or start an embedded one. `jobs` has a job of every size that a trial can have."""
    with ExitStack() as stack:
        if has_a_cluster():
            stack.enter_context(joined(show_worker_output=False))
            capacity = cluster_capacity(await_a_worker=any(job.cluster.gpus == "auto" for job in jobs))
            budget = ResourceBudget(parallel or math.inf, capacity)
        else:
            widest = max(job.cluster.workers[1] * job.cluster.cpus for job in jobs)
            budget = ResourceBudget(parallel or _trials_on_this_machine(jobs, widest), None)
            gpus = None if any([budget.fit(job).gpus for job in jobs]) else 0  # noqa: C419 - each may be refused
            local = stack.enter_context(LocalCluster(math.ceil(budget.parallel * widest), gpus, dashboard=True))
            stack.enter_context(attached(local.address))
        if not current_grant().is_limited:  # in the queue, a sweep that does not fit waits and blocks nobody
            for job in jobs:
                budget.refuse_the_impossible(job)
        yield budget


def _trials_on_this_machine(jobs: Sequence[Job], widest: float) -> float:
    """Return how many trials run at once by default, if the largest takes `widest` CPUs."""
    gpus = torch.cuda.device_count()
    if gpus and any(job.cluster.gpus for job in jobs):
        return max(min(gpus // widest, gpus), 1)
    return max(min(cores_here() // widest, _MOST_TRIALS_ON_A_MACHINE), 1)


def _fit_together(clusters: list[Cluster], capacity: Capacity) -> bool:
    demands = [demand(cluster, cluster.workers[1]) for cluster in clusters]
    return all(sum(each[name] for each in demands) <= capacity.total(name) + 1e-6 for name in ("CPU", "GPU"))
