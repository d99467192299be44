"""The function that Ray Train runs on each worker."""

import faulthandler
import os
import signal
import sys
import time
import traceback
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import ray

from raytrain.cluster.devices import worker_device
from raytrain.cluster.worker_env import WorkerEnv
from raytrain.distributed.heartbeat import HeartbeatSender
from raytrain.distributed.messages import Failure, Heartbeat, HeartbeatReply
from raytrain.process import DRILL_FOLDER
from raytrain.training.run_spec import RunSpec

_ANSWER_SECONDS = 1.0
_LAST_WORD_SECONDS = 30.0


@dataclass(frozen=True)
class Assignment:
    run_spec: RunSpec
    coordinator: Any
    worker_env: WorkerEnv


def work(assignment: Assignment) -> None:
    """Beats start before torch is imported, so that the run knows of this worker while it loads."""
    context = ray.get_runtime_context()
    first = Heartbeat(uuid.uuid4().hex[:8], context.get_node_id(), context.get_placement_group_id())
    gang = assignment.run_spec.job.train.zero > 0
    heartbeat = HeartbeatSender(
        _numbered(first) if gang else first, _Line(assignment.coordinator).send, _end_the_process
    )
    _Running.heartbeat = heartbeat
    with reporting_failure(heartbeat):
        # Only an actor's main thread may set a signal handler, and that is not this one.
        context.current_actor.__ray_call__.remote(_leave_on_sigterm)
        assignment.worker_env.adopt()
        (_serve_gang if gang else _serve_replica)(assignment.run_spec, heartbeat)


@contextmanager
def reporting_failure(heartbeat: HeartbeatSender) -> Iterator[None]:
    """The coordinator hears of an exception before Ray Train does, and decides whether the run goes on."""
    try:
        yield
    except Exception as error:
        with heartbeat.changing(urgent=True) as worker_state:
            worker_state.set(
                failure=Failure(type(error).__name__, str(error), worker_state.now.step, traceback.format_exc())
            )
        heartbeat.wait_until(lambda worker_state: worker_state.directive.release, _LAST_WORD_SECONDS)
        raise
    finally:
        heartbeat.close()


def _serve_replica(run_spec: RunSpec, heartbeat: HeartbeatSender) -> None:
    from raytrain.distributed.elastic_worker import ElasticWorker
    from raytrain.training.loop import Trainer

    if folder := os.environ.get(DRILL_FOLDER):
        from raytrain.cluster.local.worker_faults import obey_the_drill

        obey_the_drill(Path(folder))
    trainer = Trainer(run_spec, worker_device(run_spec.job.cluster))
    trainer.warm_up()
    job = run_spec.job
    ElasticWorker(
        trainer, heartbeat, ray.util.get_node_ip_address(), job.cluster.backend, bool(job.train.compile)
    ).serve()


def _serve_gang(run_spec: RunSpec, heartbeat: HeartbeatSender) -> None:
    from ray.train.collective import broadcast_from_rank_zero

    from raytrain.distributed.gang_worker import GangWorker, join_gang
    from raytrain.distributed.rendezvous import RendezvousStore

    context, meeting = ray.train.get_context(), RendezvousStore(ray.util.get_node_ip_address())
    address = broadcast_from_rank_zero(meeting.address)
    store = join_gang(run_spec.job.cluster.backend, address, context.get_world_rank(), context.get_world_size())
    GangWorker(heartbeat, worker_device(run_spec.job.cluster), store).serve(run_spec)


def _end_the_process() -> None:
    """Nothing gentler can stop a thread that is hung. Ray Train then starts a new worker."""
    print("The coordinator has given this worker up. Its threads were here:", file=sys.stderr, flush=True)
    faulthandler.dump_traceback(2)
    os._exit(1)


def _numbered(first: Heartbeat) -> Heartbeat:
    from ray.train.collective import broadcast_from_rank_zero

    generation = broadcast_from_rank_zero(time.time_ns() // 1_000_000)
    size = ray.train.get_context().get_world_size()
    return Heartbeat(first.member, first.node, first.replica, view=generation, size=size)


class _Running:
    heartbeat: HeartbeatSender


def _leave_on_sigterm(_actor: Any) -> None:
    def leave(*_: object) -> None:
        with _Running.heartbeat.changing(urgent=True) as worker_state:
            worker_state.set(leaving=True)

    signal.signal(signal.SIGTERM, leave)


class _Line:
    """One beat at a time, so that none pile up behind a cut."""

    def __init__(self, coordinator: Any) -> None:
        self._coordinator = coordinator
        self._unanswered: Any = None

    def send(self, beat: Heartbeat) -> HeartbeatReply | None:
        stale = self._unanswered is not None
        call, self._unanswered = self._unanswered or self._coordinator.beat.remote(beat), None
        try:
            directive: HeartbeatReply = ray.get(call, timeout=_ANSWER_SECONDS)
        except ray.exceptions.GetTimeoutError:
            self._unanswered = call
            return None
        except ray.exceptions.RayActorError:  # it is being restarted
            return None
        return self.send(beat) if stale else directive
