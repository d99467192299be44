"""A run at a glance, as `status.json` holds it."""

import dataclasses
import math
import time
from dataclasses import dataclass, field
from typing import Any

from raytrain.errors import InputError
from raytrain.storage import Location

FORMAT_VERSION = 1
SILENT_AFTER_SECONDS = 60


@dataclass(frozen=True)
class Status:
    name: str
    total_steps: int
    state: str = "starting"
    """`starting`, `training`, `waiting`, `stopping`, then `finished`, `stopped`, `failed` or `interrupted`."""
    message: str = ""
    step: int = 0
    loss: float | None = None
    workers: int = 0
    tokens_per_second: float | None = None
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


def without_nan(value: Any) -> Any:
    """JSON has no NaN or infinity, so they are stored as null."""
    if isinstance(value, dict):
        return {key: without_nan(item) for key, item in value.items()}
    return None if isinstance(value, float) and not math.isfinite(value) else value


def read_status(run: Location) -> Status:
    stored = (run / "status.json").read_json()
    if stored is None:
        raise InputError(f"There is no run at {run}.")
    status = Status(**{key.name: stored[key.name] for key in dataclasses.fields(Status) if key.name in stored})
    if status.state not in ("finished", "stopped", "failed") and time.time() - status.updated > SILENT_AFTER_SECONDS:
        message = "its driver has gone silent; repeat the command to resume"
        return dataclasses.replace(status, state="interrupted", message=message, workers=0, seconds_left=None)
    return status
