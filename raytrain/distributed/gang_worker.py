"""A worker in a ZeRO run. It holds only a shard of the state, so it trains with one group and ends with it."""

import json
import time
from collections.abc import Callable
from contextlib import AbstractContextManager
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from raytrain.distributed.heartbeat import HeartbeatSender
from raytrain.distributed.pass_timer import PassTimer
from raytrain.distributed.process_group import gather_by_sum
from raytrain.distributed.rendezvous import open_store
from raytrain.runs.events import Entry
from raytrain.runs.manifest import PendingCheckpoint
from raytrain.training.group import Activity, Group, MembershipChanged
from raytrain.training.loop import Trainer
from raytrain.training.run_spec import RunSpec


def join_gang(backend: str, address: str, rank: int, size: int) -> dist.Store:
    """Make torch's default process group, which is the one that DeepSpeed uses."""
    store = open_store(address, timedelta(minutes=5))
    dist.init_process_group(backend, store=store, rank=rank, world_size=size, timeout=timedelta(minutes=30))
    return store


class GangWorker(Group):
    def __init__(self, heartbeat: HeartbeatSender, device: torch.device, store: dist.Store) -> None:
        self.rank, self.size = dist.get_rank(), dist.get_world_size()
        self._heartbeat, self._device, self._store = heartbeat, device, store
        self._messages = 0

    def serve(self, run_spec: RunSpec) -> None:
        from raytrain.training.engines.zero import ZeroEngine

        trainer = Trainer(run_spec, self._device, ZeroEngine)
        self._passes = PassTimer(compiled=bool(run_spec.job.train.compile))
        self._heartbeat.vitals = self._passes.vitals
        resumed = trainer.state.restore(self)
        if len(set(self.gather(resumed.step))) > 1:
            raise RuntimeError("The workers read different checkpoints.")  # one was published meanwhile
        with self._heartbeat.changing(urgent=True) as worker_state:
            worker_state.set(phase="working", step=resumed.step)
            if self.rank == 0:
                worker_state.synced([((worker_state.now.view, -1), resumed)], resumed.step)
        try:
            trainer.join(self)
            trainer.run(self)
        except MembershipChanged:
            trainer.save(self)
            self.from_rank_zero(trainer.state.saver.wait)
            with self._heartbeat.changing(urgent=True) as worker_state:
                worker_state.set(saved=True)
        with self.busy_with("storage"):
            self._heartbeat.wait_until(lambda worker_state: worker_state.directive.release)

    def sum(self, tensor: torch.Tensor) -> None:
        staged = tensor.to(self._device)
        dist.all_reduce(staged)
        tensor.copy_(staged)

    def gather(self, value: Any) -> list[Any]:
        return gather_by_sum(value, self.rank, self.size, self.sum)

    def from_rank_zero(self, work: Callable[[], Any]) -> Any:
        self._messages += 1
        key = f"message-{self._messages}"
        with self.busy_with("storage"):
            if self.rank == 0:
                self._store.set(key, json.dumps(work()))
            while not self._store.check([key]):
                time.sleep(0.1)
        return json.loads(self._store.get(key))

    def busy_with(self, activity: Activity) -> AbstractContextManager[None]:
        return self._passes.busy_with(activity)

    def check(self, urgent_only: bool = True) -> None:
        """A gang can end only where all its workers agree to, which is at a step boundary."""
        self._passes.begin_a_pass()

    def wants_change(self) -> bool:
        return bool(self._heartbeat.worker_state.directive.end)

    def report(self, line: Entry) -> None:
        self._passes.end_a_pass()
        with self._heartbeat.changing() as worker_state:
            worker_state.report(line) if self.rank == 0 else worker_state.set(step=line.step)

    def submit(self, draft: PendingCheckpoint) -> None:
        with self._heartbeat.changing(urgent=True) as worker_state:
            worker_state.submit(draft)
