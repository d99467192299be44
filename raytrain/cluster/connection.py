"""Which cluster a run uses, and the settings that only the cluster can fill in."""

import logging
import math
import os
import signal
import socket
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext

import ray

from raytrain.cluster.capacity import Capacity, cluster_capacity
from raytrain.cluster.compat import core as ray_compat
from raytrain.cluster.local.cluster import LOOPBACK, LocalCluster
from raytrain.config.job import Cluster
from raytrain.errors import InputError, RaytrainError
from raytrain.process import cluster_address


@contextmanager
def connect(
    cluster: Cluster, show_worker_output: bool, exact: bool = False, embedded: Callable[[], LocalCluster] | None = None
) -> Iterator[Cluster]:
    """Join the cluster that this process is in or that `RAY_ADDRESS` names, or else an embedded one.

    Unless `embedded` gives that, it runs for the length of the block.
    """
    with ExitStack() as stack:
        if has_a_cluster():
            stack.enter_context(joined(show_worker_output))
            yield fitted_to_cluster(cluster, exact)
        else:
            cluster = fitted_to_machine(cluster, exact)
            local = embedded() if embedded else stack.enter_context(embedded_for([cluster]))
            stack.enter_context(attached(local.address, show_worker_output))
            yield cluster


def embedded_for(clusters: list[Cluster]) -> LocalCluster:
    """With room for any one of these."""
    cpus = max(math.ceil(each.workers[1] * each.cpus) for each in clusters)
    return LocalCluster(cpus, gpus=None if any(each.gpus for each in clusters) else 0)


def has_a_cluster() -> bool:
    return ray.is_initialized() or bool(cluster_address())


def joined(show_worker_output: bool) -> AbstractContextManager[None]:
    return nullcontext() if ray.is_initialized() else attached(os.environ["RAY_ADDRESS"], show_worker_output)


def cores_here() -> int:
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else math.inf
    return int(min(ray_compat.usable_cores(), allowed))


@contextmanager
def attached(address: str, show_worker_output: bool = False, setup_hook: str | None = None) -> Iterator[None]:
    if "://" in address:
        raise InputError(
            f"RAY_ADDRESS is {address}, which takes jobs but not drivers. Use `ray job submit -- python -m raytrain "
            "run ...`, or, on a node of the cluster, set RAY_ADDRESS to the head's host:port."
        )
    host, _, port = address.rpartition(":")
    added = {name: value for name, value in LOOPBACK.items() if host == "127.0.0.1" and name not in os.environ}
    on_sigterm = signal.getsignal(signal.SIGTERM)
    try:
        if port.isdecimal():  # Ray would go on trying for minutes
            socket.create_connection((host.strip("[]"), int(port)), timeout=10).close()
        if host == "127.0.0.1":
            ray_compat.prepare_for_loopback()
        os.environ.update(added)
        runtime = {"worker_process_setup_hook": setup_hook} if setup_hook else None
        ray.init(address, log_to_driver=show_worker_output, logging_level=logging.WARNING, runtime_env=runtime)
        if callable(on_sigterm) and signal.getsignal(signal.SIGTERM) is not on_sigterm:
            signal.signal(signal.SIGTERM, on_sigterm)  # Ray's own prints a stack and exits
    except (OSError, ray.exceptions.RayError) as error:
        raise RaytrainError(f"Cannot join the Ray cluster at {address}: {error}") from error
    finally:
        for name in added:
            os.environ.pop(name, None)
    try:
        yield
    finally:
        ray.shutdown()


def fitted_to_machine(cluster: Cluster, exact: bool, runs: int = 1) -> Cluster:
    """For one of `runs` that share it."""
    import torch

    most, cards = cluster.workers[1] * runs, torch.cuda.device_count()
    if cluster.gpus == "auto":
        gpus = math.floor(100 / math.ceil(most / cards)) / 100 if cards else 0
    elif cluster.gpus and math.ceil(cluster.workers[0] / math.floor(1 / cluster.gpus)) > cards:
        raise InputError(f"cluster.gpus is {cluster.gpus:g} for each worker, but this machine has {cards} in all.")
    else:
        gpus = cluster.gpus
    return _filled_in(cluster, gpus, threads=1 if exact else cores_here() // most)


def fitted_to_cluster(cluster: Cluster, exact: bool, capacity: Capacity | None = None) -> Cluster:
    """Where someone may add nodes by hand, or the autoscaler's limits are unknown, no number of workers is refused."""
    capacity = capacity or cluster_capacity(await_a_worker=cluster.gpus == "auto")
    if cluster.gpus == "auto" and capacity.has_gpus is None:
        raise InputError(
            "cluster.gpus is auto, but no node with a GPU is up, and the autoscaler's config cannot be read to see "
            "whether it can start one. Set cluster.gpus=1 to ask for GPUs, or cluster.gpus=0 to train on CPUs."
        )
    gpus = int(bool(capacity.has_gpus)) if cluster.gpus == "auto" else cluster.gpus
    fitted = _filled_in(cluster, gpus, threads=1 if exact else int(cluster.cpus))
    if capacity.growth == "limited":
        capacity.refuse_the_impossible(fitted, "The run")
    return fitted


def _filled_in(cluster: Cluster, gpus: float, threads: int) -> Cluster:
    if cluster.backend == "nccl" and gpus < 1:
        raise InputError("cluster.backend: nccl needs a whole GPU for each worker. Use gloo, or fewer workers.")
    backend = ("nccl" if gpus == 1 else "gloo") if cluster.backend == "auto" else cluster.backend
    return cluster.model_copy(update={"gpus": gpus, "threads": cluster.threads or max(threads, 1), "backend": backend})
