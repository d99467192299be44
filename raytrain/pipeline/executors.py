"""Choosing where a corpus is worked through: on the cluster, if there is one and there is enough to share."""

import sys
from collections.abc import Callable, Generator, Sequence
from typing import Any

from raytrain.cluster.grant import Need, current_grant
from raytrain.config.job import Job
from raytrain.data.executor import Executor, map_serially
from raytrain.process import cluster_address


def choose_executor(job: Job, runs_models: bool = False) -> Executor:
    """Return an executor that uses Ray actors when this process is a cluster's driver, and otherwise this process.

    On one machine the tokenizer has all cores by itself. A sweep's trial would wait for slots that others hold.
    Only if the work `runs_models` does an actor get the job's GPU.
    """

    def map_items(make: Callable[[], Callable[[Any], Any]], items: Sequence[Any]) -> Generator[Any, None, None]:
        if len(items) < 2 or not _is_a_clusters_driver():
            yield from map_serially(make, items)
            return
        from raytrain.cluster.actor_pool import map_on_actors
        from raytrain.cluster.connection import fitted_to_cluster, joined
        from raytrain.cluster.worker_env import WorkerEnv

        workers = min(job.cluster.most_workers, len(items))
        gpus = job.cluster.gpus if runs_models else 0
        cluster = job.cluster.model_copy(update={"gpus": gpus, "workers": (1, workers), "replica": 1})
        need = Need(1, workers, cpus=cluster.cpus, gpus=None if gpus == "auto" else gpus)
        with current_grant().asking(need), joined(show_worker_output=False):
            if runs_models:
                cluster = fitted_to_cluster(cluster, exact=False)
            yield from map_on_actors(cluster, WorkerEnv.capture(job.model_dump_json(), runs_models), make, items)

    return map_items


def _is_a_clusters_driver() -> bool:
    ray = sys.modules.get("ray")
    if ray and ray.is_initialized():
        return ray.get_runtime_context().get_actor_id() is None
    return bool(cluster_address())
