"""Which cluster a run uses, and the settings that only the cluster can fill in."""

import logging
import math
import os
import socket
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import ray

from raytrain.cluster import ray_internals
from raytrain.cluster.local import LOOPBACK, LocalCluster
from raytrain.config.job import Cluster, Job
from raytrain.errors import InputError, RaytrainError


@contextmanager
def connect(job: Job, show_worker_output: bool) -> Iterator[Job]:
    """Join the cluster that this process is in or that `RAY_ADDRESS` names, or run one for the length of the block."""
    address = os.environ.get("RAY_ADDRESS", "local")
    with ExitStack() as stack:
        if ray.is_initialized():
            yield _fitted_to_cluster(job)
        elif address not in ("local", ""):
            stack.enter_context(attached(address, show_worker_output))
            yield _fitted_to_cluster(job)
        else:
            job = _fitted_to_machine(job)
            cpus = math.ceil(job.cluster.workers[1] * job.cluster.cpus)
            cluster = stack.enter_context(LocalCluster(cpus, gpus=None if job.cluster.gpus else 0))
            stack.enter_context(attached(cluster.address, show_worker_output))
            yield job


@contextmanager
def attached(address: str, show_worker_output: bool = False) -> Iterator[None]:
    if "://" in address:
        raise InputError(
            f"RAY_ADDRESS is {address}, which takes jobs but not drivers. Use `ray job submit -- python -m raytrain "
            "run ...`, or, on a node of the cluster, set RAY_ADDRESS to the head's host:port."
        )
    host, _, port = address.rpartition(":")
    added = {name: value for name, value in LOOPBACK.items() if host == "127.0.0.1" and name not in os.environ}
    try:
        if port.isdecimal():  # Ray would go on trying for minutes
            socket.create_connection((host.strip("[]"), int(port)), timeout=10).close()
        if host == "127.0.0.1":
            ray_internals.prepare_for_loopback()
        os.environ.update(added)
        ray.init(address, log_to_driver=show_worker_output, logging_level=logging.WARNING)
    except (OSError, ray.exceptions.RayError) as error:
        raise RaytrainError(f"Cannot join the Ray cluster at {address}: {error}") from error
    finally:
        for name in added:
            os.environ.pop(name, None)
    try:
        yield
    finally:
        ray.shutdown()


def _fitted_to_machine(job: Job) -> Job:
    import torch

    cluster, most, cards = job.cluster, job.cluster.workers[1], torch.cuda.device_count()
    if cluster.gpus == "auto":
        gpus = math.floor(100 / math.ceil(most / cards)) / 100 if cards else 0
    elif cluster.gpus and math.ceil(cluster.workers[0] / math.floor(1 / cluster.gpus)) > cards:
        raise InputError(f"cluster.gpus is {cluster.gpus:g} for each worker, but this machine has {cards} in all.")
    else:
        gpus = cluster.gpus
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else math.inf
    return _filled_in(job, gpus, threads=int(min(ray_internals.usable_cores(), allowed)) // most)


def _fitted_to_cluster(job: Job) -> Job:
    limits = ray_internals.autoscaler_limits()
    gpus = job.cluster.gpus
    if gpus == "auto":
        gpus = 1 if ray.cluster_resources().get("GPU") or (limits or {}).get("GPU") else 0
    job = _filled_in(job, gpus, threads=int(job.cluster.cpus))
    if limits:
        _refuse_the_impossible(job.cluster.workers[0], {"CPU": job.cluster.cpus, "GPU": gpus}, limits)
    return job


def _filled_in(job: Job, gpus: float, threads: int) -> Job:
    cluster: Cluster = job.cluster
    if cluster.backend == "nccl" and gpus < 1:
        raise InputError("cluster.backend: nccl needs a whole GPU for each worker. Use gloo, or fewer workers.")
    backend = ("nccl" if gpus == 1 else "gloo") if cluster.backend == "auto" else cluster.backend
    threads = cluster.threads or (1 if job.train.exact else max(threads, 1))
    return job.with_values("cluster", gpus=gpus, threads=threads, backend=backend)


def _refuse_the_impossible(least: int, each: dict[str, float], limits: dict[str, float]) -> None:
    for resource, amount in each.items():
        if least * amount > limits.get(resource, 0):
            raise InputError(
                f"The run needs {least * amount:g} {resource}s for its {least} workers, but the cluster can grow to "
                f"only {limits.get(resource, 0):g}. Lower cluster.workers or raise the autoscaler's max_workers."
            )
