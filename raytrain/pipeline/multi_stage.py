"""A job with stages: each is an ordinary run in a folder of its own, and all are checked before the first starts."""

import copy
import dataclasses
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from raytrain.config.job import Job
from raytrain.config.stages import references, with_models
from raytrain.data.corpus.prepare import PrepareOptions
from raytrain.errors import InputError
from raytrain.pipeline import fingerprint as fingerprints
from raytrain.pipeline import outages
from raytrain.pipeline.executors import choose_executor
from raytrain.pipeline.runner import Launcher, on_one_cluster, on_ray, run_job
from raytrain.pipeline.signals import StopSignal
from raytrain.runs import repair
from raytrain.runs.layout import JOB, RESULT, STAGES
from raytrain.runs.result import Result, read_result
from raytrain.runs.status import FORMAT_VERSION
from raytrain.runs.writer import RESULT_FORMAT, Callback
from raytrain.storage import locate
from raytrain.storage.local import scratch_folder
from raytrain.storage.notices import warnings_to

if TYPE_CHECKING:
    from raytrain.pipeline.plan import Plan
    from raytrain.pipeline.stages.text_plan import TextPlan


def run_jobs(jobs: Job | list[Job], callback: Callback, launcher: Launcher | None = None) -> Result:
    if isinstance(jobs, Job):
        return run_job(jobs, callback, launcher or on_ray)
    if launcher is None:
        with on_one_cluster(jobs) as launcher:
            return run_jobs(jobs, callback, launcher)
    with warnings_to(callback.warn), outages.explaining_a_full_disk():
        return _run_stages(jobs, callback, launcher)


def _run_stages(jobs: list[Job], callback: Callback, launcher: Launcher) -> Result:
    run = locate(jobs[0].storage) / jobs[0].name
    fingerprints.refuse_a_sweep(run)
    if (run / JOB).is_file():
        raise InputError(f"{run} holds a job with no stages. Give this one another name (name=...).")
    with StopSignal().handled(at_once=True):
        callback.note("Checking every stage")
        for job in jobs:
            repair.discard_damaged_records(locate(job.storage) / job.path)
        _refuse_changed_stages(jobs, PrepareOptions(choose_executor(jobs[0]), callback.note))
    (run / RESULT).delete()
    (run / STAGES).write_json({"format_version": FORMAT_VERSION, "stages": [job.stage for job in jobs]})
    results: dict[str, Result] = {}
    for job in jobs:
        models = {stage: result.output for stage, result in results.items()}
        results[str(job.stage)] = last = run_job(with_models(job, models), callback, launcher)
    totals: dict[str, Any] = {
        key: sum(getattr(each, key) for each in results.values()) for key in ("steps", "steps_redone")
    }
    stages = {stage: {"steps": each.steps, "metrics": each.metrics} for stage, each in results.items()}
    summary = {"name": run.name, **totals, "metrics": last.metrics, "provenance": last.provenance, "stages": stages}
    (run / RESULT).write_json({"format_version": RESULT_FORMAT} | summary)
    return dataclasses.replace(last, **totals, stages=results)


def plans_of(
    jobs: list[Job], prepare_options: PrepareOptions = PrepareOptions()
) -> Iterator[tuple["Plan | TextPlan", bool]]:
    """Each stage's plan, and whether the stages that it names have finished.

    One that has not is stood in for by its config and tokenizer, which is all that a plan reads, or by a few
    documents. Only a sample of a corpus is then read, since its tokens would not be the ones to train on.
    """
    from raytrain.pipeline.plan import plan_for

    models: dict[str, str] = {}
    finished: set[str] = set()
    with scratch_folder() as scratch:
        for job in jobs:
            stage, ready = str(job.stage), finished.issuperset(references(job))
            with _naming_stages(job.stage, scratch):
                plan = plan_for(with_models(job, models), dataclasses.replace(prepare_options, sample=not ready))
            plan = dataclasses.replace(plan, warnings=[each.replace(f"{scratch}/", "@") for each in plan.warnings])
            yield plan, ready
            if result := read_result(locate(job.storage) / job.path):
                finished.add(stage)
            models[stage] = result.output if result else _stand_in(plan, scratch / stage)


def _refuse_changed_stages(jobs: list[Job], prepare_options: PrepareOptions) -> None:
    from raytrain.pipeline.stages.materialize import materialize

    for plan, has_its_models in plans_of(jobs, prepare_options):
        if has_its_models and (locate(plan.job.storage) / plan.job.path / JOB).is_file():
            run_spec, inputs = materialize(plan)
            fingerprints.refuse_another_job(run_spec.run, plan.job, inputs)


def _stand_in(plan: "Plan | TextPlan", folder: Path) -> str:
    from raytrain.inference.metadata import ModelMetadata
    from raytrain.inference.saved_model import SavedModel
    from raytrain.models.hf import make_config, meta_model
    from raytrain.pipeline.stages.text_plan import TextPlan
    from raytrain.tasks.core.loading import head_changes

    if isinstance(plan, TextPlan):
        plan.stand_in(folder)
        return str(folder)
    task, start = plan.model_spec.task, plan.model_spec.config
    config = make_config(**(start.to_dict() | head_changes(task, start)))
    config.architectures = [type(meta_model(task.head, copy.deepcopy(config))).__name__]
    config.save_pretrained(folder)
    task.tokenizer.save(folder)
    (SavedModel.find(plan.job.model).metadata if plan.job.merge else ModelMetadata.of(plan.job)).write(folder)
    return str(folder)


@contextmanager
def _naming_stages(stage: str | None, scratch: Path) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        message = str(error).replace(f"{scratch}/", "@")
        raise InputError(f"Stage {stage}: {message}" if stage else message) from None
