"""The default strategy: every worker holds the whole state, so any of them can stand in for another."""

import time
from typing import TYPE_CHECKING

from raytrain.distributed.heartbeat import HeartbeatSender
from raytrain.distributed.membership import Membership
from raytrain.distributed.protocols import StateMachine, Worker, WorkerContext
from raytrain.distributed.strategies.base import FAULTS, Scaling, Strategy

if TYPE_CHECKING:
    from raytrain.config.job import Cluster, Job
    from raytrain.training.engines.base import Engine
    from raytrain.training.run_spec import RunSpec


class ElasticStrategy(Strategy):
    """Data-parallel training in which workers join and leave while the others go on."""

    lost_worker_costs_steps = False
    uses_idle_workers = False
    can_train_in_process = True
    drill_faults: tuple[str, ...] = FAULTS

    def applies_to(self, job: "Job") -> bool:
        return True

    def scaling(self, cluster: "Cluster") -> Scaling:
        return Scaling.run_per_replica(cluster, broadcasts=False)

    def make_state_machine(self, min_workers: int, max_workers: int, now: float) -> StateMachine:
        # The time in milliseconds exceeds every generation that an earlier coordinator of this run gave out.
        return Membership(min_workers, max_workers, now, first_generation=time.time_ns() // 1_000_000)

    def engine(self) -> "type[Engine]":
        from raytrain.training.engines.replicated import ReplicatedEngine

        return ReplicatedEngine

    def make_worker(self, run_spec: "RunSpec", heartbeat: HeartbeatSender, context: WorkerContext) -> Worker:
        from raytrain.distributed.elastic_worker import ElasticWorker

        job = run_spec.job
        trainer = self.make_trainer(run_spec, context.device())
        trainer.warm_up()
        return ElasticWorker(trainer, heartbeat, context.host, job.cluster.backend, compiled=bool(job.train.compile))
