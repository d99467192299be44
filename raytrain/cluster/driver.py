"""The driver's part in a run on Ray: it hears what was committed, and writes it down."""

import functools
import random
import time
from collections.abc import Callable

from raytrain import errors
from raytrain.cluster.crew import Crew
from raytrain.cluster.faults import EXPLAINED
from raytrain.cluster.messages import NO_STATE, Failure, News, Poll
from raytrain.cluster.sharing import Surroundings, leave_marker
from raytrain.cluster.spreading import spread
from raytrain.cluster.troubles import Stall, Warnings
from raytrain.config.job import is_users_own
from raytrain.storage.layout import DRAFTS
from raytrain.training.journal import Journal
from raytrain.training.teaching import label_texts
from raytrain.training.workload import Workload

_DRAIN_POLL_SECONDS = 0.5
_STARVED_SECONDS = (10, 25)
"""How long a run holds too few slots before it gives them to another. Random, so that two runs do not both give."""
_STARTING_SECONDS = 45


def drive(workload: Workload, journal: Journal, stopping: Callable[[], bool]) -> None:
    """Train until the journal has the finished model, or save and raise `Stopped`."""
    job, marker = workload.job, leave_marker(workload.run / DRAFTS)
    surroundings = Surroundings.reaching(str(marker), is_users_own(job.task) or bool(job.distill), marker)
    label_texts(workload, journal, stopping, functools.partial(spread, job.cluster, surroundings))
    while not stopping():
        with Crew(workload, surroundings) as crew:
            follow(crew, job.cluster.workers[0], journal, stopping)
        if journal.finished:
            return
        until = time.monotonic() + random.uniform(*_STARVED_SECONDS)
        while time.monotonic() < until and not stopping():
            journal.update("waiting", 0, "gave its slots to another run that also had too few")
            time.sleep(News.interval)
    raise errors.Stopped("Stopped.")


def follow(crew: Crew, least: int, journal: Journal, stopping: Callable[[], bool]) -> None:
    """Until the run is finished, or has saved and let its workers go."""
    taken, draining, giving_way, pause = NO_STATE, frozenset[str](), False, News.interval
    began = drains_seen = time.monotonic()
    give_way_at = began + random.uniform(*_STARVED_SECONDS)
    avoided, stall, warnings = frozenset[str](), Stall(began), Warnings(journal.watcher.warn)
    while not journal.finished:
        time.sleep(pause)
        now = time.monotonic()
        if now - drains_seen > _DRAIN_POLL_SECONDS:
            draining, drains_seen = crew.draining_nodes(), now
        status = journal.status
        news = crew.poll(Poll(taken, status.checkpoint_step, stopping() or giving_way, draining, status.step))
        if news is None:
            continue
        pause = news.interval
        for event in news.events:
            journal.record(event)
            warnings.about(event, now)
        if news.avoided != avoided:
            crew.avoid(avoided := news.avoided)
        for taken, line in news.reports:  # noqa: B007 - the next poll sends the last stamp
            journal.record(line)
        for draft in news.drafts:
            journal.publish(draft)
        if news.failure and not journal.finished:
            raise _as_error(news.failure)
        if news.state == "stopped":
            return
        stalled = stall.describe(journal.status.step, news, now)
        journal.update(*_describe(news, least, stalled, slow=now - began > _STARTING_SECONDS))
        if not 0 < news.placed < least or now > give_way_at:
            giving_way |= 0 < news.placed < least and crew.another_run_is_starved()
            give_way_at = now + random.uniform(*_STARVED_SECONDS)


def _describe(news: News, least: int, stalled: str, slow: bool) -> tuple[str, int, str]:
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
