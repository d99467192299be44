"""The strategy of `train.zero`: DeepSpeed shards the state over the workers, so none can stand in for another."""

import dataclasses
import time
from collections.abc import Sequence
from typing import TYPE_CHECKING

from raytrain.distributed.gang import GangMembership
from raytrain.distributed.heartbeat import HeartbeatSender
from raytrain.distributed.messages import Heartbeat
from raytrain.distributed.protocols import StateMachine, Worker, WorkerContext
from raytrain.distributed.strategies.base import Scaling, Strategy
from raytrain.errors import InputError

if TYPE_CHECKING:
    from raytrain.config.job import Cluster, Job
    from raytrain.training.engines.base import Engine
    from raytrain.training.run_spec import RunSpec


class ZeroStrategy(Strategy):
    """DeepSpeed ZeRO on a gang of workers, which start, fail and restart together."""

    lost_worker_costs_steps = True
    uses_idle_workers = True  # a worker with no micro-batch still holds its shard of the state
    can_train_in_process = False
    drill_faults = ()

    def applies_to(self, job: "Job") -> bool:
        return job.train.zero > 0

    def scaling(self, cluster: "Cluster") -> Scaling:
        return Scaling.single_run(cluster)

    def make_state_machine(self, min_workers: int, max_workers: int, now: float) -> StateMachine:
        return GangMembership()

    def engine(self) -> "type[Engine]":
        from raytrain.training.engines.zero import ZeroEngine

        return ZeroEngine

    def first_heartbeat(self, heartbeat: Heartbeat, context: WorkerContext) -> Heartbeat:
        """Number the gang by the time of its start, so that the coordinator can tell it from earlier ones."""
        generation = context.broadcast(time.time_ns() // 1_000_000)
        return dataclasses.replace(heartbeat, generation=generation, gang_size=context.size)

    def make_worker(self, run_spec: "RunSpec", heartbeat: HeartbeatSender, context: WorkerContext) -> Worker:
        from raytrain.distributed.gang_worker import GangWorker, join_gang

        job = run_spec.job
        gang = join_gang(job.cluster.backend, context)  # the engine needs the process group when it is built
        trainer = self.make_trainer(run_spec, context.device())
        return GangWorker(trainer, heartbeat, gang, compiled=bool(job.train.compile))

    def check_task(self, job: "Job", generates_text: bool, reads_windows: bool) -> None:
        """At stage 3 each forward pass is a collective, so all workers must make equally many."""
        if job.train.zero < 3:
            return
        if generates_text:
            raise InputError(
                f"The {job.task} task writes text at each step, which train.zero: 3 cannot keep in step. Use 2."
            )
        if reads_windows:
            raise InputError(
                "Texts in windows take unequal numbers of passes, which train.zero: 3 cannot follow. Use 2."
            )

    def check_drill(self, faults: Sequence[str]) -> None:
        raise InputError("A drill needs train.exact, which cannot hold under train.zero. Add train.zero=0.")
