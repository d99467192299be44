"""The program of each Ray job that the scheduler starts. It drives one attempt at one run, within the run's grant."""

import os
import signal
import sys
import threading
import time
import traceback
from contextlib import suppress
from pathlib import Path

from raytrain.cluster.grant import Grant, Need, under
from raytrain.errors import ExportError, InputError, RaytrainError, Stopped, StorageError, TrainingError
from raytrain.pipeline.multi_stage import run_jobs
from raytrain.pipeline.signals import StopSignal
from raytrain.pipeline.stored_run import folder_of
from raytrain.process import MODULES, collect_less_often, point_output_at_file, return_to_own_home
from raytrain.runs.descriptions import describe_event, headline
from raytrain.runs.events import Event
from raytrain.runs.layout import RESULT, SUBMISSION
from raytrain.runs.lease import LeaseHeld
from raytrain.runs.status import Status
from raytrain.service.attempts import Attempt, Ending, read_attempt
from raytrain.service.queue import Queue
from raytrain.service.submission import read_submission
from raytrain.storage import Location, locate
from raytrain.storage.retries import brief_retries
from raytrain.sweep.callback import SweepCallback
from raytrain.sweep.runner import run_sweep
from raytrain.sweep.state import SweepState
from raytrain.sweep.trial_jobs import TrialJobs

HEARTBEAT_SECONDS = 5
LONGEST_PAUSE_SECONDS = 600
"""A driver that has had no workers for this long ends, to free its memory on the head. Another is started in time."""
_MOST_WARNINGS = 100


class QueuedRun(Grant, SweepCallback):
    """A driver's link to the queue. A thread of it follows the run's grant, and keeps the attempt's record."""

    def __init__(self, queue: Queue, run: Location, attempt: Attempt, stop: StopSignal) -> None:
        self.workers = 0
        self.need = attempt.need
        self._queue = queue
        self._run = run
        self._attempt = attempt
        self._stop = stop
        self._job_log = os.fdopen(os.dup(1), "w", errors="replace")  # the run points the process's own at ray.log
        self._lock = threading.Lock()
        self._has_news = False
        self._last_headline = ""
        self._last_granted_at = time.monotonic()
        self._over = threading.Event()
        self._thread = threading.Thread(target=self._follow, daemon=True, name="queue")

    def start(self) -> None:
        self._read_grant()
        self._thread.start()

    def end(self, ending: Ending, error: str = "", message: str = "") -> None:
        self._over.set()
        if self._thread.ident:
            self._thread.join()
        self._record(ending=ending, ended=time.time(), error=error, message=message)
        self._attempt.store(self._run)

    def ask(self, need: Need) -> None:
        self.need = need
        self._record(need=need)
        self._has_news = True

    # What the run reports

    def say(self, text: str) -> None:
        """Write a line to the log of the Ray job."""
        print(text, file=self._job_log, flush=True)

    def note(self, text: str) -> None:
        self.say(text)
        self._record(progress=text)  # preparing a corpus may take hours, and is no stall

    def warn(self, text: str) -> None:
        self.say(f"Warning: {text}")
        self._record(warnings=(*self._attempt.warnings, (time.time(), text))[:_MOST_WARNINGS])

    def divert(self, log: Path) -> bool:
        point_output_at_file(log)
        return True

    def on_status(self, status: Status) -> None:
        working_on = status.step if status.total_steps and status.state != "labelling" else status.message
        self._record(progress=f"{status.name} {working_on}", saved=f"{status.name} {status.checkpoint_step}")
        if headline(status) != self._last_headline:
            self._last_headline = headline(status)
            self.say(self._last_headline)

    def on_event(self, event: Event) -> None:
        if text := describe_event(event):
            self.say(f"step {event.step:,}: {text}")

    def trials(self, state: SweepState, running: dict[str, Status]) -> None:
        ended = sum(trial.has_ended for _, trial in state.trials())
        self._record(progress=f"{ended} {sum(status.step for status in running.values())}", saved=str(ended))

    # The thread

    def _record(self, **values: object) -> None:
        with self._lock:
            self._attempt = self._attempt.changed(**values)

    def _follow(self) -> None:
        stored_at = float("-inf")
        while not self._over.wait(self._queue.poll_seconds):
            with brief_retries(), suppress(StorageError):  # the run goes on with the grant that it has
                self._read_grant()
                if self._has_news or time.monotonic() - stored_at > HEARTBEAT_SECONDS:
                    self._has_news = False
                    self._record(heartbeat=time.time())
                    self._attempt.store(self._run)
                    stored_at = time.monotonic()

    def _read_grant(self) -> None:
        state = self._queue.state()
        allocation = state.runs.get(self._run.name)
        if allocation:
            self.reason = allocation.reason
            self.vacate = frozenset(allocation.vacate)
            self.is_in_the_way = allocation.is_in_the_way
            self.workers = allocation.workers
        if self.workers or not self._attempt.need.least:
            self._last_granted_at = time.monotonic()
        is_superseded = allocation is not None and allocation.attempt > self._attempt.number
        has_waited_long = time.monotonic() - self._last_granted_at > LONGEST_PAUSE_SECONDS
        if (state.closing or is_superseded or has_waited_long) and not self._stop.received():
            self._stop.interrupt()


