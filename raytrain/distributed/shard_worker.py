"""The worker of `train.shard`. It goes from view to view together with the other workers of its replica.

It belongs to two process groups. That of its replica, which FSDP uses, lasts as long as the worker and cannot be
aborted. That of a view joins it to the holders of the same shard in the other replicas. After each use of the second,
the replica agrees on whether it worked, so that all its workers leave a view at the same point with the same state.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist

from raytrain.distributed.elastic_worker import ElasticWorker
from raytrain.distributed.gang_worker import Gang
from raytrain.distributed.heartbeat import HeartbeatSender
from raytrain.distributed.messages import View
from raytrain.distributed.process_group import AbortableProcessGroup, CollectiveAborted, gather_by_all_reduce
from raytrain.training.loop import Trainer
from raytrain.training.shards import patient_group

_WAIT_SECONDS = 0.05


class ShardWorker(ElasticWorker):
    """Its rank counts the workers of all replicas, one replica after another."""

    def __init__(
        self, trainer: Trainer, heartbeat: HeartbeatSender, host: str, backend: str, replica: Gang, compiled: bool
    ) -> None:
        super().__init__(trainer, heartbeat, host, backend, compiled)
        self._shard = dist.get_rank()
        self._shard_count = dist.get_world_size()
        self._name = heartbeat.state.current.leader
        self._replica = replica
        # Agreements go over gloo, where they wait for no card.
        self._agreeing = patient_group()

    def _next_view(self) -> View | None:
        """Enter a view only once every worker of the replica has heard of it."""
        while True:
            self._pass_timer.end_pass()
            reply = self._worker_state.reply
            view = reply.view if reply.view and reply.view.generation > self._worker_state.current.generation else None
            generation = view.generation if view else 0
            released, newest, oldest = self._highest([reply.release, generation, -generation])
            if released:
                return None
            if view and newest == -oldest:
                with self._heartbeat.updating() as worker_state:
                    worker_state.enter(view)
                return view
            self._heartbeat.wait_until(lambda state: state.reply is not reply, _WAIT_SECONDS)  # noqa: B023

    @contextmanager
    def across_replicas(self) -> Iterator[AbortableProcessGroup | None]:
        self._pass_timer.end_pass()
        with self._all_or_none():
            yield self._process_group

    @contextmanager
    def _all_or_none(self) -> Iterator[None]:
        """Raise `CollectiveAborted` on every worker of the replica if the block does on any."""
        failure = None
        try:
            yield
        except CollectiveAborted as error:
            failure = error
        if self._highest([failure is not None])[0]:
            raise failure or CollectiveAborted("")

    def _highest(self, values: Sequence[int]) -> list[int]:
        tensor = torch.tensor(values, dtype=torch.int64)
        dist.all_reduce(tensor, dist.ReduceOp.MAX, self._agreeing)
        return tensor.tolist()

    # Group

    def all_reduce(self, tensor: torch.Tensor) -> None:
        dist.all_reduce(tensor, group=None if tensor.is_cuda else self._agreeing)
        with self.across_replicas() as across:
            if across:
                across.all_reduce(tensor)

    def all_gather_object(self, value: Any) -> list[Any]:
        return gather_by_all_reduce(value, self.rank, self.size, self.all_reduce)

    def from_rank_zero(self, work: Callable[[], Any]) -> Any:
        return self._from_the_first_member(lambda: self._replica.from_rank_zero(work))

    # WorkerControl

    def check(self, urgent_only: bool = True) -> None:
        with self._all_or_none():
            super().check(urgent_only)
