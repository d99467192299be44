"""The status of a run, and reading it from the run's folder."""

import dataclasses
import time
from dataclasses import dataclass, field
from typing import Any

from raytrain.errors import InputError
from raytrain.runs import manifest
from raytrain.runs.layout import CHECKPOINTS, JOB, RESULT, STAGES, STATUS, SWEEP
from raytrain.runs.logs import read_last_step
from raytrain.storage import Location

FORMAT_VERSION = 1
SILENT_AFTER_SECONDS = 60


@dataclass(frozen=True)
class Status:
    """Where a run stands, as its `status.json` holds it."""

    name: str
    total_steps: int
    state: str = "starting"
    """`pending`, `starting`, `labelling`, `training`, `exporting`, `merging`, `cleaning`, `learning`, `waiting`,
    `paused` or `stopping`; then `finished`, `stopped`, `failed` or `interrupted`."""
    message: str = ""
    step: int = 0
    loss: float | None = None
    workers: int = 0
    tokens_per_second: float | None = None
    mfu: float | None = None
    """The share of the GPUs' peak arithmetic that recent steps have put to use."""
    seconds_left: float | None = None
    dev: dict[str, float | None] = field(default_factory=dict)
    """The latest evaluation or, once the run has finished, that of its model."""
    preemptions: int = 0
    steps_redone: int = 0
    goodput: float | None = None
    """The share of the time since step 1 that went neither to pauses nor to steps that were later redone."""
    checkpoint_step: int = 0
    updated: float = 0.0
    format_version: int = FORMAT_VERSION
    stages: dict[str, str] = field(default_factory=dict)
    """The state of each stage, if the job has stages. The other fields are those of the first that has not finished."""
    owner: str = ""
    """Who last ran it."""
    worker_seconds: float = 0.0
    """The time for which its workers have held their slots, summed over all workers, drivers and stages."""


def stages_in(run: Location) -> list[str]:
    """Return the names of the stages of the job in this folder. A job with no stages has none."""
    return list(((run / STAGES).read_json() or {}).get("stages", ()))


def read_status(run: Location) -> Status:
    stages = {stage: _read_stage(run, stage) for stage in stages_in(run)}
    if not stages:
        return _read_run(run)
    unfinished = [status for status in stages.values() if status.state != "finished"]
    current = unfinished[0] if unfinished else list(stages.values())[-1]
    return dataclasses.replace(
        current,
        stages={stage: status.state for stage, status in stages.items()},
        owner=current.owner or next(iter(stages.values())).owner,
        worker_seconds=sum(status.worker_seconds for status in stages.values()),
        updated=max(status.updated for status in stages.values()),
    )


def _read_stage(run: Location, stage: str) -> Status:
    if (run / stage / STATUS).is_file() or (run / stage / JOB).is_file():
        return _read_run(run / stage)
    return Status(f"{run.name}/{stage}", 0, "pending")


def _read_run(run: Location) -> Status:
    stored = (run / STATUS).read_json()
    if stored:
        status = Status(**{key.name: stored[key.name] for key in dataclasses.fields(Status) if key.name in stored})
    else:
        status = _from_other_files(run)
    if result := (run / RESULT).read_json():
        return _finished(status, result) if "steps" in result else status
    if status.state == "finished":
        return _interrupted(status, f"its {RESULT} is damaged or gone")
    if status.state not in ("stopped", "failed") and time.time() - status.updated > SILENT_AFTER_SECONDS:
        return _interrupted(status, "its driver has gone silent" if status.updated else f"it has no whole {STATUS}")
    return status


def _from_other_files(run: Location) -> Status:
    """Work out what can be known of a run whose `status.json` is damaged or gone."""
    for name in (STAGES, SWEEP):
        if (run / name).is_file():
            raise InputError(f"{run / name} is damaged. Repeat the command that made it, which writes it again.")
    if not ((run / JOB).is_file() or (run / STATUS).is_file()):
        raise InputError(f"There is no run at {run}.")
    status = Status(run.name, total_steps=0, checkpoint_step=manifest.newest_step(run / CHECKPOINTS))
    last = read_last_step(run)
    return dataclasses.replace(status, step=last.step, loss=last.loss) if last else status


def _finished(status: Status, result: dict[str, Any]) -> Status:
    """`result` is the content of `result.json`, which alone decides whether a run has finished."""
    counts: dict[str, Any] = {"step": result["steps"], "total_steps": status.total_steps or result["steps"]}
    counts |= {key: result[key] for key in ("steps_redone", "preemptions", "goodput") if key in result}
    dev = result["metrics"].get("dev", {})
    return dataclasses.replace(status, state="finished", message="", workers=0, dev=dev, **counts)


def _interrupted(status: Status, reason: str) -> Status:
    message = f"{reason}; repeat the command to resume"
    return dataclasses.replace(status, state="interrupted", message=message, workers=0, seconds_left=None)
