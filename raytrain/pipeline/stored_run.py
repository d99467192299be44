"""The job and the inputs that a run folder records, and what a resumed run takes over from them."""

from typing import Any, NamedTuple

from raytrain.config.data import RULES
from raytrain.config.job import Job
from raytrain.config.loading import dump_job, parse_job
from raytrain.errors import InputError
from raytrain.runs import layout, manifest
from raytrain.runs.layout import COMMITS
from raytrain.storage import Location, locate

Inputs = dict[str, Any]
"""A run's `inputs.json`: hashes of the content that its job points at, so that moving a file changes nothing."""

INPUTS_FORMAT = 1
DEFAULTS = "defaults"
"""The entry of a run's inputs that lists the keys which its job left open."""


class RunRecord(NamedTuple):
    """What a run began with."""

    job: Job
    inputs: Inputs


def run_folder(job: Job) -> Location:
    return locate(job.storage) / job.path


def folder_of(jobs: Job | list[Job]) -> Location:
    """Return the folder of all that a job file holds."""
    return run_folder(jobs) if isinstance(jobs, Job) else locate(jobs[0].storage) / jobs[0].name


def write_record(run: Location, job: Job, inputs: Inputs) -> None:
    (run / layout.JOB).write(dump_job(job).encode())
    (run / layout.INPUTS).write_json(inputs)


def read_record(run: Location) -> RunRecord | None:
    """Return what the run in this folder began with, or None if it has nothing that is worth keeping."""
    job = (run / layout.JOB).read()
    inputs = (run / layout.INPUTS).read_json()
    if job is None or inputs is None or not _is_worth_keeping(run):
        return None
    return RunRecord(parse_job(job.decode(errors="replace"), str(run / layout.JOB)), inputs)


def read_record_unless_damaged(run: Location) -> RunRecord | None:
    """Like `read_record`, for planning. A damaged job.yaml is dealt with when the job is run."""
    try:
        return read_record(run)
    except InputError:
        return None


def commits_in(run: Location) -> dict[str, str]:
    """Return the commits of the hub's models that the run in this folder began with."""
    commits = ((run / layout.INPUTS).read_json() or {}).get(COMMITS)
    return dict(commits) if commits and _is_worth_keeping(run) else {}


def commits_for(job: Job, run: Location) -> dict[str, str]:
    """Return the commits that a job is held to: those of its own run, and otherwise those of its other stages."""
    commits: dict[str, str] = {}
    for folder in [*_stage_folders(job), run]:
        commits |= commits_in(folder)
    return commits


def has_the_first_rules(run: Location) -> bool:
    """Return whether the run in this folder is worth keeping, and reads its data as the first release did."""
    record = read_record_unless_damaged(run)
    if record is None:
        return False
    has_read_examples = "data" in record.inputs and "merged" not in record.inputs
    return has_read_examples and record.job.data.rules != RULES


def rules_for(job: Job, run: Location) -> int:
    """Return a job's `data.rules`. All its stages have the same, or a student's labels might not be its teacher's."""
    if job.data.rules:
        return job.data.rules
    return 1 if any(map(has_the_first_rules, [run, *_stage_folders(job)])) else RULES


def _stage_folders(job: Job) -> list[Location]:
    """Return the folder of each stage that is recorded for the job file that `job` is a stage of."""
    if not job.stage:
        return []
    whole = locate(job.storage) / job.name
    stages = ((whole / layout.STAGES).read_json() or {}).get("stages", ())
    return [whole / stage for stage in stages]


def _is_worth_keeping(run: Location) -> bool:
    status = (run / layout.STATUS).read_json() or {}
    under_way = bool(status.get("step")) and status.get("state") != "failed"
    return under_way or (run / layout.RESULT).is_file() or any(manifest.list_checkpoints(run / "checkpoints").values())
