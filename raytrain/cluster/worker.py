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
from raytrain.cluster.heartbeat import Heartbeat
from raytrain.cluster.messages import Beat, Directive, Failure
from raytrain.cluster.sharing import Surroundings
from raytrain.process import DRILL_FOLDER
from raytrain.training.workload import Workload

_ANSWER_SECONDS = 1.0
_LAST_WORD_SECONDS = 30.0


@dataclass(frozen=True)
class Assignment:
    workload: Workload
    coordinator: Any
    surroundings: Surroundings


def work(assignment: Assignment) -> None:
    """Beats start before torch is imported, so that the run knows of this worker while it loads."""
    context = ray.get_runtime_context()
    first = Beat(uuid.uuid4().hex[:8], context.get_node_id(), context.get_placement_group_id())
    gang = assignment.workload.job.train.zero > 0
    heartbeat = Heartbeat(_numbered(first) if gang else first, _Line(assignment.coordinator).send, _end_the_process)
    _Running.heartbeat = heartbeat
    with reporting_failure(heartbeat):
        # Only an actor's main thread may set a signal handler, and that is not this one.
        context.current_actor.__ray_call__.remote(_leave_on_sigterm)
        assignment.surroundings.adopt()
        (_serve_gang if gang else _serve_replica)(assignment.workload, heartbeat)


@contextmanager
def reporting_failure(heartbeat: Heartbeat) -> Iterator[None]:
    """The coordinator hears of an exception before Ray Train does, and decides whether the run goes on."""
    try:
        yield
    except Exception as error:
        with heartbeat.changing(urgent=True) as seat:
            seat.set(failure=Failure(type(error).__name__, str(error), seat.now.step, traceback.format_exc()))
        heartbeat.wait_until(lambda seat: seat.directive.release, _LAST_WORD_SECONDS)
        raise
    finally:
        heartbeat.close()


def _serve_replica(workload: Workload, heartbeat: Heartbeat) -> None:
    from raytrain.cluster.member import Member
    from raytrain.training.loop import Trainer

    if folder := os.environ.get(DRILL_FOLDER):
        from raytrain.cluster.sabotage import obey_the_drill

        obey_the_drill(Path(folder))
    trainer = Trainer(workload, worker_device(workload.job.cluster))
    trainer.warm_up()
    job = workload.job
    Member(trainer, heartbeat, ray.util.get_node_ip_address(), job.cluster.backend, bool(job.train.compile)).serve()


def _serve_gang(workload: Workload, heartbeat: Heartbeat) -> None:
    from ray.train.collective import broadcast_from_rank_zero

    from raytrain.cluster.gang_member import GangMember, join_gang
    from raytrain.cluster.meeting import MeetingPoint

    context, meeting = ray.train.get_context(), MeetingPoint(ray.util.get_node_ip_address())
    address = broadcast_from_rank_zero(meeting.address)
    store = join_gang(workload.job.cluster.backend, address, context.get_world_rank(), context.get_world_size())
    GangMember(heartbeat, worker_device(workload.job.cluster), store).serve(workload)


def _end_the_process() -> None:
    """Nothing gentler can stop a thread that is hung. Ray Train then starts a new worker."""
    print("The coordinator has given this worker up. Its threads were here:", file=sys.stderr, flush=True)
    faulthandler.dump_traceback(2)
    os._exit(1)


def _numbered(first: Beat) -> Beat:
    from ray.train.collective import broadcast_from_rank_zero

    generation = broadcast_from_rank_zero(time.time_ns() // 1_000_000)
    size = ray.train.get_context().get_world_size()
    return Beat(first.member, first.node, first.replica, view=generation, size=size)


class _Running:
    heartbeat: Heartbeat


def _leave_on_sigterm(_actor: Any) -> None:
    def leave(*_: object) -> None:
        with _Running.heartbeat.changing(urgent=True) as seat:
            seat.set(leaving=True)

    signal.signal(signal.SIGTERM, leave)


class _Line:
    """One beat at a time, so that none pile up behind a cut."""

    def __init__(self, coordinator: Any) -> None:
        self._coordinator = coordinator
        self._unanswered: Any = None

    def send(self, beat: Beat) -> Directive | None:
        stale = self._unanswered is not None
        call, self._unanswered = self._unanswered or self._coordinator.beat.remote(beat), None
        try:
            directive: Directive = ray.get(call, timeout=_ANSWER_SECONDS)
        except ray.exceptions.GetTimeoutError:
            self._unanswered = call
            return None
        except ray.exceptions.RayActorError:  # it is being restarted
            return None
        return self.send(beat) if stale else directive
