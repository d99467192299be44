"""Finding a run's folder, and reading the runs in it: the run itself, its stages or its trials."""

import json
import os
from dataclasses import dataclass
from typing import Any

from raytrain.config.job import Job
from raytrain.config.loading import parse_job, read_yaml
from raytrain.config.stages import dotted, jobs_from
from raytrain.config.sweep import is_sweep
from raytrain.errors import InputError
from raytrain.pipeline.stored_run import folder_of
from raytrain.process import default_storage
from raytrain.runs.layout import JOB, STAGES, STATUS, SUBMISSION, SWEEP
from raytrain.runs.result import Result, read_result
from raytrain.runs.status import stages_in
from raytrain.storage import Location, locate
from raytrain.storage.notices import warn
from raytrain.sweep.state import TRIALS, SweepState

# Where and how a run was computed, which says nothing of what it is.
_INCIDENTAL = ("name", "storage", "cluster.", "checkpoint.", "train.seed")


@dataclass(frozen=True)
class StoredRun:
    """A run as its folder describes it. It has no `result` until it has finished."""

    name: str
    folder: Location
    job: Job
    result: Result | None
    setting: dict[str, Any]
    """The keys that set it apart, other than its seed: a trial's values, or any other run's whole job."""
    keys: dict[str, Any]
    """All the keys that it can be grouped by."""


def find_run(run: str | os.PathLike[str]) -> Location:
    """Return the folder of a run that is given as a folder, a job or sweep file, or a name in the default storage."""
    text = os.fspath(run)
    location = locate(run)
    if text.lower().endswith((".yaml", ".yml")) and location.path and location.is_file():
        if is_sweep(read_yaml(location.path, "job")):
            from raytrain.sweep.trial_jobs import TrialJobs

            return TrialJobs(run).folder
        return folder_of(jobs_from(run))
    if "/" not in text and not any((location / name).is_file() for name in (STATUS, STAGES, SWEEP, SUBMISSION)):
        return locate(default_storage()) / text
    return location


def runs_in(folder: Location) -> list[StoredRun]:
    """Return the runs in a folder that have begun."""
    if sweep := SweepState.read(folder):
        found = []
        for setting, trial in sweep.trials():
            values = ({"variant": setting.variant} if setting.variant else {}) | setting.values
            found.append(read_run(trial.name, folder / TRIALS / trial.name, values | {"sweep": sweep.name}))
    elif stages := stages_in(folder):
        found = [read_run(f"{folder.name}/{stage}", folder / stage) for stage in stages]
    elif (folder / JOB).is_file():
        found = [read_run(folder.name, folder)]
    else:
        raise InputError(f"There is no run or sweep at {folder}.")
    return [run for run in found if run]


def shown(value: Any) -> str:
    """Return the value of a key as a table shows it."""
    if isinstance(value, str):
        return value
    return f"{value:g}" if isinstance(value, float) else json.dumps(value)


def read_run(name: str, folder: Location, values: dict[str, Any] | None = None) -> StoredRun | None:
    """Return the run in a folder, or None if it has not begun. `values` are those that set a trial apart."""
    content = (folder / JOB).read()
    if content is None:
        return None
    if b"\0" in content or not content.endswith(b"\n"):
        warn(f"{folder / JOB} is damaged, so that run is left out. Repeating its command writes the file again.")
        return None
    job = parse_job(content.decode(), str(folder / JOB))
    home = f"{job.storage}/{job.name}/"
    own = {}
    for key, value in dotted(job.model_dump(mode="json")):
        if isinstance(value, str) and value.startswith(home):  # it names an earlier stage
            value = "@" + value.removeprefix(home).removesuffix("/model")
        own[key] = value[0] if isinstance(value, list) and len(value) == 1 else value
    setting = values or {key: value for key, value in own.items() if not key.startswith(_INCIDENTAL)}
    return StoredRun(name, folder, job, read_result(folder), setting, own | {"name": name} | setting)
