"""The life of one queued run, as the scheduler sees it: starting its drivers, and judging how each has ended."""

import re
import time
from collections.abc import Callable

from raytrain.cluster.grant import Need
from raytrain.cluster.jobs_api import UNDER_WAY, JobsApi
from raytrain.pipeline.presence import request_stop, stop_is_requested
from raytrain.service.attempts import Attempt, Ending, attempt_numbers, read_attempt
from raytrain.service.cluster_view import OWNER_KEY, RUN_KEY, STORAGE_KEY
from raytrain.service.queue import Ticket
from raytrain.service.submission import Submission
from raytrain.storage import Location

MOST_CRASHES = 5
"""A run fails once this many of its drivers have crashed with nothing new saved in between."""
MOST_LOSSES = 20
"""The same for drivers that went with their cluster, which is seldom their own fault."""
SILENT_SECONDS = 180
"""A driver that has sent no heartbeat for this long is replaced."""
BUSY_SECONDS = 30

_LONGEST_BACKOFF_SECONDS = 300
_ASK_RAY_SECONDS = 2
_LONGEST_LOOK_SECONDS = 5


class Supervisor:
    """Keeps one run going. A new scheduler makes a new one, which takes over from the attempts in the storage."""

    def __init__(
        self, run: Location, ticket: Ticket, submission: Submission, jobs: JobsApi, say: Callable[[str], None]
    ) -> None:
        self.ticket = ticket
        self.submission = submission
        self.is_wanted = True
        """Whether it still has a ticket. A run that is being stopped keeps its workers until it has saved."""
        self.outcome: Ending | None = None
        """`finished`, `failed` or `stopped`, once the run needs no further attempt."""
        self.retry_at = float("-inf")
        self.setback = ""
        """Why the last attempt ended too soon."""
        self.run = run
        self._jobs = jobs
        self._say = say
        self._silence = 0.0
        self._looked_at = self._asked_at = float("-inf")
        self.number = max(attempt_numbers(run), default=0)
        self.attempt = read_attempt(run, self.number)
        self.has_driver = self.attempt is not None and (not self.attempt.ending or self.attempt.ticket == ticket.id)
        """Whether there is an attempt whose end has not been judged."""

    @property
    def need(self) -> Need:
        is_current = self.attempt is not None and (self.has_driver or self.attempt.ticket == self.ticket.id)
        return self.attempt.need if self.attempt and is_current else self.submission.need

    def look(self, now: float) -> None:
        """Read what the driver has reported, and act if it has ended."""
        if not (self.has_driver and self.attempt):
            return
        before = self.attempt
        self.attempt = read_attempt(self.run, self.number) or before
        elapsed = min(now - self._looked_at, _LONGEST_LOOK_SECONDS)  # the scheduler's own absence is no driver's fault
        self._silence = self._silence + elapsed if self.attempt.heartbeat == before.heartbeat else 0
        self._looked_at = now
        if self.attempt.ending:
            self._judge(self.attempt, now)

    def ask_ray(self, now: float) -> None:
        """Find out whether the driver has died without a word, and if so close its attempt for it."""
        if not (self.has_driver and self.attempt) or now - self._asked_at < _ASK_RAY_SECONDS:
            return
        self._asked_at = now
        job = self.attempt.job
        status = self._jobs.status(job)
        if status in UNDER_WAY and self._silence < SILENT_SECONDS:
            return
        attempt = read_attempt(self.run, self.number) or self.attempt  # it may have ended in good order just now
        if not attempt.ending:
            if status in UNDER_WAY:
                self._jobs.stop(job)
                attempt = _closed(attempt, "crashed", f"Its driver was silent for {SILENT_SECONDS} s.")
            elif status is None:
                attempt = _closed(attempt, "lost", "The cluster has been replaced, or did not take its Ray job.")
            elif status == "STOPPED":
                attempt = _closed(attempt, "stopped", "Its Ray job was stopped.")
            else:
                attempt = _closed(attempt, "crashed", f"Its driver died. {self._jobs.last_words(job)}")
            attempt.store(self.run)
        self.attempt = attempt
        self._judge(attempt, now)

    def start(self, storage: Location) -> None:
        """Start the next attempt. Its record comes first, so that a scheduler which dies here leaves no orphan."""
        if stop_is_requested(self.run):
            self.outcome = "stopped"
            return
        last = self.attempt if self.attempt and self.attempt.ticket == self.ticket.id else None
        crashes, losses, saved = _setbacks_after(last) if last else (0, 0, "")
        self.number += 1
        label = re.sub(r"[^A-Za-z0-9_-]+", "_", self.ticket.name)[:60]
        self.attempt = Attempt(
            number=self.number,
            ticket=self.ticket.id,
            job=f"{label}-{self.ticket.id[:6]}-{self.number}",
            started=time.time(),
            need=self.need,
            crashes=crashes,
            losses=losses,
            saved_before=saved,
        )
        self.attempt.store(self.run)
        self.has_driver = True
        self.setback = ""
        self._silence = 0
        arguments = [str(storage), self.ticket.name, str(self.number)]
        metadata = {RUN_KEY: self.ticket.name, STORAGE_KEY: str(storage), OWNER_KEY: self.ticket.owner}
        self._jobs.start(self.attempt.job, "raytrain.service.driver", arguments, metadata)
        self._say(f"{self.ticket.name}: started attempt {self.number}, as the Ray job {self.attempt.job}")

    def _judge(self, attempt: Attempt, now: float) -> None:
        """Decide what follows an attempt that has ended."""
        name = self.ticket.name
        is_current = attempt.ticket == self.ticket.id  # otherwise the run has been asked for again since
        if attempt.ending == "stopped" and is_current and self.is_wanted and self._was_stopped_in_ray(attempt):
            request_stop(self.run, by="ray job stop")
        self.has_driver = False
        crashes, losses, _ = _setbacks_after(attempt)
        if attempt.ending in ("crashed", "lost") and is_current and (crashes >= MOST_CRASHES or losses >= MOST_LOSSES):
            drivers = (
                f"{crashes} drivers in a row crashed" if attempt.ending == "crashed" else f"{losses} drivers were lost"
            )
            message = f"{drivers} before saving anything new. {attempt.message}"
            self.attempt = attempt = attempt.changed(ending="failed", message=message)
            attempt.store(self.run)
        if attempt.ending in ("finished", "failed") and is_current:
            self.outcome = attempt.ending
        elif not self.is_wanted or stop_is_requested(self.run):
            self.outcome = "stopped"
        elif attempt.ending == "busy":
            self.retry_at = now + BUSY_SECONDS
            self.setback = "another driver has this run"
        elif attempt.ending == "crashed":
            self.retry_at = now + 2 ** (crashes - 1)
            self.setback = f"its driver crashed ({crashes} of {MOST_CRASHES} times), and will be started again"
        elif attempt.ending == "lost" and losses > 1:
            self.retry_at = now + min(2**losses, _LONGEST_BACKOFF_SECONDS)
            self.setback = f"its driver was lost ({losses} of {MOST_LOSSES} times), and will be started again"
        if not self.outcome:
            self._say(f"{name}: attempt {attempt.number} has ended ({attempt.ending})")

    def _was_stopped_in_ray(self, attempt: Attempt) -> bool:
        """Return whether a person ran `ray job stop`. Ray says so only once the driver's process has gone."""
        deadline = time.monotonic() + _LONGEST_LOOK_SECONDS
        while (status := self._jobs.status(attempt.job)) in UNDER_WAY and time.monotonic() < deadline:
            time.sleep(0.2)
        return status == "STOPPED"


def _closed(attempt: Attempt, ending: Ending, message: str) -> Attempt:
    return attempt.changed(ending=ending, ended=time.time(), message=message)


def _setbacks_after(attempt: Attempt) -> tuple[int, int, str]:
    """Return the crashes and the losses since the run last saved more, this attempt included, and what it has saved."""
    saved = attempt.saved or attempt.saved_before
    crashes, losses = (attempt.crashes, attempt.losses) if saved == attempt.saved_before else (0, 0)
    return crashes + (attempt.ending == "crashed"), losses + (attempt.ending == "lost"), saved
