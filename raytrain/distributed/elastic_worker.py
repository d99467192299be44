"""The worker of an elastic run. In view after view, it takes the latest state and trains until the view ends."""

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
from raytrain.distributed.messages import NO_STATE, Divergence, Report, StateVersion, View
from raytrain.distributed.pass_timer import PassTimer
from raytrain.distributed.process_group import AbortableProcessGroup, CollectiveAborted
from raytrain.distributed.protocols import Worker
from raytrain.distributed.rendezvous import RendezvousStore
from raytrain.runs.events import Entry, StepMetrics, parse_entry
from raytrain.runs.manifest import PendingCheckpoint
from raytrain.training.group import Activity, Diverged, MembershipChanged
from raytrain.training.loop import Trainer
from raytrain.training.progress import Progress

log = logging.getLogger(__name__)

UNANSWERED_SECONDS = 30.0
"""A view outlives its coordinator by this long. A worker that is cut off for longer stops, as it has been replaced."""
COLLECTIVE_SECONDS = 600.0
"""The least time limit of a collective. The coordinator usually ends a stuck view long before this."""

_ENDED_BY_COORDINATOR = "the coordinator ended the view"


class ElasticWorker(Worker):
    """A worker that holds the whole state, and makes a new process group for each view. See `membership.py`."""

    def __init__(
        self, trainer: Trainer, heartbeat: HeartbeatSender, host: str, backend: str, compiled: bool = False
    ) -> None:
        self.rank = 0
        self.size = 1
        self._shard = 0
        self._shard_count = 1
        self._name = heartbeat.state.current.member
        """What it is called among a view's members."""
        self._trainer = trainer
        self._state = trainer.state
        self._heartbeat = heartbeat
        self._worker_state = heartbeat.state
        self._backend = backend
        self._rendezvous = RendezvousStore(host)
        self._pass_timer = PassTimer(compiled)
        self._process_group: AbortableProcessGroup | None = None  # a view of one worker needs none
        self._step_seconds: deque[float] = deque(maxlen=21)
        self._reported_at = 0.0
        self._finished = False
        heartbeat.live_fields = self._live_fields

    def serve(self) -> None:
        with self._heartbeat.updating(urgent=True) as worker_state:
            worker_state.set(phase="ready", address=self._rendezvous.address)
        while view := self._next_view():
            self._serve_view(view)

    def _next_view(self) -> View | None:
        """Wait for a new view and enter it. Return None once this worker has been released."""
        while not self._worker_state.reply.release:
            self._pass_timer.end_pass()
            with self._heartbeat.updating() as worker_state:
                if view := worker_state.enter_view():
                    return view
            self._heartbeat.wait_until(lambda state: state.reply.release or state.has_new_view, seconds=1)
        return None

    def _serve_view(self, view: View) -> None:
        """Take part in one view, and tell the coordinator how it ended."""
        aborted = True
        reason = ""
        divergence = None
        try:
            self._join(view)
            if view.save_only:
                self._save()
            else:
                self._train()
            aborted = False
        except MembershipChanged as ending:
            aborted = isinstance(ending, CollectiveAborted)
            if str(ending) != _ENDED_BY_COORDINATOR:
                reason = str(ending)
            log.info("View %d ended at step %d: %s", view.generation, self._state.progress.step, ending)
        except Diverged as found:
            aborted = False
            suspects = tuple(dict.fromkeys(view.members[rank // self._shard_count] for rank in found.suspects))
            divergence = Divergence(found.cause, suspects, found.go_back, view.generation)
        finally:
            if self._process_group:
                self._process_group.close(aborted)
            self._process_group = None
        with self._heartbeat.updating(urgent=True) as worker_state:
            worker_state.exit_view(aborted, reason, divergence)

    def _join(self, view: View) -> None:
        """Connect to the other members, and bring this worker's state level with rank 0's."""
        self.rank = view.members.index(self._name) * self._shard_count + self._shard
        self.size = len(view.members) * self._shard_count
        with self._all_or_none():
            self._raise_if_ended()
            if len(view.members) > 1:
                self._connect(view)
        if view.restore:
            resumed = parse_entry(self._from_the_first_member(self._restore))
            outbox = [self._worker_state.restore_report(resumed)]
        else:
            outbox = list(self._worker_state.outbox)
        if self._process_group:
            outbox = self._share_state(self._process_group, outbox, view)
        with self._heartbeat.updating(urgent=True) as worker_state:
            worker_state.mark_synced(outbox, self._state.progress.step)
        self._trainer.join(self)
        self._reported_at = 0.0

    def _connect(self, view: View) -> None:
        device = self._state.engine.device
        self._process_group = AbortableProcessGroup(self._backend, device, self._rendezvous.host, self._raise_if_ended)
        seconds = max(COLLECTIVE_SECONDS * self._trainer.round_steps, 20 * self._worker_state.current.step_seconds)
        self._process_group.timeout = timedelta(seconds=seconds)
        place = view.members.index(self._name)
        self._process_group.connect(view.address, view.generation, place, len(view.members), self._shard)

    def _all_or_none(self) -> AbstractContextManager[None]:
        """Return a block that fails for all the workers that make up this member, or for none. Here there is one."""
        return nullcontext()

    def _from_the_first_member(self, work: Callable[[], Any]) -> Any:
        with self.busy_with("storage"), self._all_or_none():
            return self._process_group.from_rank_zero(work) if self._process_group else work()

    def _restore(self) -> dict[str, Any]:
        """Load the newest checkpoint, and return the event that reports it, as JSON."""
        with self._heartbeat.updating() as worker_state:
            worker_state.forget_state()
        self._finished = False
        return self._state.restore(self).to_json()

    def _share_state(self, process_group: AbortableProcessGroup, outbox: list[Report], view: View) -> list[Report]:
        """Give rank 0's state to the members that are behind, and return rank 0's outbox.

        Even members that are level take rank 0's progress, since a save may have been noted by some and not by others.
        """
        kinds = list(self._state.tensors())
        own = None
        if self.rank < self._shard_count:
            progress = dataclasses.asdict(self._state.progress)
            reports = [(report.version, report.entry.to_json()) for report in outbox]
            own = {"progress": progress, "kinds": kinds, "outbox": reports, "finished": self._finished}
        with self._all_or_none():
            shared = process_group.all_gather_object(own)[0]
        if view.behind:
            needed = self._name in view.behind
            self._transfer_tensors(process_group, shared["kinds"], Progress(**shared["progress"]), needed)
        self._state.progress = Progress(**shared["progress"])
        self._finished = shared["finished"]
        return [Report(StateVersion(*version), parse_entry(line)) for version, line in shared["outbox"]]

    def _transfer_tensors(
        self, process_group: AbortableProcessGroup, kinds: list[str], progress: Progress, needed: bool
    ) -> None:
        """Broadcast rank 0's tensors one at a time, and keep them if they are `needed` here.

        A worker that holds an earlier state keeps that until all has arrived, since rank 0 may die meanwhile.
        """
        mine = {kind: dict(named) for kind, named in self._state.tensors().items()}
        in_place = self._worker_state.current.version == NO_STATE
        sends = self.rank < self._shard_count
        with self._state.receiving(progress, in_place) if needed else nullcontext() as take, self._all_or_none():
            for kind in kinds:
                for name, like in mine["weights" if kind == "best" else kind].items():
                    own = mine[kind][name] if sends else torch.empty_like(like, device=process_group.device)
                    tensor = process_group.broadcast(own)
                    self._pass_timer.end_pass()
                    if take:
                        take(kind, name, tensor)

    def _train(self) -> None:
        if self.all_gather_object(self._last_save_was_lost())[0]:  # rank 0 decides
            self._trainer.save(self)
        if not self._finished:
            self._trainer.run(self)
            self._finished = True
        with self.busy_with("storage"):
            self._heartbeat.wait_until(lambda state: state.must_abort or state.reply.end)

    def _last_save_was_lost(self) -> bool:
        """Return whether the last checkpoint never reached the coordinator, and another worker was writing it."""
        saved_step = self._state.progress.saved_step
        missing = saved_step > self._worker_state.reply.saved_step
        submitted = any(checkpoint.step >= saved_step for checkpoint in self._worker_state.current.checkpoints)
        return missing and not (self._state.saver.busy or submitted)

    def _save(self) -> None:
        self._trainer.save(self)
        self.from_rank_zero(self._state.saver.wait)  # nobody calls the state saved before rank 0 has written it
        with self._heartbeat.updating() as worker_state:
            worker_state.set(saved=True)

    def _live_fields(self) -> dict[str, Any]:
        process_group = self._process_group  # read once, since the training thread may drop it
        if process_group is None:
            return self._pass_timer.heartbeat_fields() | {"connecting": False}
        return self._pass_timer.heartbeat_fields(process_group.waiting) | {"connecting": process_group.connecting}

    def _raise_if_ended(self) -> None:
        if self._worker_state.must_abort:
            raise CollectiveAborted(_ENDED_BY_COORDINATOR)
        if self._heartbeat.unanswered_seconds > UNANSWERED_SECONDS:
            raise CollectiveAborted("the coordinator cannot be reached")

    # Group

    def all_reduce(self, tensor: torch.Tensor) -> None:
        if self._process_group:
            self._pass_timer.end_pass()
            self._process_group.all_reduce(tensor)

    def all_reduce_async(self, tensor: torch.Tensor, wire: torch.dtype | None = None) -> Future[None]:
        assert self._process_group
        return self._process_group.all_reduce_async(tensor, wire)

    def wait_for(self, futures: Sequence[Future[None]]) -> None:
        assert self._process_group
        self._pass_timer.end_pass()
        self._process_group.wait_for(futures)

    def all_gather_object(self, value: Any) -> list[Any]:
        self._pass_timer.end_pass()
        return self._process_group.all_gather_object(value) if self._process_group else [value]

    def from_rank_zero(self, work: Callable[[], Any]) -> Any:
        return self._from_the_first_member(work)

    # WorkerControl

    def report(self, entry: Entry) -> None:
        self.report_together([entry])

    def report_together(self, entries: Sequence[Entry]) -> None:
        now = time.monotonic()
        if self._reported_at and isinstance(entries[0], StepMetrics):
            self._step_seconds.append(now - self._reported_at)
        self._reported_at = now
        self._pass_timer.end_pass()
        with self._heartbeat.updating() as worker_state:
            for entry in entries:
                worker_state.report(entry)
            worker_state.set(step_seconds=statistics.median(self._step_seconds or [0.0]))

    def submit(self, draft: PendingCheckpoint) -> None:
        with self._heartbeat.updating(urgent=True) as worker_state:
            worker_state.submit(draft)

    def check(self, urgent_only: bool = True) -> None:
        self._pass_timer.begin_pass()
        self._raise_if_ended()
        if not urgent_only and self._worker_state.reply.leave:
            raise CollectiveAborted("this worker has to leave")

    def wants_change(self) -> bool:
        return bool(self._worker_state.reply.end)

    def busy_with(self, activity: Activity) -> AbstractContextManager[None]:
        return self._pass_timer.busy_with(activity)
