"""Reports and checkpoints on their way from workers to the driver."""

from collections.abc import Iterable

from raytrain.distributed.messages import NO_STATE, PollRequest, Report, StateVersion
from raytrain.runs.manifest import PendingCheckpoint


class CommitLog:
    """A report is committed once every member of the view holds the state that it describes."""

    def __init__(self) -> None:
        self.committed = self.received = self.taken = NO_STATE
        self.step = self.saved_step = 0
        self._reports: list[Report] = []
        self._drafts: list[PendingCheckpoint] = []
        self._seen_drafts: set[str] = set()

    @property
    def empty(self) -> bool:
        return not self._drafts and self.taken >= self.committed

    def receive(self, reports: Iterable[Report]) -> None:
        for report in reports:
            if report[0] > self.received:
                self._reports.append(report)
                self.received = report[0]

    def offer(self, drafts: Iterable[PendingCheckpoint]) -> None:
        for draft in drafts:
            if draft.folder not in self._seen_drafts:
                self._seen_drafts.add(draft.folder)
                self._drafts.append(draft)
                self.saved_step = max(self.saved_step, draft.step)

    def commit(self, stamp: StateVersion, step: int) -> None:
        if self.committed < stamp <= self.received:
            self.committed, self.step = stamp, step

    def forget_uncommitted(self) -> None:
        """The next view may not descend from them. If it does, its members send them again."""
        self._reports = [report for report in self._reports if report[0] <= self.committed]
        self.received = self.committed

    def take(self, poll: PollRequest) -> tuple[list[Report], list[PendingCheckpoint]]:
        """What is new to the driver. A checkpoint waits for its step to commit."""
        self.taken = taken = poll.taken
        self.saved_step, self.received = max(self.saved_step, poll.saved_step), max(self.received, taken)
        if taken >= self.committed:  # after a restart, only the driver knows
            self.committed, self.step = taken, poll.step
        self._reports = [report for report in self._reports if report[0] > taken]
        drafts = [draft for draft in self._drafts if draft.step <= self.step]
        self._drafts = [draft for draft in self._drafts if draft.step > self.step]
        return [report for report in self._reports if report[0] <= self.committed], drafts

    def abandon_later_drafts(self) -> None:
        self._drafts = [draft for draft in self._drafts if draft.step <= self.step]
