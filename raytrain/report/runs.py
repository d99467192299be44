"""The runs that a folder holds: itself, its stages or its trials."""

import json
import os
from dataclasses import dataclass
from typing import Any

from raytrain.config.job import Job
from raytrain.config.loading import parse_job, read_yaml
from raytrain.config.stage_kinds import section_kinds
from raytrain.config.stages import dotted, jobs_from
from raytrain.errors import InputError
from raytrain.runs.layout import JOB, STAGES, STATUS, SWEEP
from raytrain.runs.result import Result, read_result
from raytrain.runs.status import stages_in
from raytrain.storage import Location, locate
from raytrain.storage.notices import warn
from raytrain.sweep.state import TRIALS, SweepState

# Where and how a run was computed, which says nothing of what it is.
_INCIDENTAL = ("name", "storage", "cluster.", "checkpoint.", "train.seed")


@dataclass(frozen=True)
class StoredRun:
    name: str
    folder: Location
    job: Job
    result: Result | None
    setting: dict[str, Any]
    """What sets it apart, but for its seed. A trial's is its values, and any other run's is its job."""
    keys: dict[str, Any]
    """All that it can be grouped by."""


def find_run(run: str | os.PathLike[str]) -> Location:
    """From a folder, a job or sweep file, or a name in the default storage."""
    text, location = os.fspath(run), locate(run)
    if text.lower().endswith((".yaml", ".yml")) and location.path and location.is_file():
        if not {"task", "stages", *section_kinds()} & set(read_yaml(location.path, "job")):
            from raytrain.sweep.trial_jobs import TrialJobs

            return TrialJobs(run).folder
        jobs = jobs_from(run)
        return locate(jobs[0].storage) / jobs[0].name if isinstance(jobs, list) else locate(jobs.storage) / jobs.path
    if "/" not in text and not any((location / name).is_file() for name in (STATUS, STAGES, SWEEP)):
        return locate(Job.model_fields["storage"].default) / text
    return location


def runs_in(folder: Location) -> list[StoredRun]:
    """Those that have begun."""
    if record := SweepState.read(folder):
        found = []
        for setting, trial in record.trials():
            values = ({"variant": setting.variant} if setting.variant else {}) | setting.values
            found.append(_run(trial.name, folder / TRIALS / trial.name, values | {"sweep": record.name}))
    elif stages := stages_in(folder):
        found = [_run(f"{folder.name}/{stage}", folder / stage) for stage in stages]
    elif (folder / JOB).is_file():
        found = [_run(folder.name, folder)]
    else:
        raise InputError(f"There is no run or sweep at {folder}.")
    return [run for run in found if run]


def shown(value: Any) -> str:
    return value if isinstance(value, str) else f"{value:g}" if isinstance(value, float) else json.dumps(value)


def _run(name: str, folder: Location, values: dict[str, Any] | None = None) -> StoredRun | None:
    if (content := (folder / JOB).read()) is None:
        return None
    if b"\0" in content or not content.endswith(b"\n"):
        warn(f"{folder / JOB} is damaged, so that run is left out. Repeating its command writes the file again.")
        return None
    job, own = parse_job(content.decode(), str(folder / JOB)), {}
    for key, value in dotted(job.model_dump(mode="json")):
        if isinstance(value, str) and value.startswith(home := f"{job.storage}/{job.name}/"):
            value = "@" + value.removeprefix(home).removesuffix("/model")
        own[key] = value[0] if isinstance(value, list) and len(value) == 1 else value
    setting = values or {key: value for key, value in own.items() if not key.startswith(_INCIDENTAL)}
    return StoredRun(name, folder, job, read_result(folder), setting, own | {"name": name} | setting)
