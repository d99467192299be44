"""The coordinator's state machine for a ZeRO run, whose workers start, fail and restart together.

Ray Train decides who is in a gang. What is left to do here is to pass rank 0's reports on, to end a gang at a step
boundary when a worker has notice, and to tell a real error from the one that every rank raises when a peer dies.
"""

from raytrain.distributed.commit_log import CommitLog
from raytrain.distributed.failure_detector import UNHURRIED_SECONDS
from raytrain.distributed.messages import Heartbeat, HeartbeatReply, PollReply, PollRequest, RunState
from raytrain.distributed.retry_policy import RetryPolicy
from raytrain.runs.events import Event, GroupRestarted, WorkerEvent, WorkerFailed, WorkerHung, WorkerLeft, WorkerLost

SILENCE_SECONDS = 30.0
HUNG_SECONDS = 120.0
"""The least time for which no worker must have finished a pass for the gang to count as hung."""
_ALIVE_AFTER_SECONDS = 1.0


class GangMembership:
    """A beat's `view` is the gang's generation, which grows with each restart."""

    def __init__(self, least: int, now: float) -> None:
        self._least, self._now = least, now
        self._generation = 0
        self._beats: dict[str, tuple[Heartbeat, float]] = {}
        self._failed_at: float | None = None
        self._over, self._patience = False, 1.0
        self._hung: set[str] = set()
        self._poll = PollRequest()
        self._events: list[Event] = []
        self._ledger, self._faults = CommitLog(), RetryPolicy()

    def hear(self, beat: Heartbeat, now: float) -> None:
        if beat.view > self._generation:
            self._end(GroupRestarted if beat.size > len(self._beats) else WorkerLost)
            self._generation, self._beats, self._failed_at, self._over = beat.view, {}, None, False
        if beat.view < self._generation or self._over:
            return
        if beat.member not in self._beats:
            self._faults.arrived(beat.member, beat.node)
        self._beats[beat.member] = (beat, now)
        self._ledger.receive(beat.reports)
        self._ledger.offer(beat.drafts)
        self._ledger.commit(beat.stamp, beat.step)
        self._faults.reached(beat.step)
        if beat.failure and self._failed_at is None:
            self._failed_at = now

    def tick(self, now: float) -> None:
        self._now = now
        beats = [beat for beat, _ in self._beats.values()]
        if self._over or not beats:
            return
        quietest = min(heard for _, heard in self._beats.values())
        if self._failed_at is not None and quietest > self._failed_at + _ALIVE_AFTER_SECONDS:  # so nobody died
            self._faults.raised(next(beat.failure for beat in beats if beat.failure))
            self._end(WorkerFailed)
        elif all(beat.saved for beat in beats) and self._ledger.empty:
            self._end(None if self._poll.stopping else WorkerLeft)
        elif now - quietest > SILENCE_SECONDS:
            self._end(WorkerLost)
        elif self._is_hung(beats):
            self._hung.update(self._beats)
            self._patience *= 2  # it may be the job that is so slow
            self._end(WorkerHung)

    def _is_hung(self, beats: list[Heartbeat]) -> bool:
        """DeepSpeed's collectives are inside the passes, so those who wait look just like the one that hangs."""
        longest = max((seconds for beat in beats for seconds in beat.longest_passes.values()), default=0.0)
        limit = max(HUNG_SECONDS, 10 * longest)
        if any(beat.activity == "storage" or beat.activity not in beat.longest_passes for beat in beats):
            limit = max(limit, UNHURRIED_SECONDS)
        return all(beat.phase == "working" and beat.computing > limit * self._patience for beat in beats)

    def poll(self, poll: PollRequest) -> PollReply:
        self._poll = poll
        reports, drafts = self._ledger.take(poll)
        events, self._events = self._events, []
        beats = [] if self._over else [beat for beat, _ in self._beats.values()]
        working = sum(beat.phase == "working" and not beat.failure for beat in beats)
        state: RunState = "training" if working else "waiting" if self._generation and not beats else "starting"
        if poll.stopping:
            state = "stopping" if working else "stopped"
        evaluating = any(beat.activity == "evaluation" for beat in beats)
        return PollReply(
            reports, events, drafts, state, working, len(beats), self._faults.verdict, evaluating=evaluating
        )

    def direct(self, name: str) -> HeartbeatReply:
        if self._over or name not in self._beats:
            return HeartbeatReply(release=True, kill=name in self._hung)
        beats = (beat for beat, _ in self._beats.values())
        ending = self._poll.stopping or any(beat.leaving or beat.node in self._poll.draining for beat in beats)
        return HeartbeatReply(end="boundary" if ending else "", taken=self._ledger.taken, interval=0.25)

    def _end(self, event: type[WorkerEvent] | None) -> None:
        if self._over or not self._beats:
            return
        self._over = True
        if event in (WorkerLost, WorkerHung):
            for beat, _ in self._beats.values():
                self._faults.vanished(beat.member, beat.node, hung=event is WorkerHung)
        if event:
            self._events.append(event(workers=len(self._beats)))
