"""Joining or starting the Ray cluster that a run uses, and filling in the settings that depend on it."""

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
    """Join a Ray cluster for the length of the block, and yield `cluster` with its defaults filled in.

    That is the cluster that this process is in, or the one that `RAY_ADDRESS` names, or else one on this machine. The
    last comes from `embedded` if that is given, and is otherwise started for this block alone.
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
    """Return a cluster on this machine, not yet started, that has room for any one of these."""
    cpus = max(math.ceil(each.workers[1] * each.cpus) for each in clusters)
    return LocalCluster(cpus, gpus=None if any(each.gpus for each in clusters) else 0)


def has_a_cluster() -> bool:
    """Return whether this process is in a Ray cluster, or has been given the address of one."""
    return ray.is_initialized() or bool(cluster_address())


def joined(show_worker_output: bool) -> AbstractContextManager[None]:
    """Return a block in which this process is in the cluster that `has_a_cluster` found."""
    return nullcontext() if ray.is_initialized() else attached(os.environ["RAY_ADDRESS"], show_worker_output)


def cores_here() -> int:
    """Return the number of cores that this process may use."""
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else math.inf
    return int(min(ray_compat.usable_cores(), allowed))


@contextmanager
def attached(address: str, show_worker_output: bool = False, setup_hook: str | None = None) -> Iterator[None]:
    """Be a driver of the cluster at `address` for the length of the block."""
    if "://" in address:
        raise InputError(
            f"RAY_ADDRESS is {address}, which takes jobs but not drivers. Use `ray job submit -- python -m raytrain "
            "run ...`, or, on a node of the cluster, set RAY_ADDRESS to the head's host:port."
        )
    host, _, port = address.rpartition(":")
    added = {}
    if host == "127.0.0.1":
        added = {name: value for name, value in LOOPBACK.items() if name not in os.environ}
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
    """Fill in the GPUs, threads and backend of a job on this machine, which is shared by `runs` such jobs."""
    import torch

    workers = cluster.workers[1] * runs
    gpu_count = torch.cuda.device_count()
    if cluster.gpus == "auto":
        gpus = math.floor(100 / math.ceil(workers / gpu_count)) / 100 if gpu_count else 0
    elif cluster.gpus and math.ceil(cluster.workers[0] / math.floor(1 / cluster.gpus)) > gpu_count:
        raise InputError(f"cluster.gpus is {cluster.gpus:g} for each worker, but this machine has {gpu_count} in all.")
    else:
        gpus = cluster.gpus
    return _filled_in(cluster, gpus, threads=1 if exact else cores_here() // workers)


def fitted_to_cluster(cluster: Cluster, exact: bool, capacity: Capacity | None = None) -> Cluster:
    """Fill in the GPUs, threads and backend of a job on the joined cluster, and refuse workers that can never fit.

    Where someone may add nodes by hand, or the autoscaler's limits are unknown, no number of workers is refused.
    """
    capacity = capacity or cluster_capacity(await_a_worker=cluster.gpus == "auto")
    if cluster.gpus == "auto" and capacity.has_gpus is None:
        raise InputError(
            "cluster.gpus is auto, but no node with a GPU is up, and the autoscaler's config cannot be read to see "
            "whether it can start one. Set cluster.gpus=1 to ask for GPUs, or cluster.gpus=0 to train on CPUs."
        )
    gpus = cluster.gpus
    if gpus == "auto":
        gpus = 1 if capacity.has_gpus else 0
    fitted = _filled_in(cluster, gpus, threads=1 if exact else int(cluster.cpus))
    if capacity.growth == "limited":
        capacity.check_fits(fitted, "The run")
    return fitted


def _filled_in(cluster: Cluster, gpus: float, threads: int) -> Cluster:
    if cluster.backend == "nccl" and gpus < 1:
        raise InputError("cluster.backend: nccl needs a whole GPU for each worker. Use gloo, or fewer workers.")
    backend = cluster.backend
    if backend == "auto":
        backend = "nccl" if gpus == 1 else "gloo"
    return cluster.model_copy(update={"gpus": gpus, "threads": cluster.threads or max(threads, 1), "backend": backend})
