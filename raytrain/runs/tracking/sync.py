"""The background thread that keeps one tracker level with one run's logs."""

import dataclasses
import math
import threading
import time
import uuid
from dataclasses import dataclass
from typing import Self

from raytrain.runs import manifest
from raytrain.runs.layout import CHECKPOINTS, INPUTS, RESULT, TRACKERS
from raytrain.runs.tracking import history
from raytrain.runs.tracking.tracker import Tracker
from raytrain.storage import Location
from raytrain.storage.location import digest, parse_json

FORMAT_VERSION = 1
SYNC_SECONDS = 2.0
"""The pause between two looks at the logs. It is five times as long in an object store, and grows after an error."""

_LONGEST_PAUSE_SECONDS = 60.0
_ROWS_IN_A_BATCH = 100
_NOT_THE_JOB = ("cluster.", "checkpoint.", "storage")


@dataclass(frozen=True)
class TrackerRecord:
    """The content of `trackers/NAME.json`, which ties a run to its run in a tracker."""

    key: str
    """A random name, stored before the tracker is first called, so that a kill at any point leaves no second run."""
    run_id: str | None = None
    job: str | None = None
    """A digest of the job's settings and inputs."""
    ended: str | None = None
    """A digest of the final state and the destination, once the tracker has had everything."""
    format_version: int = FORMAT_VERSION

    @classmethod
    def read(cls, file: Location) -> Self | None:
        stored = parse_json(file.read())
        if not isinstance(stored, dict) or "key" not in stored:
            return None
        return cls(**{each.name: stored[each.name] for each in dataclasses.fields(cls) if each.name in stored})


class TrackerSync:
    """Sends a run's logs to a tracker until the run ends. Only `wait` ever waits for the tracker."""

    def __init__(self, name: str, tracker: Tracker) -> None:
        self.name = name
        self._tracker = tracker
        self._run = tracker.run.folder
        self._file = self._run / TRACKERS / f"{name}.json"
        self._thread: threading.Thread | None = None
        self._wake = threading.Event()
        self._state: str | None = None
        self._abandoned = False
        self._succeeded = False
        self._error: str | None = None
        self._busy_since: float | None = None
        self._starts_over = False
        self._stale_log: float | None = None
        self._record: TrackerRecord | None = None
        self._step: int | None = None
        """The last step that the tracker has, or None while it is not connected."""

    def has_ended_as(self, state: str) -> bool:
        """Return whether an earlier command has given the tracker everything, up to this final state."""
        record = TrackerRecord.read(self._file)
        return record is not None and record.ended == self._ending_digest(state)

    def expect_a_restart(self) -> None:
        """Call this before the run's first step. With no checkpoint, what its logs hold is about to be dropped.

        Those lines may even be another job's, so they are not sent.
        """
        self._starts_over = not manifest.newest_step(self._run / CHECKPOINTS) and not (self._run / RESULT).is_file()
        if self._starts_over:
            self._stale_log = history.first_step_time(self._run)

    def start(self, after: "TrackerSync | None" = None) -> None:
        """Start the thread. `after` is an earlier sync of the same run, which has to be done first."""
        self._thread = threading.Thread(target=self._work, args=[after], daemon=True, name=f"tracker-{self.name}")
        self._thread.start()

    def end(self, state: str) -> None:
        """Have the thread send what is left, and end the tracker's run as `finished`, `stopped` or `failed`."""
        self._state = state
        self._wake.set()

    def abandon(self) -> None:
        """Send nothing more."""
        self._abandoned = True
        self._wake.set()

    def wait(self, deadline: float = math.inf) -> bool:
        """After `end`, wait as long as the tracker answers, up to a monotonic time. Return whether it has it all."""
        assert self._thread
        try:
            while self.is_running and not self._is_unresponsive() and time.monotonic() < deadline:
                self._thread.join(0.05)
        finally:
            self.abandon()
        return self._succeeded

    @property
    def is_running(self) -> bool:
        return self._thread is not None and self._thread.is_alive()

    @property
    def succeeded(self) -> bool:
        return self._succeeded

    def problem(self) -> str | None:
        """Return why the tracker is behind, if it has failed or does not answer. The text holds no secret."""
        if self._error is None and self._is_unresponsive():
            return f"it has not answered for {self._tracker.patience:.0f} s"
        return self._error

    def _is_unresponsive(self) -> bool:
        since = self._busy_since
        return since is not None and time.monotonic() - since > self._tracker.patience

    def _work(self, earlier: "TrackerSync | None") -> None:
        if earlier and earlier._thread:
            self._busy_since = time.monotonic()
            earlier._thread.join()
        usual_pause = SYNC_SECONDS if self._run.path else 5 * SYNC_SECONDS
        pause = usual_pause
        while not self._abandoned:
            state = self._state  # read before the logs, so that they are complete if it is set
            try:
                self._sync(state)
                pause = usual_pause
            except Exception as error:  # noqa: BLE001 - nothing that a tracker does may end the run
                text = history.redact(f"{type(error).__name__}: {error}", self._tracker.settings.secrets())
                self._error = text.splitlines()[0][:400].rstrip(". ")
                self._step = None  # part of a batch may have arrived, so the tracker is asked again
                pause = min(2 * pause, _LONGEST_PAUSE_SECONDS)
            self._busy_since = None
            if state:
                return
            self._wake.wait(pause)

    def _sync(self, state: str | None) -> None:
        self._busy_since = time.monotonic()
        if self._step is None:
            self._step = self._connect()
        if self._stale_log is None or history.first_step_time(self._run) != self._stale_log:
            self._stale_log = None
            self._send_rows(to_the_end=state is not None)
        if state and not self._abandoned:
            self._busy_since = time.monotonic()
            self._tracker.end(state, history.final_values(self._run) if state == "finished" else {})
            self._store(ended=self._ending_digest(state))
            self._succeeded = True

    def _connect(self) -> int:
        if self._record is None:
            self._record = self._first_record()
        self._store(ended=None)
        connection = self._tracker.connect(self._record.key, self._record.run_id)
        self._store(run_id=connection.run_id)
        return connection.step

    def _first_record(self) -> TrackerRecord:
        """A run that has nothing worth keeping may be replaced by another job, which gets a new run in the tracker."""
        params = {key: value for key, value in self._tracker.run.params.items() if not key.startswith(_NOT_THE_JOB)}
        job = digest([params, parse_json((self._run / INPUTS).read())])
        record = TrackerRecord.read(self._file)
        if record is None or (self._starts_over and record.job != job):
            return TrackerRecord(key=uuid.uuid4().hex, job=job)
        return dataclasses.replace(record, job=job)

    def _send_rows(self, to_the_end: bool) -> None:
        assert self._step is not None
        while True:
            before = self._step
            for rows in history.rows_from(self._run, self._step, _ROWS_IN_A_BATCH):
                if self._abandoned:
                    return
                self._busy_since = time.monotonic()
                self._tracker.log(rows)
                self._step = rows[-1].step
            if self._step == before or not to_the_end:
                return

    def _store(self, **changes: str | None) -> None:
        assert self._record
        self._record = dataclasses.replace(self._record, **changes)  # type: ignore[arg-type]
        self._file.write_json(dataclasses.asdict(self._record))

    def _ending_digest(self, state: str) -> str:
        return digest([state, history.redact(str(self._tracker.destination))])
