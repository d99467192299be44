"""A run at a glance, as `status.json` holds it."""

import dataclasses
import time
from dataclasses import dataclass, field

from raytrain.errors import InputError
from raytrain.storage import Location
from raytrain.storage.layout import STAGES, STATUS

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
    """The latest evaluation."""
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
        if (run / stage / STATUS).is_file()
        else Status(f"{run.name}/{stage}", 0, "pending")
        for stage in stages
    }
    current = next((each for each in found.values() if each.state != "finished"), found[stages[-1]])
    return dataclasses.replace(current, stages={stage: each.state for stage, each in found.items()})


def _read_one(run: Location) -> Status:
    stored = (run / STATUS).read_json()
    if stored is None:
        raise InputError(f"There is no run at {run}.")
    status = Status(**{key.name: stored[key.name] for key in dataclasses.fields(Status) if key.name in stored})
    if status.state not in ("finished", "stopped", "failed") and time.time() - status.updated > SILENT_AFTER_SECONDS:
        message = "its driver has gone silent; repeat the command to resume"
        return dataclasses.replace(status, state="interrupted", message=message, workers=0, seconds_left=None)
    return status
