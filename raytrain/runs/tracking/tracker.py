"""What raytrain needs from an experiment tracker, and what it tells one about a run."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from raytrain.storage import Location


@dataclass(frozen=True)
class TrackedRun:
    """A run of raytrain, as it is shown to a tracker."""

    folder: Location
    name: str
    experiment: str
    """The experiment or project to use if neither the settings nor the environment name one."""
    group: str | None
    """The job that this is a stage of, or the sweep that it is a trial of."""
    params: Mapping[str, Any]


class MetricsRow(NamedTuple):
    """The training metrics of one step and, if it was evaluated, its dev scores."""

    step: int
    time: float
    values: dict[str, float]
    evaluated: bool


class Connection(NamedTuple):
    """The tracker's id for a run, and the last step that it has for it."""

    run_id: str
    step: int


class Tracker(ABC):
    """One run in one experiment tracker. Only the constructor is called in the driver's own thread.

    Any other method may block or raise. After an error, `connect` is called again before anything else.
    """

    patience: float = 20
    """How many seconds a call may take before the tracker counts as down."""

    def __init__(self, settings: Any, run: TrackedRun) -> None:
        self.settings = settings
        self.run = run

    @property
    @abstractmethod
    def destination(self) -> object:
        """A JSON value that changes when the settings or the environment send runs somewhere else."""

    @abstractmethod
    def connect(self, key: str, run_id: str | None) -> Connection:
        """Continue the tracker's run that was made for `key`, or make one. `run_id` is the last id that it had."""

    @abstractmethod
    def log(self, rows: Sequence[MetricsRow]) -> None:
        """Log what the tracker lacks of these rows. The last row may come again, and may have been evaluated since."""

    @abstractmethod
    def end(self, state: str, final: Mapping[str, float]) -> None:
        """End the tracker's run as `finished`, `stopped` or `failed`. Only a finished run has `final` values."""
