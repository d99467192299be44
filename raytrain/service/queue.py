"""The queue's files in `<storage>/.queue`. Each has one kind of writer, so that no update is lost.

tickets/ID.json   a run that is wanted. Users write these, and the scheduler removes one when its run has ended.
state.json        the scheduler's decisions, which drivers and `raytrain list` read
cluster.json      what the scheduler's agent sees of the cluster
drivers/          a sign of life from each driver, whether or not the scheduler started it
lease/            which scheduler is at work
files/            copies of the inputs and modules that were submitted
usage/            who has held the cluster
outbox/           calls to webhooks that have yet to succeed
"""

import time
import uuid

from pydantic import BaseModel, ConfigDict, field_validator

from raytrain.cluster.grant import Need
from raytrain.config.job import Job
from raytrain.errors import InputError, StorageError
from raytrain.runs.layout import QUEUE
from raytrain.runs.lease import seconds_since_renewal
from raytrain.runs.status import SILENT_AFTER_SECONDS
from raytrain.service.records import Record
from raytrain.storage import Location
from raytrain.storage.location import FileVersion
from raytrain.storage.notices import warn
from raytrain.storage.retries import in_parallel

MAX_PRIORITY = 1_000_000
_MAX_OWNER_LENGTH = 64


class Ticket(Record):
    """A place in the queue. A run that is resumed gets a new one."""

    id: str
    name: str
    owner: str
    priority: int
    arrival: float

    @field_validator("name", "id")
    @classmethod
    def _stays_in_the_storage(cls, value: str) -> str:
        return Job.is_folder_name(value)


class Allocation(BaseModel):
    """What the scheduler has decided for one run."""

    model_config = ConfigDict(frozen=True)

    workers: int = 0
    attempt: int = 0
    """The number of the attempt that may drive the run. An earlier one that is still alive must stop."""
    has_driver: bool = False
    reason: str = ""
    """Why it has fewer workers than it could use."""
    position: int | None = None
    """Its place, from 1, among the runs that wait."""
    vacate: tuple[str, ...] = ()
    """The nodes that its workers must leave, or keep off."""
    is_in_the_way: bool = False
    """Whether it holds anything on those nodes."""


class QueueState(Record):
    """All that the scheduler publishes."""

    time: float = 0.0
    host: str = ""
    dashboard: str | None = None
    """The address of Ray's dashboard, as the scheduler reaches it."""
    price: float | None = None
    """The cost of one worker for one hour."""
    message: str = ""
    """Why no run can start, if the cluster cannot be reached."""
    agent: str = ""
    """The id of the agent's Ray job."""
    closing: bool = False
    """Whether the scheduler is about to shut its own cluster down, so that every run must save."""
    runs: dict[str, Allocation] = {}
    unmet: tuple[Need, ...] = ()
    """The workers that the queue could use and does not have, for the agent to ask an autoscaler for."""


class Queue:
    """The queue of a storage."""

    def __init__(self, storage: Location) -> None:
        self.storage = storage
        self.folder = storage / QUEUE
        self._tickets = self.folder / "tickets"
        self._known: dict[str, tuple[FileVersion, Ticket | None]] = {}

    @property
    def poll_seconds(self) -> float:
        """How often the queue's files are read. A request to an object store is slower, and is paid for."""
        return 0.2 if self.storage.path else 0.5

    def tickets(self) -> dict[str, Ticket]:
        """Return the newest ticket of each run, by the run's name."""
        return {ticket.name: ticket for ticket in sorted(self.all_tickets(), key=lambda ticket: ticket.arrival)}

    def all_tickets(self) -> list[Ticket]:
        """Return every ticket. Only those that have changed since the last call are read."""
        versions = {name: version for name, version in self._tickets.versions().items() if name.endswith(".json")}
        known = {name: found for name, found in self._known.items() if found[0] == versions.get(name)}
        if changed := [name for name in versions if name not in known]:
            tickets = in_parallel(self._read_ticket, changed, threads=16)
            known |= {name: (versions[name], ticket) for name, ticket in zip(changed, tickets, strict=True)}
        self._known = known
        return [ticket for _, ticket in known.values() if ticket]

    def _read_ticket(self, name: str) -> Ticket | None:
        try:
            return Ticket.read(self._tickets / name)
        except (InputError, StorageError) as error:
            if isinstance(error, StorageError) and not self.storage.path:  # a store fails for all its files
                raise
            warn(f"A run in the queue is passed over. {error}")
            return None

    def enter(self, name: str, owner: str, priority: int) -> Ticket:
        """Put a run at the back of the line of its priority."""
        ticket = Ticket(id=uuid.uuid4().hex[:12], name=name, owner=owner, priority=priority, arrival=time.time())
        self.put(ticket)
        return ticket

    def put(self, ticket: Ticket) -> None:
        ticket.write(self._tickets / f"{ticket.id}.json")

    def remove(self, ticket: Ticket) -> None:
        """Remove a ticket, and any older one of the same run. A newer one stays."""
        for each in self.all_tickets():
            if each.name == ticket.name and each.arrival <= ticket.arrival:
                (self._tickets / f"{each.id}.json").delete()

    def state(self) -> QueueState:
        return QueueState.read(self.folder / "state.json") or QueueState()

    def publish(self, state: QueueState) -> None:
        state.write(self.folder / "state.json")

    def has_a_scheduler(self) -> bool:
        silence = seconds_since_renewal(self.folder)
        return silence is not None and silence < SILENT_AFTER_SECONDS


def checked_priority(priority: int) -> int:
    if type(priority) is not int or abs(priority) > MAX_PRIORITY:
        raise InputError(f"A priority is a whole number from -{MAX_PRIORITY:,} to {MAX_PRIORITY:,}.")
    return priority


def checked_owner(owner: str) -> str:
    name = owner.strip()
    if not (name and name.isprintable() and len(name) <= _MAX_OWNER_LENGTH):
        raise InputError(f"An owner's name is from 1 to {_MAX_OWNER_LENGTH} characters on one line.")
    return name
