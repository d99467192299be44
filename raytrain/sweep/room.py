"""The cluster that a sweep's trials share, and how many of them it takes at once."""

import math
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass

import ray
import torch

from raytrain.cluster import ray_internals
from raytrain.cluster.connection import (
    attached,
    cores_here,
    fitted_to_cluster,
    fitted_to_machine,
    has_a_cluster,
    joined,
)
from raytrain.cluster.local import LocalCluster
from raytrain.config.job import Cluster, Job
from raytrain.errors import InputError

_AT_ONCE_ON_A_MACHINE = 4  # each holds a model, its optimizer and a copy of torch


@dataclass(frozen=True)
class Room:
    parallel: float
    embedded: bool

    def fit(self, job: Job) -> Cluster:
        if self.embedded:
            return fitted_to_machine(job.cluster, job.train.exact, int(self.parallel))
        return fitted_to_cluster(job.cluster, job.train.exact)

    def takes(self, new: Job, running: Iterable[Job]) -> bool:
        """Each is charged for its most workers, so none waits on another. One alone is always taken."""
        clusters, capacity = [self.fit(job) for job in (new, *running)], _capacity()
        demands = [_demand(cluster, cluster.workers[1]) for cluster in clusters]
        fits = all(sum(each[name] for each in demands) <= capacity.get(name, 0) + 1e-6 for name in ("CPU", "GPU"))
        return len(clusters) == 1 or (len(clusters) <= self.parallel and fits)

    def refuse_the_impossible(self, job: Job) -> None:
        cluster, capacity = self.fit(job), _capacity()
        for name, amount in _demand(cluster, cluster.workers[0]).items():
            if amount > capacity.get(name, 0):
                raise InputError(
                    f"A trial needs {amount:g} {name}s, and the cluster has {capacity.get(name, 0):g} at most. "
                    "Lower cluster.workers, cluster.cpus or cluster.gpus."
                )
        nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
        together = _demand(cluster, cluster.replica)
        if not ray_internals.autoscaler_limits() and not any(
            all(node.get(name, 0) >= amount for name, amount in together.items()) for node in nodes
        ):
            wanted = " and ".join(f"{amount:g} {name}s" for name, amount in together.items() if amount)
            raise InputError(f"A trial needs {wanted} on one node, and no node has them.")


@contextmanager
def room_for(jobs: Sequence[Job], parallel: int | None) -> Iterator[Room]:
    """`jobs` are of every size that a trial can have."""
    with ExitStack() as stack:
        if has_a_cluster():
            stack.enter_context(joined(show_worker_output=False))
            room = Room(parallel or math.inf, embedded=False)
        else:
            widest = max(job.cluster.workers[1] * job.cluster.cpus for job in jobs)
            cards = torch.cuda.device_count() * any(job.cluster.gpus for job in jobs)
            room = Room(
                parallel or max(min((cards or cores_here()) // widest, cards or _AT_ONCE_ON_A_MACHINE), 1), True
            )
            gpus = None if any([room.fit(job).gpus for job in jobs]) else 0  # noqa: C419 - each may be refused
            local = stack.enter_context(LocalCluster(math.ceil(room.parallel * widest), gpus, dashboard=True))
            stack.enter_context(attached(local.address))
        for job in jobs:
            room.refuse_the_impossible(job)
        yield room


def _capacity() -> dict[str, float]:
    return ray_internals.autoscaler_limits() or ray.cluster_resources()


def _demand(cluster: Cluster, workers: int) -> dict[str, float]:
    return {"CPU": workers * cluster.cpus, "GPU": workers * float(cluster.gpus)}
