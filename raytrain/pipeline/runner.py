"""Running one job, whether it is new, interrupted or already finished."""

import dataclasses
from collections.abc import Iterator
from contextlib import AbstractContextManager, closing, contextmanager, nullcontext, suppress

from raytrain.cluster.grant import Need, current_grant
from raytrain.config.job import Job
from raytrain.data.preparation.corpus import PrepareOptions
from raytrain.errors import RaytrainError, Stopped
from raytrain.models import pins
from raytrain.pipeline import outages
from raytrain.pipeline.executors import choose_executor
from raytrain.pipeline.fingerprint import refuse_another_job
from raytrain.pipeline.launchers import Launcher, TrainFunction, on_ray
from raytrain.pipeline.provenance import provenance_of
from raytrain.pipeline.signals import StopSignal
from raytrain.pipeline.stages.base import StageContext, stage_for
from raytrain.pipeline.stored_run import Inputs, run_folder, write_record
from raytrain.runs import repair
from raytrain.runs.callbacks import Callback
from raytrain.runs.layout import COMMITS, PROVENANCE
from raytrain.runs.lease import Lease
from raytrain.runs.result import RESULT_FORMAT, Result, read_result
from raytrain.runs.tracking.callback import track_finished_run, with_trackers
from raytrain.runs.writer import RunWriter
from raytrain.storage.notices import warnings_to
from raytrain.storage.retries import brief_retries
from raytrain.training.run_spec import RunSpec, total_steps


def run_job(job: Job, callback: Callback, launcher: Launcher = on_ray) -> Result:
    """Plan a job, and run it unless it has finished. `launcher` is used only if the job trains."""
    stop = StopSignal()
    run = run_folder(job)
    with (
        stop.handled(at_once=True),
        warnings_to(callback.warn),
        outages.explaining_a_full_disk(run if job.trains else None),
    ):
        callback.note(f"{job.path}: reading the model and the data")
        repair.discard_damaged_records(run)
        from raytrain.pipeline.plan import materialize, plan_for  # this brings torch in, which takes seconds

        plan = plan_for(job, PrepareOptions(choose_executor(job), callback.note))
        run_spec, inputs = materialize(plan)
        extension = refuse_another_job(run_spec, inputs)
        if not extension and (result := read_result(run)):
            callback.note(f"{job.path} has already finished")
            track_finished_run(run_spec.job, run_spec.run, callback)
            return result
        for warning in plan.warnings:
            callback.warn(warning)
        return execute_run(run_spec, inputs, with_trackers(job, callback), launcher, stop)


def execute_run(run_spec: RunSpec, inputs: Inputs, callback: Callback, launcher: Launcher, stop: StopSignal) -> Result:
    """Run a job that has been materialized, under its folder's lease. A sweep's actors begin here."""
    job = run_spec.job.model_copy(update={"trackers": {}})  # their secrets must not travel to a worker
    run_spec = dataclasses.replace(run_spec, job=job)
    run = run_spec.run
    steps = total_steps(job, run_spec.data) if job.trains else 0
    with (
        outages.explaining_a_full_disk(run if job.trains else None),
        outages.giving_up_after_a_stop(stop.received),
        Lease(run, on_wait=callback.note) as lease,
        lease.guarding_retries(),
    ):
        extension = refuse_another_job(run_spec, inputs)  # its last driver may have moved on while this one waited
        if extension:
            checkpoint_step = extension.checkpoint_step()
        elif result := read_result(run):
            return result
        with closing(RunWriter(job, run, steps, callback, lease.check)) as run_writer, _recording_failure(run_writer):
            if extension:
                extension.go_back_to(checkpoint_step, run_writer)
            write_record(run, job, inputs)
            run_writer.start()
            show_worker_output = callback.divert(run_writer.ray_log)
            _run_stage(run_spec, inputs, run_writer, _launch(job, launcher, show_worker_output), stop)
    result = read_result(run)
    assert result is not None
    return result


_Launch = AbstractContextManager[tuple[Job, TrainFunction | None]]


def _launch(job: Job, launcher: Launcher, show_worker_output: bool) -> _Launch:
    """Return the launcher's context if the job trains. Any other stage runs in this process, with no workers."""
    if job.trains:
        return launcher(job, show_worker_output)
    current_grant().ask(Need())
    return nullcontext((job, None))


def _run_stage(run_spec: RunSpec, inputs: Inputs, run_writer: RunWriter, launch: _Launch, stop: StopSignal) -> None:
    """Start any workers, run the stage, and put its output and its result in place."""
    with launch as (fitted, train), stop.handled(at_once=False):
        # An exact run must resume with the same threads, so they go on record. The other `cluster` keys may change.
        job = run_spec.job.with_values("cluster", threads=fitted.cluster.threads)
        write_record(run_spec.run, job, inputs)
        hardware = {"threads": fitted.cluster.threads, "gpus": fitted.cluster.gpus}
        provenance = provenance_of(job, run_spec, inputs) | hardware
        if job.trains:  # for the model of any checkpoint
            (run_spec.run / PROVENANCE).write_json({"format_version": RESULT_FORMAT} | provenance)
        stage = stage_for(fitted)
        context = StageContext(dataclasses.replace(run_spec, job=fitted), run_writer, stop.received, stage.state, train)
        with pins.pinned(inputs.get(COMMITS, {})):
            result = stage.run(context)
        if result is not None:
            context.finish(result)
        run_writer.complete(provenance)


@contextmanager
def _recording_failure(run_writer: RunWriter) -> Iterator[None]:
    """Leave the reason for a failure or a stop in the run's status, and tell the user where the run stands."""
    try:
        yield
    except BaseException as error:
        stopped = isinstance(error, Stopped | KeyboardInterrupt)
        saved = run_writer.status.checkpoint_step
        failure = outages.explained(error, saved if run_writer.status.total_steps else None) or error
        reason = "repeat the command to resume" if stopped else (str(failure) or type(error).__name__).splitlines()[0]
        with brief_retries(), suppress(RaytrainError):  # storage may be what failed
            run_writer.abandon("stopped" if stopped else "failed", reason)
        if stopped:
            raise Stopped(f"Stopped. {outages.describe_checkpoint(saved)}; {reason}.") from None
        if failure is not error:
            raise failure from error
        raise
