"""One job, from its file to its result, whether it is new, interrupted or already finished."""

import dataclasses
import functools
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager, suppress
from typing import TYPE_CHECKING, Any

from raytrain.config.job import Job
from raytrain.data.corpus.prepare import PrepareOptions
from raytrain.distributed.strategies import strategy_for
from raytrain.errors import RaytrainError, Stopped
from raytrain.pipeline import fingerprint as fingerprints
from raytrain.pipeline import outages
from raytrain.pipeline.executors import choose_executor
from raytrain.pipeline.provenance import provenance_of
from raytrain.pipeline.signals import StopSignal
from raytrain.runs import repair
from raytrain.runs.lease import Lease
from raytrain.runs.result import Result, read_result
from raytrain.runs.writer import Callback, RunWriter
from raytrain.storage import locate
from raytrain.storage.notices import warnings_to
from raytrain.storage.retries import briefly
from raytrain.training.run_spec import RunSpec, total_steps

if TYPE_CHECKING:
    from raytrain.cluster.local.cluster import LocalCluster

Train = Callable[[RunSpec, RunWriter, Callable[[], bool]], None]
Launcher = Callable[[Job, bool], AbstractContextManager[tuple[Job, Train]]]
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
def on_one_cluster(stages: list[Job]) -> Iterator[Launcher]:
    """If they need an embedded cluster, the first that trains starts it, and the others find it there."""
    with ExitStack() as stack:

        @functools.cache
        def embedded() -> "LocalCluster":
            from raytrain.cluster.connection import embedded_for

            return stack.enter_context(embedded_for([job.cluster for job in stages if job.trains]))

        yield functools.partial(on_ray, embedded=embedded)


@contextmanager
def in_this_process(job: Job, show_worker_output: bool) -> Iterator[tuple[Job, Train]]:
    yield job.with_values("cluster", threads=job.cluster.threads or 1), strategy_for(job).train_in_process


@contextmanager
def _with_no_workers(job: Job, show_worker_output: bool) -> Iterator[tuple[Job, Train]]:
    from raytrain.pipeline.stages.corpus import corpus_here
    from raytrain.pipeline.stages.export import export_here
    from raytrain.pipeline.stages.merge import merge_here
    from raytrain.pipeline.stages.vocabulary import vocabulary_here

    chores = {"export": export_here, "merge": merge_here, "vocabulary": vocabulary_here, "corpus": corpus_here}
    yield job, chores[str(job.chore)]


def run_job(job: Job, callback: Callback, launcher: Launcher = on_ray) -> Result:
    stop, run = StopSignal(), locate(job.storage) / job.path
    with (
        stop.handled(at_once=True),
        warnings_to(callback.warn),
        outages.explaining_a_full_disk(run if job.trains else None),
    ):
        callback.note(f"{job.path}: reading the model and the data")
        repair.discard_damaged_records(run)
        from raytrain.pipeline.plan import plan_for  # these bring torch in, which takes seconds
        from raytrain.pipeline.stages.materialize import materialize

        plan = plan_for(job, PrepareOptions(choose_executor(job), callback.note))
        run_spec, inputs = materialize(plan)
        fingerprints.refuse_another_job(run_spec.run, run_spec.job, inputs)
        if result := read_result(run_spec.run):
            callback.note(f"{job.path} has already finished")
            return result
        for warning in plan.warnings:
            callback.warn(warning)
        return execute_run(run_spec, inputs, callback, launcher, stop)


def execute_run(
    run_spec: RunSpec, inputs: dict[str, Any], callback: Callback, launcher: Launcher, stop: StopSignal
) -> Result:
    """The part of a run that needs only the storage."""
    job, run = run_spec.job, run_spec.run
    steps, launcher = (total_steps(job, run_spec.data), launcher) if job.trains else (0, _with_no_workers)
    with (
        outages.explaining_a_full_disk(run if job.trains else None),
        outages.giving_up_after_a_stop(stop.received),
        Lease(run, on_wait=callback.note) as lease,
        lease.guarding_retries(),
    ):
        fingerprints.refuse_another_job(run, job, inputs)  # its last driver may have moved on while this one waited
        if result := read_result(run):
            return result
        with closing(RunWriter(job, run, steps, callback, lease.check)) as run_writer, _recording_failure(run_writer):
            fingerprints.remember(run, job, inputs)
            run_writer.update("starting", 0)
            if run_spec.teacher and run_spec.teacher.labelled:
                repair.discard_damaged_labels(run_spec.teacher.labelled)
            with launcher(job, callback.divert(run_writer.ray_log)) as (fitted, train), stop.handled(at_once=False):
                job = job.with_values("cluster", threads=fitted.cluster.threads)
                fingerprints.remember(run, job, inputs)
                train(dataclasses.replace(run_spec, job=fitted), run_writer, stop.received)
                hardware = {"threads": fitted.cluster.threads, "gpus": fitted.cluster.gpus}
                run_writer.complete(provenance_of(job, run_spec, inputs) | hardware)
    result = read_result(run)
    assert result is not None
    return result


@contextmanager
def _recording_failure(run_writer: RunWriter) -> Iterator[None]:
    """Leave the reason in the run's status, and tell the user where the run stands."""
    try:
        yield
    except BaseException as error:
        stopped = isinstance(error, Stopped | KeyboardInterrupt)
        saved = run_writer.status.checkpoint_step
        failure = outages.explained(error, saved if run_writer.status.total_steps else None) or error
        reason = "repeat the command to resume" if stopped else (str(failure) or type(error).__name__).splitlines()[0]
        with briefly(), suppress(RaytrainError):  # storage may be what failed
            run_writer.abandon("stopped" if stopped else "failed", reason)
        if stopped:
            raise Stopped(f"Stopped. {outages.standing(saved)}; {reason}.") from None
        if failure is not error:
            raise failure from error
        raise
