"""The driver's part in a run on Ray: it hears what was committed, and writes it down."""

import functools
import random
import time
from collections.abc import Callable

from raytrain import errors
from raytrain.cluster.actor_pool import map_on_actors
from raytrain.cluster.worker_env import WorkerEnv, leave_marker
from raytrain.cluster.worker_group import WorkerGroup
from raytrain.distributed.health_warnings import HealthWarnings, StallDetector
from raytrain.distributed.messages import NO_STATE, Failure, PollReply, PollRequest
from raytrain.distributed.retry_policy import EXPLAINED
from raytrain.runs.layout import DRAFTS
from raytrain.runs.writer import RunWriter
from raytrain.training.distill import label_texts
from raytrain.training.run_spec import RunSpec

_DRAIN_POLL_SECONDS = 0.5
_STARVED_SECONDS = (10, 25)
"""How long a run holds too few slots before it gives them to another. Random, so that two runs do not both give."""
_STARTING_SECONDS = 45


def drive(run_spec: RunSpec, run_writer: RunWriter, stopping: Callable[[], bool]) -> None:
    """Train until the journal has the finished model, or save and raise `Stopped`."""
    job, marker = run_spec.job, leave_marker(run_spec.run / DRAFTS)
    worker_env = WorkerEnv.reaching(str(marker), job.has_users_code or bool(job.distill), marker)
    label_texts(run_spec, run_writer, stopping, functools.partial(map_on_actors, job.cluster, worker_env))
    while not stopping():
        with WorkerGroup(run_spec, worker_env) as worker_group:
            follow(worker_group, job.cluster.workers[0], run_writer, stopping)
        if run_writer.finished:
            return
        until = time.monotonic() + random.uniform(*_STARVED_SECONDS)
        while time.monotonic() < until and not stopping():
            run_writer.update("waiting", 0, "gave its slots to another run that also had too few")
            time.sleep(PollReply.interval)
    raise errors.Stopped("Stopped.")


def follow(worker_group: WorkerGroup, least: int, run_writer: RunWriter, stopping: Callable[[], bool]) -> None:
    """Until the run is finished, or has saved and let its workers go."""
    taken, draining, giving_way, pause = NO_STATE, frozenset[str](), False, PollReply.interval
    began = drains_seen = time.monotonic()
    give_way_at = began + random.uniform(*_STARVED_SECONDS)
    avoided, stall, warnings = frozenset[str](), StallDetector(began), HealthWarnings(run_writer.callback.warn)
    while not run_writer.finished:
        time.sleep(pause)
        now = time.monotonic()
        if now - drains_seen > _DRAIN_POLL_SECONDS:
            draining, drains_seen = worker_group.draining_nodes(), now
        status = run_writer.status
        news = worker_group.poll(
            PollRequest(taken, status.checkpoint_step, stopping() or giving_way, draining, status.step)
        )
        if news is None:
            continue
        pause = news.interval
        for event in news.events:
            run_writer.record(event)
            warnings.about(event, now)
        if news.avoided != avoided:
            worker_group.avoid(avoided := news.avoided)
        for taken, line in news.reports:  # noqa: B007 - the next poll sends the last stamp
            run_writer.record(line)
        for draft in news.drafts:
            run_writer.publish(draft)
        if news.failure and not run_writer.finished:
            raise _as_error(news.failure)
        if news.state == "stopped":
            return
        stalled = stall.describe(run_writer.status.step, news, now)
        run_writer.update(*_describe(news, least, stalled, slow=now - began > _STARTING_SECONDS))
        if not 0 < news.placed < least or now > give_way_at:
            giving_way |= 0 < news.placed < least and worker_group.another_run_is_starved()
            give_way_at = now + random.uniform(*_STARVED_SECONDS)


def _describe(news: PollReply, least: int, stalled: str, slow: bool) -> tuple[str, int, str]:
    if news.state == "waiting" or (news.state == "starting" and slow and news.placed < least):
        return "waiting", news.workers, news.message or f"need {least}, have {news.placed}"
    return news.state, news.workers, stalled or news.message


def _as_error(failure: Failure) -> errors.RaytrainError:
    if failure.kind in EXPLAINED:
        error: errors.RaytrainError = getattr(errors, failure.kind)(failure.message)
        return error
    return errors.TrainingError(
        f"The same error came twice after step {failure.step}: {failure.kind}: {failure.message}\n\n"
        f"{failure.traceback.rstrip()}"
    )
