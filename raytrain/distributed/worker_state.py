"""A worker's side of the protocol. Like the coordinator's, it has no clock, thread or socket."""

import dataclasses
from typing import Any

from raytrain.distributed.messages import NO_STATE, Divergence, Heartbeat, HeartbeatReply, Report, StateVersion, View
from raytrain.runs.events import Entry, GroupChanged
from raytrain.runs.manifest import PendingCheckpoint

_CHECKPOINTS_REPEATED = 8


class WorkerState:
    """What a worker has to tell the coordinator, and what it was last told. This class is not thread-safe."""

    def __init__(self, first: Heartbeat) -> None:
        self.current = first
        """The next heartbeat, without its reports."""
        self.reply = HeartbeatReply()
        """The coordinator's latest reply."""
        self.outbox: list[Report] = []
        """The reports that the driver has yet to record. They are part of the state, and are copied with it."""

    def next_heartbeat(self) -> Heartbeat:
        """Return a heartbeat with the reports that the coordinator may lack."""
        received = self.reply.received if self._in_current_view else self.reply.recorded
        reports = tuple(report for report in self.outbox if report.version > received)
        return dataclasses.replace(self.current, reports=reports)

    def apply(self, reply: HeartbeatReply) -> None:
        """Take in the coordinator's reply."""
        self.reply = reply
        self.outbox = [report for report in self.outbox if report.version > reply.recorded]

    def set(self, **values: Any) -> None:
        """Change fields of the next heartbeat."""
        self.current = dataclasses.replace(self.current, **values)

    def enter_view(self) -> View | None:
        """Enter the new view and return it, if there is one."""
        view = self.reply.view
        if view is None or not self.has_new_view:
            return None
        self.enter(view)
        return view

    def enter(self, view: View) -> None:
        self.set(phase="working", generation=view.generation, aborted=False, reason="")

    def exit_view(self, aborted: bool, reason: str = "", divergence: Divergence | None = None) -> None:
        self.set(phase="ready", aborted=aborted, reason=reason, divergence=divergence, waiting=0.0, connecting=False)

    def forget_state(self) -> None:
        """Call this before restoring a checkpoint, since whatever this worker held is no longer part of the run."""
        self.outbox = []
        self.set(version=NO_STATE, checkpoints=())

    def restore_report(self, entry: Entry) -> Report:
        """Return the report of a restored checkpoint, which comes before every other report of this view."""
        return Report(StateVersion(self.current.generation, -1), entry)

    def mark_synced(self, outbox: list[Report], step: int) -> None:
        """Note that this worker now holds rank 0's state, which becomes the first version of this view."""
        self.outbox = outbox
        self.set(version=StateVersion(self.current.generation, 0), step=step, saved=False)
        self.outbox.append(Report(self.current.version, GroupChanged()))

    def report(self, entry: Entry) -> None:
        """Queue a step or an event for the driver, under the next version."""
        generation, sequence = self.current.version
        self.set(version=StateVersion(generation, sequence + 1), step=entry.step, saved=False)
        self.outbox.append(Report(self.current.version, entry))

    def submit(self, checkpoint: PendingCheckpoint) -> None:
        """Queue a checkpoint to be published. Every heartbeat repeats the last few, since any may be lost."""
        checkpoints = (*self.current.checkpoints, checkpoint)
        self.set(checkpoints=checkpoints[-_CHECKPOINTS_REPEATED:])

    @property
    def has_new_view(self) -> bool:
        return self.reply.view is not None and self.reply.view.generation > self.current.generation

    @property
    def must_abort(self) -> bool:
        """Whether the view that this worker entered has to end at once, or is already over."""
        return not self._in_current_view or self.reply.end == "now"

    @property
    def _in_current_view(self) -> bool:
        return self.reply.view is not None and self.reply.view.generation == self.current.generation
