"""Where each run and sweep in a storage stands, from its own files and from the queue's."""

import dataclasses
import os
from dataclasses import dataclass

from raytrain.errors import InputError, StorageError
from raytrain.pipeline.presence import drivers_in, stop_is_requested
from raytrain.process import default_storage
from raytrain.runs.layout import JOB, RESULT, STAGES, STATUS, SWEEP
from raytrain.runs.lease import seconds_since_renewal
from raytrain.runs.status import SILENT_AFTER_SECONDS, Status, read_status
from raytrain.service.attempts import last_attempt
from raytrain.service.queue import Allocation, Queue, Ticket
from raytrain.service.submission import read_submission
from raytrain.storage import Location, locate
from raytrain.storage.retries import in_parallel
from raytrain.sweep.state import SweepState

ENDED = ("finished", "stopped", "failed", "interrupted", "damaged")
WAITING = ("queued", "paused", "waiting")
NO_SCHEDULER = "no scheduler is running on this storage"


@dataclass(frozen=True)
class ListedRun:
    """A run, a job with stages or a sweep, as `raytrain list` shows it."""

    name: str
    kind: str = "run"
    """`run` or `sweep`."""
    state: str = "queued"
    """`queued`, `paused`, `damaged`, a sweep's `running`, or any state of a `Status`."""
    message: str = ""
    """What it waits for, or why it has ended."""
    owner: str = ""
    priority: int | None = None
    """This is None unless it was submitted."""
    position: int | None = None
    """Its place, from 1, among the runs that wait for workers."""
    stage: str | None = None
    step: int = 0
    """For a sweep, the steps of all its trials."""
    total_steps: int = 0
    trials: dict[str, int] = dataclasses.field(default_factory=dict)
    """For a sweep, the number of its trials in each state."""
    progress: float = 0.0
    """The share of its steps, or of a sweep's trials, that is done."""
    workers: int = 0
    seconds_left: float | None = None
    metric: str | None = None
    score: float | None = None
    """Its latest dev score by that metric, or a sweep's best."""
    worker_hours: float = 0.0
    cost: float | None = None
    submitted: float | None = None
    updated: float = 0.0

    @property
    def is_active(self) -> bool:
        """Whether it is under way, or will be with nobody's help."""
        return self.state not in ENDED

    @property
    def progress_in_words(self) -> str:
        if self.trials:
            total = sum(self.trials.values())
            return f"{round(self.progress * total):,}/{total:,} trials"
        steps = f"{self.step:,}/{self.total_steps:,}" if self.total_steps else ""
        return f"{self.stage or ''} {steps}".strip()


def storage_at(address: str | os.PathLike[str] | None) -> Location:
    """Return the storage that a command names, or the default. A run's own folder is refused."""
    storage = locate(address or default_storage())
    if any((storage / name).is_file() for name in (STATUS, STAGES, SWEEP)):
        raise InputError(f"{storage} is one run. Name the storage that holds it, which is {storage.parent}.")
    if storage.is_file():
        raise InputError(f"{storage} is a file. Name a storage: the folder or the bucket that holds the runs.")
    return storage


def list_runs(storage: Location, price: float | None = None) -> list[ListedRun]:
    """Return the runs in a storage: those at work, then those that wait in their order, then the rest, latest first."""
    return in_order(Lister(storage, price).read(storage.folders()))


def find_listed(folder: Location) -> ListedRun | None:
    return Lister(folder.parent).read_one(folder.name)


def status_in_the_queue(folder: Location) -> Status:
    """Return the status of a run that was submitted. The queue knows better whether it waits, and what for."""
    run = find_listed(folder) or ListedRun(folder.name)
    has_begun = any((folder / name).is_file() for name in (STATUS, STAGES, JOB))
    status = read_status(folder) if has_begun else Status(folder.name, 0)
    return dataclasses.replace(status, state=run.state, message=run.message, workers=run.workers, owner=run.owner)


