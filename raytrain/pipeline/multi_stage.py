"""Running a job with stages. Each is an ordinary run in a folder of its own, and all are checked before any starts."""

import dataclasses
import sys
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any

from raytrain.config.job import Job
from raytrain.config.stages import as_list, references, with_models
from raytrain.data.preparation.corpus import PrepareOptions
from raytrain.errors import InputError
from raytrain.pipeline import outages
from raytrain.pipeline.executors import choose_executor
from raytrain.pipeline.fingerprint import refuse_a_sweep, refuse_another_job, refuse_stages
from raytrain.pipeline.launchers import Launcher, on_one_cluster
from raytrain.pipeline.presence import present_in_storage
from raytrain.pipeline.runner import run_job
from raytrain.pipeline.signals import StopSignal
from raytrain.pipeline.stages.base import Plan, stage_for
from raytrain.pipeline.stored_run import folder_of, read_record, run_folder
from raytrain.runs import layout, repair
from raytrain.runs.callbacks import Callback
from raytrain.runs.result import RESULT_FORMAT, Result, read_result
from raytrain.runs.status import FORMAT_VERSION
from raytrain.storage import Location
from raytrain.storage.local import scratch_folder
from raytrain.storage.notices import warnings_to


def run_jobs(
    jobs: Job | list[Job], callback: Callback, launcher: Launcher | None = None, overrule_stop: bool = True
) -> Result:
    """Run what a job file holds: one job, or its stages in order. By default they train on Ray.

    With `overrule_stop`, an earlier `raytrain stop` no longer counts, as befits a command that a person has given.
    """
    folder = folder_of(jobs)
    with warnings_to(callback.warn), present_in_storage(folder, "run", overrule_stop):
        # Ray can start in the seconds that torch takes to import. A job that has finished will hardly need it.
        at_once = "torch" not in sys.modules and not (folder / layout.RESULT).is_file()
        stages = as_list(jobs)
        with nullcontext(launcher) if launcher else on_one_cluster(stages, at_once) as chosen:
            if isinstance(jobs, Job):
                return run_job(jobs, callback, chosen)
            with outages.explaining_a_full_disk():
                return _run_stages(jobs, callback, chosen)


def refuse_other_work(jobs: Job | list[Job], prepare_options: PrepareOptions = PrepareOptions()) -> list[str]:
    """Plan every stage, and refuse a folder that has begun as anything else. Return the runs to be made longer."""
    from raytrain.pipeline.plan import materialize  # this brings torch in, which takes seconds

    folder = folder_of(jobs)
    refuse_a_sweep(folder)
    if isinstance(jobs, Job):
        refuse_stages(folder)
        jobs = [jobs]
    elif (folder / layout.JOB).is_file():
        raise InputError(f"{folder} holds a job with no stages. Give this one another name (name=...).")
    longer: list[str] = []
    changing: set[str | None] = set()  # the stages that are made longer, and those that are made from them
    for job, (plan, has_its_inputs) in zip(jobs, plans_of(jobs, prepare_options), strict=True):
        run = run_folder(job)
        for stage in references(job):
            if stage not in changing:
                continue
            if read_record(run):
                raise InputError(
                    f"The stage {stage} would get a new model, and {job.stage} was made from its old one. "
                    f"Give {job.stage} another name, or delete {run}, so that it is made again."
                )
            changing.add(job.stage)
        if has_its_inputs and (run / layout.JOB).is_file() and refuse_another_job(*materialize(plan)):
            longer.append(job.path)
            changing.add(job.stage)
    return longer


def _run_stages(jobs: list[Job], callback: Callback, launcher: Launcher) -> Result:
    folder = folder_of(jobs)
    with StopSignal().handled(at_once=True):
        callback.note("Checking every stage")
        for job in jobs:
            repair.discard_damaged_records(run_folder(job))
        refuse_other_work(jobs, PrepareOptions(choose_executor(jobs[0]), callback.note))

    (folder / layout.RESULT).delete()
    (folder / layout.STAGES).write_json({"format_version": FORMAT_VERSION, "stages": [job.stage for job in jobs]})
    results: dict[str, Result] = {}
    for job in jobs:
        outputs = {stage: result.output for stage, result in results.items()}
        results[str(job.stage)] = run_job(with_models(job, outputs), callback, launcher)
    return _write_overall_result(folder, results)


def _write_overall_result(folder: Location, results: dict[str, Result]) -> Result:
    """The result of the whole job is its last stage's, with the steps of all."""
    last = list(results.values())[-1]
    totals: dict[str, Any] = {
        "steps": sum(result.steps for result in results.values()),
        "steps_redone": sum(result.steps_redone for result in results.values()),
    }
    stages = {stage: {"steps": result.steps, "metrics": result.metrics} for stage, result in results.items()}
    summary = {"name": folder.name, **totals, "metrics": last.metrics, "provenance": last.provenance, "stages": stages}
    (folder / layout.RESULT).write_json({"format_version": RESULT_FORMAT} | summary)
    return dataclasses.replace(last, **totals, stages=results)


def plans_of(jobs: list[Job], prepare_options: PrepareOptions = PrepareOptions()) -> Iterator[tuple[Plan, bool]]:
    """Yield each stage's plan, and whether the stages that it names have finished.

    The output of one that has not is replaced by a stand-in (`Stage.write_stand_in`). Only a sample of a corpus is then
    read, since its tokens would not be the ones to train on.
    """
    from raytrain.pipeline.plan import plan_for

    outputs: dict[str, str] = {}
    finished: set[str] = set()
    with scratch_folder() as scratch:
        for job in jobs:
            stage = str(job.stage)
            ready = finished.issuperset(references(job))
            with _naming_the_stage(job.stage, scratch):
                plan = plan_for(with_models(job, outputs), dataclasses.replace(prepare_options, sample=not ready))
            warnings = [_with_stage_names(warning, scratch) for warning in plan.warnings]
            plan = dataclasses.replace(plan, warnings=warnings, summary=_with_stage_names(plan.summary, scratch))
            yield plan, ready
            if result := read_result(run_folder(job)):
                finished.add(stage)
                outputs[stage] = result.output
            else:
                stage_for(plan.job).write_stand_in(plan, scratch / stage)
                outputs[stage] = str(scratch / stage)


@contextmanager
def _naming_the_stage(stage: str | None, scratch: Path) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        message = _with_stage_names(str(error), scratch)
        raise InputError(f"Stage {stage}: {message}" if stage else message) from None


def _with_stage_names(text: str, scratch: Path) -> str:
    """Show each stand-in's folder as the "@stage" that the user wrote."""
    return text.replace(f"{scratch}/", "@")
