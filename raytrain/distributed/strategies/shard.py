"""The strategy of `train.shard`: each replica holds the whole state, so any replica can stand in for another."""

import dataclasses
import math
from collections.abc import Sequence
from typing import TYPE_CHECKING

from raytrain.distributed.heartbeat import HeartbeatSender
from raytrain.distributed.membership import Membership
from raytrain.distributed.messages import Heartbeat
from raytrain.distributed.protocols import StateMachine, Worker, WorkerContext
from raytrain.distributed.replica_membership import ReplicaMembership
from raytrain.distributed.strategies.base import Scaling
from raytrain.distributed.strategies.elastic import ElasticStrategy
from raytrain.errors import InputError

if TYPE_CHECKING:
    from raytrain.config.job import Cluster, Job
    from raytrain.training.engines.base import Engine
    from raytrain.training.run_spec import RunSpec


class ShardStrategy(ElasticStrategy):
    """FSDP2 within each replica. Replicas join and leave while the others go on."""

    can_train_in_process = False
    drill_faults = ()

    def applies_to(self, job: "Job") -> bool:
        return job.train.shard

    def for_job(self, job: "Job") -> "ShardStrategy":
        self._replica_size = job.cluster.replica
        return self

    def scaling(self, cluster: "Cluster") -> Scaling:
        return Scaling.run_per_replica(cluster)

    def make_state_machine(self, min_workers: int, max_workers: int, now: float) -> StateMachine:
        size = self._replica_size
        membership = super().make_state_machine(math.ceil(min_workers / size), max_workers // size, now)
        assert isinstance(membership, Membership)
        return ReplicaMembership(size, membership)

    def engine(self) -> "type[Engine]":
        from raytrain.training.engines.fsdp import FsdpEngine

        return FsdpEngine

    def first_heartbeat(self, heartbeat: Heartbeat, context: WorkerContext) -> Heartbeat:
        return dataclasses.replace(heartbeat, leader=context.broadcast(heartbeat.member), shard=context.rank)

    def make_worker(self, run_spec: "RunSpec", heartbeat: HeartbeatSender, context: WorkerContext) -> Worker:
        from raytrain.distributed.gang_worker import join_gang
        from raytrain.distributed.shard_worker import ShardWorker

        job = run_spec.job
        replica = join_gang(job.cluster.backend, context)  # the engine needs the process group when it is built
        trainer = self.make_trainer(run_spec, context.device())
        trainer.warm_up()
        return ShardWorker(trainer, heartbeat, context.host, job.cluster.backend, replica, bool(job.train.compile))

    def check_task(self, job: "Job", generates_text: bool, reads_windows: bool) -> None:
        """Each forward pass is a collective, so the workers of a replica must make equally many."""
        if generates_text or reads_windows:
            raise InputError(
                f"The {job.task} task makes a number of passes that depends on the batch, which train.shard cannot "
                "keep in step. Use train.zero: 2."
            )

    def check_drill(self, faults: Sequence[str]) -> None:
        raise InputError("A drill needs train.exact, which cannot hold under train.shard. Add train.shard=false.")
