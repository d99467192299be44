"""A worker in an elastic run: view after view, it takes the latest state and trains until the view ends."""

import dataclasses
import logging
import statistics
import time
from collections import deque
from collections.abc import Sequence
from concurrent.futures import Future
from datetime import timedelta
from typing import Any

import torch

from raytrain.cluster.heartbeat import Heartbeat
from raytrain.cluster.link import Broken, Link
from raytrain.cluster.meeting import MeetingPoint
from raytrain.cluster.messages import Report, View
from raytrain.training.checkpoints import Snapshot
from raytrain.training.group import Group, Regroup
from raytrain.training.loop import Trainer
from raytrain.training.manifest import Draft
from raytrain.training.progress import Progress

log = logging.getLogger(__name__)

UNANSWERED_SECONDS = 30.0
"""A view outlives its coordinator by this long. A worker cut off for longer stops, since it has been replaced."""


class Member(Group):
    def __init__(self, trainer: Trainer, heartbeat: Heartbeat, host: str, backend: str) -> None:
        self.rank, self.size = 0, 1
        self._trainer, self._state, self._heartbeat, self._backend = trainer, trainer.state, heartbeat, backend
        self._seat, self._meeting = heartbeat.seat, MeetingPoint(host)
        self._link: Link | None = None
        self._step_seconds: deque[float] = deque(maxlen=21)
        self._last_report = 0.0
        self._finished = False
        heartbeat.waiting = self._waiting

    def serve(self) -> None:
        """Until the coordinator releases this worker."""
        with self._heartbeat.changing(urgent=True) as seat:
            seat.set(phase="ready", address=self._meeting.address)
        while view := self._next_view():
            broke = False
            try:
                self._assemble(view)
                self._hold() if view.hold else self._train()
            except Regroup as ending:
                broke = isinstance(ending, Broken)
                log.info("View %d ended at step %d: %s", view.generation, self._state.progress.step, ending)
            finally:
                if self._link:
                    self._link.close()
                self._link = None
            with self._heartbeat.changing(urgent=True) as seat:
                seat.exit(broke)

    def _next_view(self) -> View | None:
        while not self._seat.directive.release:
            with self._heartbeat.changing() as seat:
                if view := seat.enter():
                    return view
            self._heartbeat.wait_until(lambda seat: seat.directive.release or seat.has_new_view, seconds=1)
        return None

    def _assemble(self, view: View) -> None:
        self.rank, self.size = view.members.index(self._seat.now.member), len(view.members)
        self.check()
        if self.size > 1:
            self._link = Link(self._backend, self._state.engine.device, self._meeting.host, self.check)
            self._link.timeout = timedelta(seconds=max(600, 20 * self._seat.now.step_seconds))
            self._link.connect(view.address, view.generation, self.rank, self.size)
        if view.restore and self.rank == 0:
            with self._heartbeat.changing() as seat:
                seat.forget_state()
            self._finished = False
            resumed = [((view.generation, -1), self._state.restore())]
        else:
            resumed = []
        outbox = resumed or list(self._seat.outbox)
        if self._link and view.behind:
            outbox = self._share_state(self._link, outbox, needed=self._seat.now.member in view.behind)
        with self._heartbeat.changing(urgent=True) as seat:
            seat.synced(outbox, self._state.progress.step)
        self._last_report = 0.0

    def _share_state(self, link: Link, outbox: list[Report], needed: bool) -> list[Report]:
        """Nothing is loaded until everything has arrived, so a worker keeps what it had if rank 0 dies meanwhile."""
        sending = self.rank == 0
        mine = {kind: dict(named) for kind, named in self._state.tensors().items()}
        about = [dataclasses.asdict(self._state.progress), list(mine), outbox, self._finished] if sending else None
        progress, kinds, reports, finished = link.gather(about)[0]
        received: dict[str, dict[str, torch.Tensor]] = {kind: {} for kind in kinds}
        for kind in kinds:
            for name, like in mine["weights"].items():
                tensor = link.broadcast(mine[kind][name] if sending else torch.empty_like(like, device=link.device))
                if needed:
                    received[kind][name] = tensor.cpu()
        if needed:
            self._state.load(Snapshot(Progress(**progress), received))
            self._finished = finished
        return [((generation, count), line) for (generation, count), line in reports]

    def _train(self) -> None:
        lost_save = self._state.progress.saved_step > self._seat.directive.saved_step
        mine = any(draft.step >= self._state.progress.saved_step for draft in self._seat.now.drafts)
        if self.rank == 0 and lost_save and not (self._state.saver.busy or mine):
            self._state.write(self)  # whoever was writing it is gone
        if not self._finished:
            self._trainer.run(self)
            self._finished = True
        self._heartbeat.wait_until(lambda seat: seat.must_abort or seat.directive.end)

    def _hold(self) -> None:
        self._state.save(self)
        self._state.saver.wait()
        self.gather(None)  # nobody calls the state saved before rank 0 has written it
        with self._heartbeat.changing() as seat:
            seat.set(saved=True)

    def _waiting(self) -> float:
        since = self._link.waiting_since if self._link else None
        return 0.0 if since is None else time.monotonic() - since

    # Group

    def sum(self, tensor: torch.Tensor) -> None:
        if self._link:
            self._link.sum(tensor)

    def start_sum(self, tensor: torch.Tensor, wire: torch.dtype | None = None) -> Future[None]:
        assert self._link
        return self._link.start_sum(tensor, wire)

    def wait_for(self, sums: Sequence[Future[None]]) -> None:
        assert self._link
        self._link.wait_for(sums)

    def gather(self, value: Any) -> list[Any]:
        return self._link.gather(value) if self._link else [value]

    def check(self, urgent_only: bool = True) -> None:
        if self._seat.must_abort or self._heartbeat.unanswered_seconds > UNANSWERED_SECONDS:
            raise Broken("the coordinator ended the view, or cannot be reached")
        if not urgent_only and self._seat.directive.leave:
            raise Broken("this worker has to leave")

    def wants_change(self) -> bool:
        return bool(self._seat.directive.end)

    def report(self, line: dict[str, Any]) -> None:
        now = time.monotonic()
        if self._last_report and "event" not in line:
            self._step_seconds.append(now - self._last_report)
        self._last_report = now
        with self._heartbeat.changing() as seat:
            seat.report(line)
            seat.set(step_seconds=statistics.median(self._step_seconds or [0.0]))

    def submit(self, draft: Draft) -> None:
        with self._heartbeat.changing(urgent=True) as seat:
            seat.submit(draft)
