"""The driver's part in a run on Ray: it polls the coordinator for what was committed, and records that."""

import functools
import random
import time
from collections.abc import Callable

from raytrain import errors
from raytrain.cluster.actor_pool import map_on_actors
from raytrain.cluster.grant import Grant, Need, current_grant
from raytrain.cluster.worker_env import WorkerEnv, leave_marker
from raytrain.cluster.worker_group import WorkerGroup
from raytrain.distributed.health_warnings import HealthWarnings, StallDetector
from raytrain.distributed.messages import NO_STATE, Failure, PollReply, PollRequest
from raytrain.distributed.retry_policy import FATAL_KINDS
from raytrain.runs.events import Granted
from raytrain.runs.layout import DRAFTS
from raytrain.runs.writer import RunWriter
from raytrain.training.distill import label_texts
from raytrain.training.run_spec import RunSpec

_DRAIN_POLL_SECONDS = 0.5
_STARVED_SECONDS = (10, 25)
"""How long a run holds too few slots before it gives them to another, and for how long it then stays away.

Each time is drawn from this range, so that two runs do not both give way.
"""
_STARTING_SECONDS = 45
"""How long a run with too few workers is shown as starting before it is shown as waiting."""


def drive(run_spec: RunSpec, run_writer: RunWriter, stopping: Callable[[], bool]) -> None:
    """Train on the cluster until the run is finished. If `stopping` becomes true first, save and raise `Stopped`."""
    job = run_spec.job
    share = _Share(current_grant(), Need.of(job), run_writer)
    marker = leave_marker(run_spec.run / DRAFTS)
    worker_env = WorkerEnv.capture(str(marker), job.has_users_code or bool(job.distill), marker)
    labellers = functools.partial(map_on_actors, job.cluster, worker_env, on_size=run_writer.hold)
    label_texts(run_spec, run_writer, stopping, labellers)
    while not stopping():
        workers = share.workers()
        if not workers:
            run_writer.update("paused", 0, share.grant.reason)
            time.sleep(PollReply.interval)
            continue
        with WorkerGroup(run_spec, worker_env, workers) as worker_group:
            gave_way = follow(worker_group, job.cluster.workers[0], run_writer, stopping, share)
        run_writer.hold(0)
        if run_writer.finished:
            return
        until = time.monotonic() + random.uniform(*_STARVED_SECONDS)
        while gave_way and time.monotonic() < until and not stopping():
            run_writer.update("waiting", 0, "gave its slots to another run that also had too few")
            time.sleep(PollReply.interval)
    raise errors.Stopped("Stopped.")


class _Share:
    """The workers that a run can use of its grant. Each change goes into the run's events."""

    def __init__(self, grant: Grant, need: Need, run_writer: RunWriter) -> None:
        grant.ask(need)
        self.grant = grant
        self._need = need
        self._run_writer = run_writer
        self._workers = need.most

    def workers(self) -> int:
        workers = self._need.within(self.grant.workers)
        if workers != self._workers:
            self._workers = workers
            self._run_writer.record(Granted(workers=workers, reason=self.grant.reason))
        return workers


def follow(
    worker_group: WorkerGroup,
    min_workers: int,
    run_writer: RunWriter,
    stopping: Callable[[], bool],
    share: _Share | None = None,
) -> bool:
    """Record what the workers commit, until the run is finished or has saved and let its workers go.

    Return whether it let them go for the sake of another run that also had too few.
    """
    began = time.monotonic()
    recorded = NO_STATE
    interval = PollReply.interval
    draining: frozenset[str] = frozenset()
    drains_read_at = began
    avoided: frozenset[str] = frozenset()
    giving_way = False
    regrouping = False
    granted = None
    vacate: frozenset[str] = frozenset()
    give_way_at = began + random.uniform(*_STARVED_SECONDS)
    stall_detector = StallDetector(began)
    warnings = HealthWarnings(run_writer.callback.warn)

    while not run_writer.finished:
        time.sleep(interval)
        now = time.monotonic()
        if now - drains_read_at > _DRAIN_POLL_SECONDS:
            draining = worker_group.draining_nodes()
            drains_read_at = now
        if share and share.grant.is_limited and not regrouping:
            granted = share.workers()
            vacate = share.grant.vacate
            if granted != worker_group.workers and not (granted and worker_group.resize(granted)):
                regrouping = True  # all the workers save and go
                granted = None
        status = run_writer.status
        ending = stopping() or giving_way or regrouping
        request = PollRequest(recorded, status.checkpoint_step, ending, draining | vacate, status.step, granted)
        reply = worker_group.poll(request)
        if reply is None:
            continue
        interval = reply.interval

        for event in reply.events:
            run_writer.record(event)
            warnings.on_event(event, now)
        if reply.avoided | vacate != avoided:
            avoided = reply.avoided | vacate
            worker_group.avoid(avoided)
        for report in reply.reports:
            run_writer.record(report.entry)
            recorded = report.version
        for checkpoint in reply.checkpoints:
            run_writer.publish(checkpoint)
        if reply.failure and not run_writer.finished:
            raise _as_error(reply.failure)
        if reply.state == "stopped":
            break

        run_writer.hold(reply.placed)
        stalled = stall_detector.describe(run_writer.status.step, reply, now)
        _show_status(run_writer, reply, min_workers, stalled, slow_start=now - began > _STARTING_SECONDS)
        holds_too_few = 0 < reply.placed < min_workers
        if not holds_too_few or now > give_way_at:
            if holds_too_few and worker_group.another_run_is_starved():
                giving_way = True
            give_way_at = now + random.uniform(*_STARVED_SECONDS)
    return giving_way


def _show_status(run_writer: RunWriter, reply: PollReply, min_workers: int, stalled: str, slow_start: bool) -> None:
    if reply.state == "waiting" or (reply.state == "starting" and slow_start and reply.placed < min_workers):
        run_writer.update("waiting", reply.workers, reply.message or f"need {min_workers}, have {reply.placed}")
    else:
        run_writer.update(reply.state, reply.workers, stalled or reply.message)


def _as_error(failure: Failure) -> errors.RaytrainError:
    if failure.kind in FATAL_KINDS:
        error: errors.RaytrainError = getattr(errors, failure.kind)(failure.message)
        return error
    return errors.TrainingError(
        f"The same error came twice after step {failure.step}: {failure.kind}: {failure.message}\n\n"
        f"{failure.traceback.rstrip()}"
    )
