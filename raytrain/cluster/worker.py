"""The function that Ray Train runs on each worker."""

import faulthandler
import os
import signal
import sys
import uuid
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import ray

from raytrain.cluster.devices import worker_device
from raytrain.cluster.worker_env import WorkerEnv
from raytrain.config.job import Cluster
from raytrain.distributed.heartbeat import HeartbeatSender
from raytrain.distributed.messages import Heartbeat, HeartbeatReply
from raytrain.distributed.protocols import WorkerContext
from raytrain.distributed.strategies.base import Strategy
from raytrain.process import DRILL_FOLDER
from raytrain.training.run_spec import RunSpec

if TYPE_CHECKING:
    import torch

_REPLY_SECONDS = 1.0


@dataclass(frozen=True)
class Assignment:
    """All that a worker is given when it starts."""

    run_spec: RunSpec
    strategy: Strategy
    coordinator: Any
    """The handle of the coordinator actor."""
    worker_env: WorkerEnv


def run_worker(assignment: Assignment) -> None:
    """Serve the run until released. Heartbeats start before torch is imported, so the run sees this worker load."""
    strategy = assignment.strategy
    runtime = ray.get_runtime_context()
    context = _RayTrainContext(assignment.run_spec.job.cluster)
    first = Heartbeat(uuid.uuid4().hex[:8], runtime.get_node_id(), runtime.get_placement_group_id())
    client = _CoordinatorClient(assignment.coordinator)
    heartbeat = HeartbeatSender(strategy.first_heartbeat(first, context), client.send, _kill_this_process)
    _ThisProcess.heartbeat = heartbeat
    with heartbeat.reporting_failure():
        # Only an actor's main thread may set a signal handler, and that is not this one.
        runtime.current_actor.__ray_call__.remote(_leave_on_sigterm)
        assignment.worker_env.apply()
        drill_folder = os.environ.get(DRILL_FOLDER)
        if drill_folder and strategy.drill_faults:
            from raytrain.cluster.local.worker_faults import install_fault_hook

            install_fault_hook(Path(drill_folder))
        strategy.make_worker(assignment.run_spec, heartbeat, context).serve()


class _RayTrainContext(WorkerContext):
    """The place of a worker that Ray Train has started."""

    def __init__(self, cluster: Cluster) -> None:
        self._cluster = cluster

    @property
    def host(self) -> str:
        return str(ray.util.get_node_ip_address())

    @property
    def rank(self) -> int:
        from ray.train import get_context

        return int(get_context().get_world_rank())

    @property
    def size(self) -> int:
        from ray.train import get_context

        return int(get_context().get_world_size())

    def device(self) -> "torch.device":
        return worker_device(self._cluster)

    def broadcast(self, value: Any) -> Any:
        from ray.train.collective import broadcast_from_rank_zero

        return broadcast_from_rank_zero(value)


class _CoordinatorClient:
    """A sender that has at most one heartbeat under way, so that none pile up while the network is cut."""

    def __init__(self, coordinator: Any) -> None:
        self._coordinator = coordinator
        self._unanswered: Any = None

    def send(self, heartbeat: Heartbeat) -> HeartbeatReply | None:
        stale = self._unanswered is not None
        call = self._unanswered if stale else self._coordinator.heartbeat.remote(heartbeat)
        self._unanswered = None
        try:
            reply: HeartbeatReply = ray.get(call, timeout=_REPLY_SECONDS)
        except ray.exceptions.GetTimeoutError:
            self._unanswered = call
            return None
        except ray.exceptions.RayActorError:  # it is being restarted
            return None
        if stale:  # that was the reply to an earlier heartbeat
            return self.send(heartbeat)
        return reply


class _ThisProcess:
    """Where the actor's main thread finds the heartbeat sender, which cannot be passed to it through Ray."""

    heartbeat: HeartbeatSender


def _leave_on_sigterm(_actor: Any) -> None:
    def leave(*_: object) -> None:
        with _ThisProcess.heartbeat.updating(urgent=True) as worker_state:
            worker_state.set(leaving=True)

    signal.signal(signal.SIGTERM, leave)


def _kill_this_process() -> None:
    """Exit at once, since nothing gentler can stop a thread that is hung. Ray Train then starts a new worker."""
    print("The coordinator has given this worker up. Its threads were here:", file=sys.stderr, flush=True)
    faulthandler.dump_traceback(2)
    os._exit(1)
