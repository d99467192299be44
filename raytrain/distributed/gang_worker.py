"""The worker of a gang. It holds only a shard of the state, so it trains with one group and ends with it."""

import json
import time
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from raytrain.distributed.heartbeat import HeartbeatSender
from raytrain.distributed.pass_timer import PassTimer
from raytrain.distributed.process_group import gather_by_all_reduce
from raytrain.distributed.protocols import Worker, WorkerContext
from raytrain.distributed.rendezvous import RendezvousStore, open_store
from raytrain.runs.events import Entry
from raytrain.runs.manifest import PendingCheckpoint
from raytrain.training.group import Activity, MembershipChanged
from raytrain.training.loop import Trainer


@dataclass
class Gang:
    """A worker's connection to the rest of its gang."""

    store: dist.Store
    rendezvous: RendezvousStore
    """On rank 0 this serves `store`, which lasts only as long as this is kept."""
    messages: int = 0

    def from_rank_zero(self, work: Callable[[], Any]) -> Any:
        """Return the value of `work` on rank 0. It goes through the store, so the others can wait for any time."""
        self.messages += 1
        key = f"message-{self.messages}"
        if dist.get_rank() == 0:
            self.store.set(key, json.dumps(work()))
        while not self.store.check([key]):
            time.sleep(0.1)
        return json.loads(self.store.get(key))


def join_gang(backend: str, context: WorkerContext) -> Gang:
    """Connect the workers of one Ray Train run in torch's default process group, which DeepSpeed and FSDP use."""
    rendezvous = RendezvousStore(context.host)
    store = open_store(context.broadcast(rendezvous.address), timedelta(minutes=5))
    dist.init_process_group(
        backend, store=store, rank=context.rank, world_size=context.size, timeout=timedelta(minutes=30)
    )
    return Gang(store, rendezvous)


class GangWorker(Worker):
    """A worker that restores the newest checkpoint, and trains until the run or its gang ends. See `gang.py`."""

    def __init__(self, trainer: Trainer, heartbeat: HeartbeatSender, gang: Gang, compiled: bool = False) -> None:
        self.rank = dist.get_rank()
        self.size = dist.get_world_size()
        self._trainer = trainer
        self._heartbeat = heartbeat
        self._gang = gang
        self._pass_timer = PassTimer(compiled)
        heartbeat.live_fields = self._pass_timer.heartbeat_fields

    def serve(self) -> None:
        self._restore()
        try:
            self._trainer.join(self)
            self._trainer.run(self)
        except MembershipChanged:
            self._save()
        with self.busy_with("storage"):
            self._heartbeat.wait_until(lambda state: state.reply.release)

    def _restore(self) -> None:
        resumed = self._trainer.state.restore(self)
        if len(set(self.all_gather_object(resumed.step))) > 1:
            raise RuntimeError("The workers read different checkpoints.")  # one was published meanwhile
        with self._heartbeat.updating(urgent=True) as worker_state:
            worker_state.set(phase="working", step=resumed.step)
            if self.rank == 0:
                worker_state.mark_synced([worker_state.restore_report(resumed)], resumed.step)

    def _save(self) -> None:
        self._trainer.save(self)
        self.from_rank_zero(self._trainer.state.saver.wait)
        with self._heartbeat.updating(urgent=True) as worker_state:
            worker_state.set(saved=True)

    # Group

    def all_reduce(self, tensor: torch.Tensor) -> None:
        staged = tensor.to(self._trainer.state.engine.device)
        dist.all_reduce(staged)
        tensor.copy_(staged)

    def all_gather_object(self, value: Any) -> list[Any]:
        return gather_by_all_reduce(value, self.rank, self.size, self.all_reduce)

    def from_rank_zero(self, work: Callable[[], Any]) -> Any:
        with self.busy_with("storage"):
            return self._gang.from_rank_zero(work)

    # WorkerControl

    def report(self, entry: Entry) -> None:
        """Only rank 0 passes the entry on, since the others cannot go on without it anyway."""
        self._pass_timer.end_pass()
        with self._heartbeat.updating() as worker_state:
            if self.rank == 0:
                worker_state.report(entry)
            else:
                worker_state.set(step=entry.step)

    def submit(self, draft: PendingCheckpoint) -> None:
        with self._heartbeat.updating(urgent=True) as worker_state:
            worker_state.submit(draft)

    def check(self, urgent_only: bool = True) -> None:
        """This never raises. A gang can end only where all its workers agree to, which is at a step boundary."""
        self._pass_timer.begin_pass()

    def wants_change(self) -> bool:
        return bool(self._heartbeat.state.reply.end)

    def busy_with(self, activity: Activity) -> AbstractContextManager[None]:
        return self._pass_timer.busy_with(activity)
