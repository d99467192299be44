"""A run at a glance, as `status.json` holds it."""

import dataclasses
import time
from dataclasses import dataclass, field
from typing import Any

from raytrain.errors import InputError
from raytrain.runs import manifest
from raytrain.runs.jsonl import last_line
from raytrain.runs.layout import JOB, RESULT, STAGES, STATUS, SWEEP
from raytrain.runs.logs import METRICS
from raytrain.storage import Location

FORMAT_VERSION = 1
SILENT_AFTER_SECONDS = 60


@dataclass(frozen=True)
class Status:
    name: str
    total_steps: int
    state: str = "starting"
    """`pending`, `starting`, `labelling`, `training`, `exporting`, `merging`, `cleaning`, `learning`, `waiting` or
    `stopping`; then `finished`, `stopped`, `failed` or `interrupted`."""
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


def stages_in(run: Location) -> list[str]:
    return list(((run / STAGES).read_json() or {}).get("stages", ()))


def read_status(run: Location) -> Status:
    if not (stages := stages_in(run)):
        return _read_one(run)
    found = {
        stage: _read_one(run / stage)
        if (run / stage / STATUS).is_file() or (run / stage / JOB).is_file()
        else Status(f"{run.name}/{stage}", 0, "pending")
        for stage in stages
    }
    current = next((each for each in found.values() if each.state != "finished"), found[stages[-1]])
    return dataclasses.replace(current, stages={stage: each.state for stage, each in found.items()})


def _finished(status: Status, result: dict[str, Any]) -> Status:
    """`result` is the content of `result.json`, which alone decides whether a run has finished."""
    counts: dict[str, Any] = {"step": result["steps"], "total_steps": status.total_steps or result["steps"]}
    counts |= {key: result[key] for key in ("steps_redone", "preemptions", "goodput") if key in result}
    dev = result["metrics"].get("dev", {})
    return dataclasses.replace(status, state="finished", message="", workers=0, dev=dev, **counts)


def _read_one(run: Location) -> Status:
    stored = (run / STATUS).read_json() or _from_other_files(run)
    status = Status(**{key.name: stored[key.name] for key in dataclasses.fields(Status) if key.name in stored})
    if result := (run / RESULT).read_json():
        return _finished(status, result) if "steps" in result else status
    if status.state == "finished":
        return _interrupted(status, f"its {RESULT} is damaged or gone")
    if status.state not in ("stopped", "failed") and time.time() - status.updated > SILENT_AFTER_SECONDS:
        return _interrupted(status, "its driver has gone silent" if status.updated else f"it has no whole {STATUS}")
    return status


def _from_other_files(run: Location) -> dict[str, Any]:
    for name in (STAGES, SWEEP):
        if (run / name).is_file():
            raise InputError(f"{run / name} is damaged. Repeat the command that made it, which writes it again.")
    if not ((run / JOB).is_file() or (run / STATUS).is_file()):
        raise InputError(f"There is no run at {run}.")
    last = last_line(run / METRICS) or {"step": 0, "loss": None}
    found = {"name": run.name, "total_steps": 0, "step": last["step"], "loss": last["loss"]}
    return found | {"checkpoint_step": manifest.newest_step(run / "checkpoints")}


def _interrupted(status: Status, reason: str) -> Status:
    message = f"{reason}; repeat the command to resume"
    return dataclasses.replace(status, state="interrupted", message=message, workers=0, seconds_left=None)
