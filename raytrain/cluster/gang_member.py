"""A worker in a ZeRO run. It holds only a shard of the state, so it trains with one group and ends with it."""

from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from raytrain.cluster.heartbeat import Heartbeat
from raytrain.cluster.link import gather_by_sum
from raytrain.cluster.meeting import open_store
from raytrain.training.group import Group, Regroup
from raytrain.training.loop import Trainer
from raytrain.training.manifest import Draft
from raytrain.training.workload import Workload


def join_gang(backend: str, address: str, rank: int, size: int) -> None:
    """Make torch's default process group, which is the one that DeepSpeed uses."""
    store = open_store(address, timedelta(minutes=5))
    dist.init_process_group(backend, store=store, rank=rank, world_size=size, timeout=timedelta(minutes=30))


class GangMember(Group):
    def __init__(self, heartbeat: Heartbeat, device: torch.device) -> None:
        self.rank, self.size = dist.get_rank(), dist.get_world_size()
        self._heartbeat, self._device = heartbeat, device

    def serve(self, workload: Workload) -> None:
        from raytrain.training.zero import ZeroEngine

        trainer = Trainer(workload, self._device, ZeroEngine)
        resumed = trainer.state.restore()
        if len(set(self.gather(resumed["step"]))) > 1:
            raise RuntimeError("The workers read different checkpoints.")  # one was published meanwhile
        with self._heartbeat.changing(urgent=True) as seat:
            seat.set(phase="working", step=resumed["step"])
            if self.rank == 0:
                seat.synced([((seat.now.view, -1), resumed)], resumed["step"])
        try:
            trainer.run(self)
        except Regroup:
            trainer.state.save(self)
            trainer.state.saver.wait()
            with self._heartbeat.changing(urgent=True) as seat:
                seat.set(saved=True)
        self._heartbeat.wait_until(lambda seat: seat.directive.release)

    def sum(self, tensor: torch.Tensor) -> None:
        staged = tensor.to(self._device)
        dist.all_reduce(staged)
        tensor.copy_(staged)

    def gather(self, value: Any) -> list[Any]:
        return gather_by_sum(value, self.rank, self.size, self.sum)

    def check(self, urgent_only: bool = True) -> None:
        """A gang can end only where all its workers agree to, which is at a step boundary."""

    def wants_change(self) -> bool:
        return bool(self._heartbeat.seat.directive.end)

    def report(self, line: dict[str, Any]) -> None:
        with self._heartbeat.changing() as seat:
            seat.report(line) if self.rank == 0 else seat.set(step=line["step"])

    def submit(self, draft: Draft) -> None:
        with self._heartbeat.changing(urgent=True) as seat:
            seat.submit(draft)
