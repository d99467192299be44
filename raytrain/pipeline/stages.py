"""A job with stages: each is an ordinary run in a folder of its own, and all are checked before the first starts."""

import copy
import dataclasses
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from raytrain.config.job import Job
from raytrain.config.stages import references, with_models
from raytrain.data.corpus import Effort
from raytrain.errors import InputError
from raytrain.pipeline import identity, mending, outages
from raytrain.pipeline.results import Result, read_result
from raytrain.pipeline.running import Venue, on_one_cluster, on_ray, run_job
from raytrain.pipeline.spreading import spread_for
from raytrain.pipeline.stopping import StopSignal
from raytrain.storage import locate
from raytrain.storage.layout import JOB, RESULT, STAGES
from raytrain.storage.local import scratch_folder
from raytrain.storage.notices import warnings_to
from raytrain.training.journal import RESULT_FORMAT, Watcher
from raytrain.training.status import FORMAT_VERSION

if TYPE_CHECKING:
    from raytrain.pipeline.plan import Plan
    from raytrain.pipeline.texts import TextPlan


def run_jobs(jobs: Job | list[Job], watcher: Watcher, venue: Venue | None = None) -> Result:
    if isinstance(jobs, Job):
        return run_job(jobs, watcher, venue or on_ray)
    if venue is None:
        with on_one_cluster(jobs) as venue:
            return run_jobs(jobs, watcher, venue)
    with warnings_to(watcher.warn), outages.explaining_a_full_disk():
        return _run_stages(jobs, watcher, venue)


def _run_stages(jobs: list[Job], watcher: Watcher, venue: Venue) -> Result:
    run = locate(jobs[0].storage) / jobs[0].name
    identity.refuse_a_sweep(run)
    if (run / JOB).is_file():
        raise InputError(f"{run} holds a job with no stages. Give this one another name (name=...).")
    with StopSignal().handled(at_once=True):
        watcher.note("Checking every stage")
        for job in jobs:
            mending.discard_damaged_records(locate(job.storage) / job.path)
        _refuse_changed_stages(jobs, Effort(spread_for(jobs[0]), watcher.note))
    (run / RESULT).delete()
    (run / STAGES).write_json({"format_version": FORMAT_VERSION, "stages": [job.stage for job in jobs]})
    results: dict[str, Result] = {}
    for job in jobs:
        models = {stage: result.output for stage, result in results.items()}
        results[str(job.stage)] = last = run_job(with_models(job, models), watcher, venue)
    totals: dict[str, Any] = {
        key: sum(getattr(each, key) for each in results.values()) for key in ("steps", "steps_redone")
    }
    stages = {stage: {"steps": each.steps, "metrics": each.metrics} for stage, each in results.items()}
    summary = {"name": run.name, **totals, "metrics": last.metrics, "provenance": last.provenance, "stages": stages}
    (run / RESULT).write_json({"format_version": RESULT_FORMAT} | summary)
    return dataclasses.replace(last, **totals, stages=results)


def plans_of(jobs: list[Job], effort: Effort = Effort()) -> Iterator[tuple["Plan | TextPlan", bool]]:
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
                plan = plan_for(with_models(job, models), dataclasses.replace(effort, sample=not ready))
            plan = dataclasses.replace(plan, warnings=[each.replace(f"{scratch}/", "@") for each in plan.warnings])
            yield plan, ready
            if result := read_result(locate(job.storage) / job.path):
                finished.add(stage)
            models[stage] = result.output if result else _stand_in(plan, scratch / stage)


def _refuse_changed_stages(jobs: list[Job], effort: Effort) -> None:
    from raytrain.pipeline.supplies import lay_in

    for plan, has_its_models in plans_of(jobs, effort):
        if has_its_models and (locate(plan.job.storage) / plan.job.path / JOB).is_file():
            workload, inputs = lay_in(plan)
            identity.refuse_another_job(workload.run, plan.job, inputs)


def _stand_in(plan: "Plan | TextPlan", folder: Path) -> str:
    from raytrain.inference.folder import Description
    from raytrain.inference.trained import Trained
    from raytrain.pipeline.texts import TextPlan
    from raytrain.tasks.blueprint import head_changes
    from raytrain.tasks.pretrained import make_config, skeleton

    if isinstance(plan, TextPlan):
        plan.stand_in(folder)
        return str(folder)
    task, start = plan.blueprint.task, plan.blueprint.config
    config = make_config(**(start.to_dict() | head_changes(task, start)))
    config.architectures = [type(skeleton(task.head, copy.deepcopy(config))).__name__]
    config.save_pretrained(folder)
    task.tokenizer.save(folder)
    (Trained.find(plan.job.model).description if plan.job.merge else Description.of(plan.job)).write(folder)
    return str(folder)


@contextmanager
def _naming_stages(stage: str | None, scratch: Path) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        message = str(error).replace(f"{scratch}/", "@")
        raise InputError(f"Stage {stage}: {message}" if stage else message) from None