def in_order(runs: list[ListedRun]) -> list[ListedRun]:
    def place(run: ListedRun) -> tuple[int, float, float, str]:
        if not run.is_active:
            return 2, 0, -run.updated, run.name
        return int(run.state in WAITING), -(run.priority or 0), run.submitted or 0, run.name

    return sorted(runs, key=place)


class Lister:
    """Reads runs beside the queue as it was when this was made. `price` takes the place of the scheduler's."""

    def __init__(self, storage: Location, price: float | None = None) -> None:
        queue = Queue(storage)
        self.tickets = queue.tickets()
        self.state = queue.state()
        self.has_a_scheduler = queue.has_a_scheduler()
        self.price = self.state.price if price is None else price
        self.drivers = drivers_in(storage)
        self._storage = storage

    def read(self, names: list[str]) -> list[ListedRun]:
        """Return the runs of these names, and any that has a driver but no folder yet."""
        names = [name for name in dict.fromkeys([*names, *self.drivers]) if not name.startswith(".")]
        found = map(self.read_one, names) if self._storage.path else in_parallel(self.read_one, names, threads=32)
        return [run for run in found if run]

    def read_one(self, name: str) -> ListedRun | None:
        """Return the run of that name, or None if its folder holds none."""
        try:
            run = self._read(self._storage / name)
        except InputError as error:
            return ListedRun(name, state="damaged", message=str(error))
        except (StorageError, OSError) as error:
            if not self._storage.path:  # a store fails for all its runs, but on a disk one folder may be closed to us
                raise
            return ListedRun(name, state="damaged", message=str(error))
        except (KeyError, TypeError, ValueError, AttributeError):  # one folder must not hide the others
            return ListedRun(name, state="damaged", message="its files are not as raytrain writes them")
        if run and self.price is not None:
            return dataclasses.replace(run, cost=round(run.worker_hours * self.price, 4))
        return run

    def _read(self, folder: Location) -> ListedRun | None:
        own = self._with_its_driver(folder.name, _from_its_folder(folder))
        submission = read_submission(folder)
        ticket = self.tickets.get(folder.name)
        if submission:
            run = own or ListedRun(folder.name, submission.definition.kind, state="stopped")
            run = dataclasses.replace(
                run,
                owner=submission.owner,
                priority=submission.priority,
                submitted=ticket.arrival if ticket else submission.time,
                updated=max(run.updated, submission.time),
            )
        elif own:
            run = own
            ticket = None
        else:  # a run that was stopped while it prepared its data has nothing else
            return ListedRun(folder.name, state="stopped") if stop_is_requested(folder) else None
        if run.state == "finished" and not ticket:
            return run
        if stop_is_requested(folder):
            return _after_a_stop(run)
        if ticket:
            return self._in_the_queue(run, ticket, folder)
        attempt = last_attempt(folder) if submission and not run.is_active else None
        if attempt and attempt.ending == "failed" and attempt.ended >= run.updated - SILENT_AFTER_SECONDS:
            message = attempt.message.partition("\n")[0] if run.state != "failed" else run.message
            return dataclasses.replace(run, state="failed", message=message, updated=attempt.ended)
        return run

    def _with_its_driver(self, name: str, run: ListedRun | None) -> ListedRun | None:
        """A driver writes nothing in a run's folder while it prepares the data, at its start or between two stages."""
        driver = self.drivers.get(name)
        if driver is None:
            return dataclasses.replace(run, state="interrupted") if run and run.state == "pending" else run
        if run is None:
            return ListedRun(name, driver.kind, "starting", owner=driver.owner, updated=driver.started)
        has_not_been_taken_up = run.state in ("stopped", "failed", "interrupted") and run.updated < driver.started
        if run.state == "pending" or has_not_been_taken_up:
            return dataclasses.replace(run, state="starting", message="")
        return run

    def _in_the_queue(self, run: ListedRun, ticket: Ticket, folder: Location) -> ListedRun:
        allocation = self.state.runs.get(run.name, Allocation()) if self.has_a_scheduler else Allocation()
        reason = allocation.reason if self.has_a_scheduler else NO_SCHEDULER
        run = dataclasses.replace(run, position=allocation.position)
        if run.is_active:
            is_paused = run.state == "paused" or (allocation.position and not run.workers)
            return dataclasses.replace(run, state="paused" if is_paused else run.state, message=run.message or reason)
        if run.state in ("finished", "failed") and _is_final(run, ticket, folder):
            return run  # the scheduler is about to see that
        if allocation.has_driver:
            return dataclasses.replace(run, state="starting", message="")
        return dataclasses.replace(
            run, state="paused" if run.step and allocation.position else "queued", message=reason
        )


