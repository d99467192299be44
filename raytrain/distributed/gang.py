"""The coordinator's state machine for a *gang*: workers that start, fail and restart together, as under ZeRO.

Ray Train decides who is in a gang. This state machine passes rank 0's reports on, ends a gang at a step boundary when a
worker has had notice, and tells a real error from the one that every rank raises when a peer dies.
"""

from raytrain.distributed.commit_log import CommitLog
from raytrain.distributed.failure_detector import LONG_HUNG_SECONDS
from raytrain.distributed.messages import Heartbeat, HeartbeatReply, PollReply, PollRequest, RunState
from raytrain.distributed.protocols import StateMachine
from raytrain.distributed.retry_policy import RetryPolicy
from raytrain.runs.events import Event, GroupRestarted, WorkerEvent, WorkerFailed, WorkerHung, WorkerLeft, WorkerLost

SILENCE_SECONDS = 30.0
HUNG_SECONDS = 120.0
"""A gang counts as hung only if no worker has finished a pass for at least this long."""
_ALIVE_AFTER_SECONDS = 1.0
"""If every worker is heard from this long after an error, the error was not caused by a death."""


class GangMembership(StateMachine):
    """The state machine that follows the newest gang. Each restart makes a gang with a higher generation."""

    def __init__(self) -> None:
        self._generation = 0
        self._heartbeats: dict[str, Heartbeat] = {}
        self._heard_at: dict[str, float] = {}
        self._failed_at: float | None = None
        self._ended = False
        self._leniency = 1.0
        self._hung: set[str] = set()
        self._last_poll = PollRequest()
        self._events: list[Event] = []
        self._commit_log = CommitLog()
        self._retry_policy = RetryPolicy()

    def on_heartbeat(self, heartbeat: Heartbeat, now: float) -> None:
        if heartbeat.generation > self._generation:
            self._end_gang(GroupRestarted if heartbeat.gang_size > len(self._heartbeats) else WorkerLost)
            self._begin_gang(heartbeat.generation)
        if heartbeat.generation < self._generation or self._ended:
            return
        if heartbeat.member not in self._heartbeats:
            self._retry_policy.on_worker_started(heartbeat.member, heartbeat.node)
        self._heartbeats[heartbeat.member] = heartbeat
        self._heard_at[heartbeat.member] = now
        self._commit_log.add_reports(heartbeat.reports)
        self._commit_log.add_checkpoints(heartbeat.checkpoints)
        self._commit_log.commit(heartbeat.version, heartbeat.step)
        self._retry_policy.on_progress(heartbeat.step)
        if heartbeat.failure and self._failed_at is None:
            self._failed_at = now

    def reply_for(self, name: str) -> HeartbeatReply:
        if self._ended or name not in self._heartbeats:
            return HeartbeatReply(release=True, kill=name in self._hung)
        draining = self._last_poll.draining
        has_notice = any(heartbeat.leaving or heartbeat.node in draining for heartbeat in self._heartbeats.values())
        ending = self._last_poll.stopping or has_notice
        return HeartbeatReply(end="boundary" if ending else "", recorded=self._commit_log.recorded, interval=0.25)

    def poll(self, request: PollRequest) -> PollReply:
        self._last_poll = request
        reports, checkpoints = self._commit_log.take(request)
        events = self._events
        self._events = []
        heartbeats = [] if self._ended else list(self._heartbeats.values())
        working = sum(heartbeat.phase == "working" and not heartbeat.failure for heartbeat in heartbeats)
        state: RunState
        if request.stopping:
            state = "stopping" if working else "stopped"
        elif working:
            state = "training"
        elif self._generation and not heartbeats:
            state = "waiting"
        else:
            state = "starting"
        return PollReply(
            reports=reports,
            events=events,
            checkpoints=checkpoints,
            state=state,
            workers=working,
            placed=len(heartbeats),
            failure=self._retry_policy.fatal,
            evaluating=any(heartbeat.activity == "evaluation" for heartbeat in heartbeats),
        )

    def tick(self, now: float) -> None:
        heartbeats = list(self._heartbeats.values())
        if self._ended or not heartbeats:
            return
        all_heard_at = min(self._heard_at.values())
        if self._failed_at is not None and all_heard_at > self._failed_at + _ALIVE_AFTER_SECONDS:
            self._retry_policy.on_error(next(heartbeat.failure for heartbeat in heartbeats if heartbeat.failure))
            self._end_gang(WorkerFailed)
        elif all(heartbeat.saved for heartbeat in heartbeats) and self._commit_log.is_drained:
            self._end_gang(None if self._last_poll.stopping else WorkerLeft)
        elif now - all_heard_at > SILENCE_SECONDS:
            self._end_gang(WorkerLost)
        elif self._is_hung(heartbeats):
            self._hung.update(self._heartbeats)
            self._leniency *= 2  # it may be the job that is so slow
            self._end_gang(WorkerHung)

    def _is_hung(self, heartbeats: list[Heartbeat]) -> bool:
        """DeepSpeed's collectives are inside the passes, so the workers that wait look just like the one that hangs."""
        longest = max((seconds for each in heartbeats for seconds in each.longest_passes.values()), default=0.0)
        limit = max(HUNG_SECONDS, 10 * longest)
        if any(each.activity == "storage" or each.activity not in each.longest_passes for each in heartbeats):
            limit = max(limit, LONG_HUNG_SECONDS)
        return all(each.phase == "working" and each.computing > limit * self._leniency for each in heartbeats)

    def _begin_gang(self, generation: int) -> None:
        self._generation = generation
        self._heartbeats = {}
        self._heard_at = {}
        self._failed_at = None
        self._ended = False

    def _end_gang(self, event: type[WorkerEvent] | None) -> None:
        if self._ended or not self._heartbeats:
            return
        self._ended = True
        if event in (WorkerLost, WorkerHung):
            for heartbeat in self._heartbeats.values():
                self._retry_policy.on_worker_lost(heartbeat.member, heartbeat.node, hung=event is WorkerHung)
        if event:
            self._events.append(event(workers=len(self._heartbeats)))
