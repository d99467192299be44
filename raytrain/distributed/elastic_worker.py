"""A worker in an elastic run: view after view, it takes the latest state and trains until the view ends."""

import dataclasses
import logging
import statistics
import time
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from contextlib import AbstractContextManager, nullcontext
from datetime import timedelta
from typing import Any

import torch

from raytrain.distributed.heartbeat import HeartbeatSender
from raytrain.distributed.messages import NO_STATE, Divergence, Report, View
from raytrain.distributed.pass_timer import PassTimer
from raytrain.distributed.process_group import AbortableProcessGroup, CollectiveAborted
from raytrain.distributed.rendezvous import RendezvousStore
from raytrain.runs.events import Entry, StepMetrics, parse_entry
from raytrain.runs.manifest import PendingCheckpoint
from raytrain.training.group import Activity, Diverged, Group, MembershipChanged
from raytrain.training.loop import Trainer
from raytrain.training.progress import Progress

log = logging.getLogger(__name__)

UNANSWERED_SECONDS = 30.0
"""A view outlives its coordinator by this long. A worker cut off for longer stops, since it has been replaced."""
COLLECTIVE_SECONDS = 600.0

_ENDED = "the coordinator ended the view"


class ElasticWorker(Group):
    def __init__(
        self, trainer: Trainer, heartbeat: HeartbeatSender, host: str, backend: str, compiled: bool = False
    ) -> None:
        self.rank, self.size = 0, 1
        self._trainer, self._state, self._heartbeat, self._backend = trainer, trainer.state, heartbeat, backend
        self._worker_state, self._meeting, self._passes = (
            heartbeat.worker_state,
            RendezvousStore(host),
            PassTimer(compiled),
        )
        self._link: AbortableProcessGroup | None = None
        self._step_seconds: deque[float] = deque(maxlen=21)
        self._last_report = 0.0
        self._finished = False
        heartbeat.vitals = self._vitals

    def serve(self) -> None:
        """Until the coordinator releases this worker."""
        with self._heartbeat.changing(urgent=True) as worker_state:
            worker_state.set(phase="ready", address=self._meeting.address)
        while view := self._next_view():
            broke, reason, divergence = True, "", None
            try:
                self._assemble(view)
                self._hold() if view.hold else self._train()
                broke = False
            except MembershipChanged as ending:
                broke, reason = isinstance(ending, CollectiveAborted), str(ending)
                log.info("View %d ended at step %d: %s", view.generation, self._state.progress.step, ending)
            except Diverged as found:
                suspects = tuple(view.members[rank] for rank in found.suspects)
                broke, divergence = False, Divergence(found.cause, suspects, found.go_back, view.generation)
            finally:
                if self._link:
                    self._link.close(broke)
                self._link = None
            with self._heartbeat.changing(urgent=True) as worker_state:
                worker_state.exit(broke, "" if reason == _ENDED else reason, divergence)

    def _next_view(self) -> View | None:
        while not self._worker_state.directive.release:
            self._passes.end_a_pass()
            with self._heartbeat.changing() as worker_state:
                if view := worker_state.enter():
                    return view
            self._heartbeat.wait_until(
                lambda worker_state: worker_state.directive.release or worker_state.has_new_view, seconds=1
            )
        return None

    def _assemble(self, view: View) -> None:
        self.rank, self.size = view.members.index(self._worker_state.now.member), len(view.members)
        self._raise_if_ended()
        if self.size > 1:
            self._link = AbortableProcessGroup(
                self._backend, self._state.engine.device, self._meeting.host, self._raise_if_ended
            )
            self._link.timeout = timedelta(seconds=max(COLLECTIVE_SECONDS, 20 * self._worker_state.now.step_seconds))
            self._link.connect(view.address, view.generation, self.rank, self.size)
        outbox = list(self._worker_state.outbox)
        if view.restore:
            outbox = _from_json(self.from_rank_zero(lambda: _to_json(self._restore(view))))
        if self._link:
            outbox = self._share_state(self._link, outbox, view)
        with self._heartbeat.changing(urgent=True) as worker_state:
            worker_state.synced(outbox, self._state.progress.step)
        self._trainer.join(self)
        self._last_report = 0.0

    def _restore(self, view: View) -> list[Report]:
        with self._heartbeat.changing() as worker_state:
            worker_state.forget_state()
        self._finished = False
        return [((view.generation, -1), self._state.restore(self))]

    def _share_state(self, link: AbortableProcessGroup, outbox: list[Report], view: View) -> list[Report]:
        """Even workers that are level take rank 0's progress: a save may have been noted by some and not by others."""
        kinds = list(self._state.tensors())
        sent = _to_json(outbox)
        about = [dataclasses.asdict(self._state.progress), kinds, sent, self._finished] if self.rank == 0 else None
        progress, kinds, reports, finished = link.gather(about)[0]
        if view.behind:
            self._transfer(link, kinds, Progress(**progress), needed=self._worker_state.now.member in view.behind)
        self._state.progress, self._finished = Progress(**progress), finished
        return _from_json(reports)

    def _transfer(self, link: AbortableProcessGroup, kinds: list[str], progress: Progress, needed: bool) -> None:
        """A worker that holds an earlier state keeps it until all has arrived, since rank 0 may die meanwhile."""
        mine = {kind: dict(named) for kind, named in self._state.tensors().items()}
        in_place = self._worker_state.now.stamp == NO_STATE
        with self._state.receiving(progress, in_place) if needed else nullcontext() as take:
            for kind in kinds:
                for name, like in mine["weights" if kind == "best" else kind].items():
                    own = mine[kind][name] if self.rank == 0 else torch.empty_like(like, device=link.device)
                    tensor = link.broadcast(own)
                    self._passes.end_a_pass()
                    if take:
                        take(kind, name, tensor)

    def _train(self) -> None:
        lost_save = self._state.progress.saved_step > self._worker_state.directive.saved_step
        mine = any(draft.step >= self._state.progress.saved_step for draft in self._worker_state.now.drafts)
        if self.gather(lost_save and not (self._state.saver.busy or mine))[0]:
            self._trainer.save(self)  # whoever was writing it is gone
        if not self._finished:
            self._trainer.run(self)
            self._finished = True
        with self.busy_with("storage"):
            self._heartbeat.wait_until(lambda worker_state: worker_state.must_abort or worker_state.directive.end)

    def _hold(self) -> None:
        self._trainer.save(self)
        self.from_rank_zero(self._state.saver.wait)  # nobody calls the state saved before rank 0 has written it
        with self._heartbeat.changing() as worker_state:
            worker_state.set(saved=True)

    def _vitals(self) -> dict[str, Any]:
        link = self._link
        return self._passes.vitals(link.waiting if link else 0.0) | {"connecting": bool(link and link.connecting)}

    def _raise_if_ended(self) -> None:
        if self._worker_state.must_abort:
            raise CollectiveAborted(_ENDED)
        if self._heartbeat.unanswered_seconds > UNANSWERED_SECONDS:
            raise CollectiveAborted("the coordinator cannot be reached")

    # Group

    def sum(self, tensor: torch.Tensor) -> None:
        if self._link:
            self._passes.end_a_pass()
            self._link.sum(tensor)

    def all_reduce_async(self, tensor: torch.Tensor, wire: torch.dtype | None = None) -> Future[None]:
        assert self._link
        return self._link.all_reduce_async(tensor, wire)

    def wait_for(self, sums: Sequence[Future[None]]) -> None:
        assert self._link
        self._passes.end_a_pass()
        self._link.wait_for(sums)

    def gather(self, value: Any) -> list[Any]:
        self._passes.end_a_pass()
        return self._link.gather(value) if self._link else [value]

    def from_rank_zero(self, work: Callable[[], Any]) -> Any:
        with self.busy_with("storage"):
            return self._link.from_rank_zero(work) if self._link else work()

    def busy_with(self, activity: Activity) -> AbstractContextManager[None]:
        return self._passes.busy_with(activity)

    def check(self, urgent_only: bool = True) -> None:
        self._passes.begin_a_pass()
        self._raise_if_ended()
        if not urgent_only and self._worker_state.directive.leave:
            raise CollectiveAborted("this worker has to leave")

    def wants_change(self) -> bool:
        return bool(self._worker_state.directive.end)

    def report(self, line: Entry) -> None:
        now = time.monotonic()
        if self._last_report and isinstance(line, StepMetrics):
            self._step_seconds.append(now - self._last_report)
        self._last_report = now
        self._passes.end_a_pass()
        with self._heartbeat.changing() as worker_state:
            worker_state.report(line)
            worker_state.set(step_seconds=statistics.median(self._step_seconds or [0.0]))

    def submit(self, draft: PendingCheckpoint) -> None:
        with self._heartbeat.changing(urgent=True) as worker_state:
            worker_state.submit(draft)


def _to_json(reports: list[Report]) -> list[Any]:
    return [(version, entry.to_json()) for version, entry in reports]


def _from_json(reports: list[Any]) -> list[Report]:
    return [((generation, count), parse_entry(line)) for (generation, count), line in reports]