def drive(queue: Queue, name: str, number: int) -> Ending:
    """Run one attempt to its end, and record how it ended."""
    run = queue.storage / name
    attempt = read_attempt(run, number)
    if attempt is None:
        raise InputError(f"The cluster's head cannot see {run}. The storage must be shared with every node.")
    stop = StopSignal()
    link = QueuedRun(queue, run, attempt, stop)
    ending: Ending = "finished"
    failure = message = ""
    try:
        with stop.handled(at_once=True), under(link):
            link.start()
            _run_submission(run, link)
    except Exception as error:  # noqa: BLE001 - it is recorded, for the scheduler to judge
        ending = _ending_of(error)
        failure = type(error).__name__
        message = str(error) if isinstance(error, RaytrainError) else f"{failure}: {error}\n\n{traceback.format_exc()}"
        link.say(message)
    link.end(ending, failure, message)
    return ending


def _run_submission(run: Location, link: QueuedRun) -> None:
    submission = read_submission(run)
    if submission is None:
        raise InputError(f"{run / SUBMISSION} is damaged or gone. Submit the job again.")
    os.environ["RAYTRAIN_OWNER"] = submission.owner
    if modules := submission.definition.modules:
        os.environ[MODULES] = modules
        sys.path.insert(0, str(locate(modules).fetch()))
    work = submission.definition.opened()
    folder = work.folder if isinstance(work, TrialJobs) else folder_of(work)
    if read_submission(folder) != read_submission(run):
        raise InputError(f"The job was submitted to {folder}, and the storage must have that address on the cluster.")
    if isinstance(work, TrialJobs):
        is_asked_for_again = (run / RESULT).is_file()
        run_sweep(work, link, retry=is_asked_for_again, overrule_stop=False)
    else:
        run_jobs(work, link, overrule_stop=False)


def _ending_of(error: Exception) -> Ending:
    if isinstance(error, Stopped):
        return "stopped"
    if isinstance(error, LeaseHeld):
        return "busy"
    return "failed" if isinstance(error, InputError | TrainingError | ExportError) else "crashed"


if __name__ == "__main__":
    return_to_own_home()
    collect_less_often()
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # outside `drive`'s block there is nothing to stop
    signal.pthread_sigmask(signal.SIG_UNBLOCK, {signal.SIGTERM})  # a local cluster's processes inherit a block on it
    storage, run_name, attempt_number = sys.argv[1:]
    try:
        outcome = drive(Queue(locate(storage)), run_name, int(attempt_number))
    except RaytrainError as mistake:
        sys.exit(f"Error: {mistake}")
    sys.exit(0 if outcome in ("finished", "stopped") else 1)
