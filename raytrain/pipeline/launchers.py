"""Where a job that trains gets its workers: on a Ray cluster, or in this process."""

import functools
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import TYPE_CHECKING

from raytrain.config.job import Job
from raytrain.distributed.strategies import strategy_for
from raytrain.runs.writer import RunWriter
from raytrain.training.run_spec import RunSpec

if TYPE_CHECKING:
    from raytrain.cluster.local.cluster import LocalCluster

TrainFunction = Callable[[RunSpec, RunWriter, Callable[[], bool]], None]
"""A function that trains until the run is finished. Once its last argument returns true, it saves and stops."""

Launcher = Callable[[Job, bool], AbstractContextManager[tuple[Job, TrainFunction]]]
"""A launcher is given a job and whether its workers may print. Its context provides the job, with the `cluster` keys
filled in for the hardware at hand, and the function that trains there."""


@contextmanager
def on_ray(
    job: Job, show_worker_output: bool, embedded: Callable[[], "LocalCluster"] | None = None
) -> Iterator[tuple[Job, TrainFunction]]:
    """Launch on the Ray cluster at hand or, if there is none, on an embedded one."""
    from raytrain.cluster.connection import connect
    from raytrain.cluster.driver import drive

    with connect(job.cluster, show_worker_output, job.train.exact, embedded) as fitted:
        yield job.model_copy(update={"cluster": fitted}), drive


@contextmanager
def on_one_cluster(stages: list[Job], at_once: bool) -> Iterator[Launcher]:
    """Provide a launcher for all of a job's stages, which share any embedded cluster.

    That is started when a stage first needs it or, with `at_once`, while the job is still being planned.
    """
    with ExitStack() as stack:

        @functools.cache
        def starting() -> "LocalCluster":
            from raytrain.cluster.connection import embedded_for

            cluster = embedded_for([job.cluster for job in stages if job.trains])
            cluster.start()
            return stack.push(cluster)

        def embedded() -> "LocalCluster":
            starting().nodes[0].wait_until_up()
            return starting()

        if at_once and stages[0].trains:
            from raytrain.cluster.connection import has_a_cluster

            if not has_a_cluster():
                starting()
        yield functools.partial(on_ray, embedded=embedded)


@contextmanager
def in_this_process(job: Job, show_worker_output: bool) -> Iterator[tuple[Job, TrainFunction]]:
    """Launch as a single worker in this process, with no Ray."""
    yield job.with_values("cluster", threads=job.cluster.threads or 1), strategy_for(job).train_in_process
