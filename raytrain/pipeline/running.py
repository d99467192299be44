"""One job, from its file to its result, whether it is new, interrupted or already finished."""

import dataclasses
import functools
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager, suppress
from typing import TYPE_CHECKING, Any

from raytrain.config.job import Job
from raytrain.data.corpus import Effort
from raytrain.errors import RaytrainError, Stopped
from raytrain.pipeline import identity, mending, outages
from raytrain.pipeline.results import Result, provenance_of, read_result
from raytrain.pipeline.spreading import spread_for
from raytrain.pipeline.stopping import StopSignal
from raytrain.storage import locate
from raytrain.storage.lease import Lease
from raytrain.storage.notices import warnings_to
from raytrain.storage.retries import briefly
from raytrain.training.journal import Journal, Watcher
from raytrain.training.workload import Workload, total_steps

if TYPE_CHECKING:
    from raytrain.cluster.local import LocalCluster

Train = Callable[[Workload, Journal, Callable[[], bool]], None]
Venue = Callable[[Job, bool], AbstractContextManager[tuple[Job, Train]]]
"""Where training happens. Given a job and whether workers may print, it fills the job's `cluster` keys in."""


@contextmanager
def on_ray(
    job: Job, show_worker_output: bool, embedded: Callable[[], "LocalCluster"] | None = None
) -> Iterator[tuple[Job, Train]]:
    from raytrain.cluster.connection import connect
    from raytrain.cluster.driver import drive

    with connect(job.cluster, show_worker_output, job.train.exact, embedded) as fitted:
        yield job.model_copy(update={"cluster": fitted}), drive


@contextmanager
def on_one_cluster(stages: list[Job]) -> Iterator[Venue]:
    """If they need an embedded cluster, the first that trains starts it, and the others find it there."""
    with ExitStack() as stack:

        @functools.cache
        def embedded() -> "LocalCluster":
            from raytrain.cluster.connection import embedded_for

            return stack.enter_context(embedded_for([job.cluster for job in stages if job.trains]))

        yield functools.partial(on_ray, embedded=embedded)


@contextmanager
def in_this_process(job: Job, show_worker_output: bool) -> Iterator[tuple[Job, Train]]:
    from raytrain.training.solo import train_here

    yield job.with_values("cluster", threads=job.cluster.threads or 1), train_here


@contextmanager
def _with_no_workers(job: Job, show_worker_output: bool) -> Iterator[tuple[Job, Train]]:
    from raytrain.pipeline.cleaning import corpus_here
    from raytrain.pipeline.exporting import export_here
    from raytrain.pipeline.merging import merge_here
    from raytrain.pipeline.vocabulary import vocabulary_here

    chores = {"export": export_here, "merge": merge_here, "vocabulary": vocabulary_here, "corpus": corpus_here}
    yield job, chores[str(job.chore)]


def run_job(job: Job, watcher: Watcher, venue: Venue = on_ray) -> Result:
    stop, run = StopSignal(), locate(job.storage) / job.path
    with (
        stop.handled(at_once=True),
        warnings_to(watcher.warn),
        outages.explaining_a_full_disk(run if job.trains else None),
    ):
        watcher.note(f"{job.path}: reading the model and the data")
        mending.discard_damaged_records(run)
        from raytrain.pipeline.plan import plan_for  # these bring torch in, which takes seconds
        from raytrain.pipeline.supplies import lay_in

        plan = plan_for(job, Effort(spread_for(job), watcher.note))
        workload, inputs = lay_in(plan)
        identity.refuse_another_job(workload.run, workload.job, inputs)
        if result := read_result(workload.run):
            watcher.note(f"{job.path} has already finished")
            return result
        for warning in plan.warnings:
            watcher.warn(warning)
        return carry_out(workload, inputs, watcher, venue, stop)


def carry_out(workload: Workload, inputs: dict[str, Any], watcher: Watcher, venue: Venue, stop: StopSignal) -> Result:
    """The part of a run that needs only the storage."""
    job, run = workload.job, workload.run
    steps, venue = (total_steps(job, workload.data), venue) if job.trains else (0, _with_no_workers)
    with (
        outages.explaining_a_full_disk(run if job.trains else None),
        outages.giving_up_after_a_stop(stop.received),
        Lease(run, on_wait=watcher.note) as lease,
        lease.guarding_retries(),
    ):
        identity.refuse_another_job(run, job, inputs)  # its last driver may have moved on while this one waited
        if result := read_result(run):
            return result
        with closing(Journal(job, run, steps, watcher, lease.check)) as journal, _recording_failure(journal):
            identity.remember(run, job, inputs)
            journal.update("starting", 0)
            if workload.teacher and workload.teacher.labelled:
                mending.discard_damaged_labels(workload.teacher.labelled)
            with venue(job, watcher.divert(journal.ray_log)) as (fitted, train), stop.handled(at_once=False):
                job = job.with_values("cluster", threads=fitted.cluster.threads)
                identity.remember(run, job, inputs)
                train(dataclasses.replace(workload, job=fitted), journal, stop.received)
                hardware = {"threads": fitted.cluster.threads, "gpus": fitted.cluster.gpus}
                journal.complete(provenance_of(job, workload, inputs) | hardware)
    result = read_result(run)
    assert result is not None
    return result


@contextmanager
def _recording_failure(journal: Journal) -> Iterator[None]:
    """Leave the reason in the run's status, and tell the user where the run stands."""
    try:
        yield
    except BaseException as error:
        stopped = isinstance(error, Stopped | KeyboardInterrupt)
        saved = journal.status.checkpoint_step
        failure = outages.explained(error, saved if journal.status.total_steps else None) or error
        reason = "repeat the command to resume" if stopped else (str(failure) or type(error).__name__).splitlines()[0]
        with briefly(), suppress(RaytrainError):  # storage may be what failed
            journal.abandon("stopped" if stopped else "failed", reason)
        if stopped:
            raise Stopped(f"Stopped. {outages.standing(saved)}; {reason}.") from None
        if failure is not error:
            raise failure from error
        raise