def _is_final(run: ListedRun, ticket: Ticket, folder: Location) -> bool:
    """Return whether a run's ending is the last: it came after its latest submission, and will not be retried."""
    attempt = last_attempt(folder)
    if attempt is None or attempt.ticket != ticket.id:
        return False
    return attempt.ending == run.state or (run.state == "finished" and run.updated > attempt.started)


def _after_a_stop(run: ListedRun) -> ListedRun:
    if run.is_active:
        return dataclasses.replace(run, state="stopping", message="")
    if run.state in ("finished", "failed"):
        return run
    return dataclasses.replace(run, state="stopped", message="")


def _from_its_folder(folder: Location) -> ListedRun | None:
    """Return what the run's own files say, or None if it has not begun."""
    if sweep := SweepState.read(folder):
        return _from_a_sweep(sweep, folder)
    if not any((folder / name).is_file() for name in (STATUS, STAGES, JOB, SWEEP)):
        return None
    status = read_status(folder)
    if _has_lost_its_driver(folder, status):
        status = read_status(folder)  # it may have ended since the first look
        if _has_lost_its_driver(folder, status):
            status = dataclasses.replace(status, state="interrupted", message="its driver has gone", workers=0)
    stage = status.name.partition("/")[2] or None
    progress = status.step / status.total_steps if status.total_steps else 0.0
    if status.stages:
        progress = (list(status.stages).index(str(stage)) + progress) / len(status.stages)
    metric = next(iter(status.dev), None)
    return ListedRun(
        folder.name,
        state=status.state,
        message=status.message,
        owner=status.owner,
        stage=stage,
        step=status.step,
        total_steps=status.total_steps,
        progress=1.0 if status.state == "finished" else progress,
        workers=status.workers,
        seconds_left=status.seconds_left if status.state == "training" else None,
        metric=metric,
        score=status.dev[metric] if metric else None,
        worker_hours=round(status.worker_seconds / 3600, 6),
        updated=status.updated,
    )


def _has_lost_its_driver(folder: Location, status: Status) -> bool:
    if status.state in (*ENDED, "pending"):
        return False
    stage = status.name.partition("/")[2]
    return seconds_since_renewal(folder / stage if status.stages else folder) is None


def _from_a_sweep(sweep: SweepState, folder: Location) -> ListedRun:
    trials = [trial for _, trial in sweep.trials()]
    counts = sweep.counts()
    best = None
    if len(sweep.goals) == 1:
        ((variant, goal),) = sweep.goals.items()
        best = next(((goal.metric, each.score) for each in sweep.leaderboard(variant)), None)
    message = ""
    if (folder / RESULT).is_file():
        state = "finished" if any(map(sweep.ranked, sweep.goals)) else "failed"
        if state == "failed":
            message = "no setting finished on all its seeds"
    else:
        silence = seconds_since_renewal(folder)
        if silence is not None and silence < SILENT_AFTER_SECONDS:
            state = "running"
        else:
            state = "interrupted" if counts["interrupted"] else "stopped"
    return ListedRun(
        folder.name,
        "sweep",
        state,
        message,
        owner=sweep.owner,
        step=sum(setting.steps for setting in sweep.settings),
        trials=dict(counts),
        progress=sum(trial.has_ended for trial in trials) / max(len(trials), 1),
        workers=sweep.workers if state == "running" else 0,
        metric=best[0] if best else None,
        score=best[1] if best else None,
        worker_hours=round(sum(sweep.worker_seconds.values()) / 3600, 6),
        updated=sweep.updated,
    )
