"""Reports and checkpoints on their way from the workers to the driver."""

from collections.abc import Iterable

from raytrain.distributed.messages import NO_STATE, PollRequest, Report, StateVersion
from raytrain.runs.manifest import PendingCheckpoint


class CommitLog:
    """The coordinator's queue, which gives the driver only what has been committed.

    A report is first *received* from some worker. It is *committed* once every member of the view holds the state that
    it describes, and *recorded* once the driver has written it down. An attribute holds the latest version of each.
    """

    def __init__(self) -> None:
        self.received = NO_STATE
        self.committed = NO_STATE
        self.recorded = NO_STATE
        self.step = 0
        """The step of the committed state."""
        self.saved_step = 0
        """The step of the newest checkpoint that has been written, whether or not it has been published."""
        self._reports: list[Report] = []
        self._checkpoints: list[PendingCheckpoint] = []
        self._seen_folders: set[str] = set()

    @property
    def is_drained(self) -> bool:
        """Whether the driver has taken every checkpoint and recorded every committed report."""
        return not self._checkpoints and self.recorded >= self.committed

    def add_reports(self, reports: Iterable[Report]) -> None:
        """Add those that are new. Every member sends the same reports, and may send them more than once."""
        for report in reports:
            if report.version > self.received:
                self._reports.append(report)
                self.received = report.version

    def add_checkpoints(self, checkpoints: Iterable[PendingCheckpoint]) -> None:
        """Add those that are new."""
        for checkpoint in checkpoints:
            if checkpoint.folder not in self._seen_folders:
                self._seen_folders.add(checkpoint.folder)
                self._checkpoints.append(checkpoint)
                self.saved_step = max(self.saved_step, checkpoint.step)

    def commit(self, version: StateVersion, step: int) -> None:
        """Commit the reports up to `version`, provided that they have all been received."""
        if self.committed < version <= self.received:
            self.committed = version
            self.step = step

    def forget_uncommitted(self) -> None:
        """Drop the reports that the next view may not descend from. If it does, its members send them again."""
        self._reports = [report for report in self._reports if report.version <= self.committed]
        self.received = self.committed

    def drop_uncommitted_checkpoints(self) -> None:
        """Drop the checkpoints of steps that will never be committed, since no worker holds them any more."""
        self._checkpoints = [checkpoint for checkpoint in self._checkpoints if checkpoint.step <= self.step]

    def take(self, request: PollRequest) -> tuple[list[Report], list[PendingCheckpoint]]:
        """Return what is committed and new to the driver. A checkpoint waits until its step is committed."""
        self.recorded = request.recorded
        self.received = max(self.received, request.recorded)
        self.saved_step = max(self.saved_step, request.saved_step)
        if request.recorded >= self.committed:  # after a restart of the coordinator, only the driver knows
            self.committed = request.recorded
            self.step = request.step
        self._reports = [report for report in self._reports if report.version > request.recorded]
        reports = [report for report in self._reports if report.version <= self.committed]
        checkpoints = [checkpoint for checkpoint in self._checkpoints if checkpoint.step <= self.step]
        self._checkpoints = [checkpoint for checkpoint in self._checkpoints if checkpoint.step > self.step]
        return reports, checkpoints
