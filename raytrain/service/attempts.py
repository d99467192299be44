"""The record of each driver that the scheduler has started for a run, in `<run>/.queue/attempts/N.json`.

The scheduler writes it first, the driver keeps it up to date, and the scheduler closes it if the driver could not.
"""

from typing import Literal

from raytrain.cluster.grant import Need
from raytrain.runs.layout import QUEUE
from raytrain.service.records import Record
from raytrain.storage import Location

Ending = Literal["finished", "failed", "stopped", "busy", "crashed", "lost"]
"""`failed` is for good. `busy` means that another driver had the run, `crashed` that this one died or met an error that
may pass, and `lost` that it went with its cluster."""


class Attempt(Record):
    """One driver's work on a run."""

    number: int
    ticket: str
    job: str
    """The id of its Ray job."""
    started: float
    need: Need
    crashes: int = 0
    """How many attempts before it have crashed since the run last saved anything new."""
    losses: int = 0
    """How many were lost in that time."""
    saved_before: str = ""
    """What the run had saved when the attempt before it ended."""
    saved: str = ""
    """A value that changes when the run has saved more."""
    progress: str = ""
    """A value that changes with each step, or each part of other work."""
    heartbeat: float = 0.0
    warnings: tuple[tuple[float, str], ...] = ()
    """Each warning that the driver gave, after its time."""
    ending: Ending | None = None
    ended: float = 0.0
    error: str = ""
    """The name of the error's class."""
    message: str = ""

    def store(self, run: Location) -> None:
        self.write(_folder(run) / f"{self.number}.json")


def attempt_numbers(run: Location) -> list[int]:
    names = (name.removesuffix(".json") for name in _folder(run).files())
    return sorted(int(name) for name in names if name.isdecimal())


def read_attempt(run: Location, number: int) -> Attempt | None:
    return Attempt.read(_folder(run) / f"{number}.json")


def last_attempt(run: Location) -> Attempt | None:
    numbers = attempt_numbers(run)
    return read_attempt(run, numbers[-1]) if numbers else None


def _folder(run: Location) -> Location:
    return run / QUEUE / "attempts"
