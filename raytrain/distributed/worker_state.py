"""A worker's side of the protocol, as pure as the coordinator's."""

import dataclasses
from typing import Any

from raytrain.distributed.messages import NO_STATE, Divergence, Heartbeat, HeartbeatReply, Report, View
from raytrain.runs.events import Entry, GroupChanged
from raytrain.runs.manifest import PendingCheckpoint

_DRAFTS_REPEATED = 8


class WorkerState:
    """Not thread-safe."""

    def __init__(self, beat: Heartbeat) -> None:
        self.now = beat
        """The next beat, less its reports."""
        self.directive = HeartbeatReply()
        self.outbox: list[Report] = []
        """Reports that have yet to reach the driver. They are part of the state, and travel with it."""

    def beat(self) -> Heartbeat:
        received = self.directive.received if self._in_current_view else self.directive.taken
        return dataclasses.replace(self.now, reports=tuple(report for report in self.outbox if report[0] > received))

    def obey(self, directive: HeartbeatReply) -> None:
        self.directive = directive
        self.outbox = [report for report in self.outbox if report[0] > directive.taken]

    def set(self, **values: Any) -> None:
        self.now = dataclasses.replace(self.now, **values)

    def enter(self) -> View | None:
        """Take up a new view, if there is one."""
        view = self.directive.view
        if view is None or not self.has_new_view:
            return None
        self.set(phase="working", view=view.generation, broke=False, reason="")
        return view

    def forget_state(self) -> None:
        """Call before going back to storage: whatever this worker held is not part of the run any more."""
        self.outbox = []
        self.set(stamp=NO_STATE, drafts=())

    def synced(self, outbox: list[Report], step: int) -> None:
        """This worker now holds rank 0's state, which the view stamps as its own."""
        self.outbox = outbox
        self.set(stamp=(self.now.view, 0), step=step, saved=False)
        self.outbox.append((self.now.stamp, GroupChanged()))

    def report(self, line: Entry) -> None:
        generation, count = self.now.stamp
        self.set(stamp=(generation, count + 1), step=line.step, saved=False)
        self.outbox.append((self.now.stamp, line))

    def submit(self, draft: PendingCheckpoint) -> None:
        self.set(drafts=(*self.now.drafts, draft)[-_DRAFTS_REPEATED:])

    def exit(self, broke: bool, reason: str = "", divergence: Divergence | None = None) -> None:
        self.set(phase="ready", broke=broke, reason=reason, divergence=divergence, waiting=0.0, connecting=False)

    @property
    def has_new_view(self) -> bool:
        return self.directive.view is not None and self.directive.view.generation > self.now.view

    @property
    def must_abort(self) -> bool:
        return not self._in_current_view or self.directive.end == "now"

    @property
    def _in_current_view(self) -> bool:
        return self.directive.view is not None and self.directive.view.generation == self.now.view
