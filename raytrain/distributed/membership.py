"""Who is in the group: a state machine with no clock, thread or socket of its own.

Workers train in numbered *views*. A view needs nothing from here while it lasts; it ends at a step boundary when
someone is to join or leave, and at once when someone is lost. The next one starts from the latest state that any live
worker holds. So a step whose exchange succeeded on one survivor is adopted by all, and one that succeeded on none is
done again by all. Everything here is rebuilt from beats, so losing it costs one change of view.
"""

import dataclasses
from dataclasses import dataclass
from typing import Literal

from raytrain.distributed.commit_log import CommitLog
from raytrain.distributed.connectivity import CURE, Connectivity
from raytrain.distributed.failure_detector import CONNECTING_SECONDS, FailureDetector
from raytrain.distributed.messages import (
    NO_STATE,
    Divergence,
    Failure,
    Heartbeat,
    HeartbeatReply,
    PollReply,
    PollRequest,
    RunState,
    StateVersion,
    View,
)
from raytrain.distributed.retry_policy import BadNodes, RetryPolicy
from raytrain.runs import events

SETTLE_SECONDS = 1.0
"""After a start or restart, to hear from everyone who is there."""
PATIENCE_SECONDS = 10.0
"""For a silent worker with the only state to come back, and at a cold start for those still loading."""
PARDON_SECONDS = 30.0
"""With no worker at all, until the nodes that were avoided are tried again."""


@dataclass
class _Member:
    beat: Heartbeat
    heard: float
    announced: StateVersion | None = None
    """What it held when its joining was last announced, so that each try is not."""
    evicted: bool = False
    """Another worker of its replica has to go, and Ray Train restarts a replica as a whole."""


class Membership:
    def __init__(self, least: int, most: int, now: float, first_generation: int) -> None:
        """`first_generation` must exceed that of any earlier view of this run."""
        self._least, self._most, self._generation = least, most, first_generation
        self._members: dict[str, _Member] = {}  # in order of arrival
        self._given_up: set[str] = set()
        self._released: set[str] = set()
        self._expelled: dict[str, tuple[str, bool]] = {}  # each one's replica, and whether it must be killed
        self._distrusted = 0  # no state of this generation, or of an earlier one, may be used
        self._leaving: set[str] = set()  # replicas
        self._draining: frozenset[str] = frozenset()  # nodes
        self._stopping = self._driver_heard = self._driver_is_current = self._has_trained = False
        self._view: View | None = None
        self._end: Literal["", "boundary", "now"] = ""
        self._started = self._now = self._ended = self._last_heard = now
        self._state_lost: float | None = None
        self._first_ready: float | None = None
        self._has_stepped = False
        self._events: list[events.Event] = []
        self._ledger, self._faults, self._liveness = CommitLog(), RetryPolicy(), FailureDetector(lone=most == 1)
        self._connectivity, self._bad_nodes = Connectivity(least, first_generation), BadNodes()

    # Inputs

    def hear(self, beat: Heartbeat, now: float) -> None:
        name = beat.member
        if name in self._released:
            return
        if name in self._given_up:
            self._given_up.remove(name)
            self._liveness.mistaken()
        elif name not in self._members:
            self._faults.arrived(name, beat.node)
        member = self._members.setdefault(name, _Member(beat, now))
        member.beat, member.heard, self._last_heard = beat, now, now
        if beat.leaving:
            self._leaving.add(beat.replica)
        if self._view and beat.view == beat.stamp[0] == self._view.generation:
            self._ledger.receive(beat.reports)
            self._ledger.offer(beat.drafts)
            if beat.divergence:  # it was found in a collective, so every member had come this far
                self._ledger.commit(beat.stamp, beat.step)
        if beat.divergence:
            self._diverged(beat.divergence)
        if name in self._members and beat.failure:
            self._failed(member, beat.failure)
        elif name in self._members and 0 < beat.stamp[0] <= self._distrusted:
            self._expel(name, kill=True)

    def poll(self, poll: PollRequest) -> PollReply:
        """The driver's side. It has dealt with everything from its last poll before it polls again."""
        self._stopping, self._draining, self._driver_heard = poll.stopping, poll.draining, True
        reports, drafts = self._ledger.take(poll)
        self._driver_is_current = not reports and not drafts
        happened, self._events = self._events, []
        staying = [member for member in self._members.values() if self._stays(member)]
        state: RunState
        if self._view and not self._view.hold:
            state, workers = "training", len(self._view.members)
        else:
            workers = sum(member.beat.phase != "loading" for member in staying)
            state = "waiting" if len(staying) < self._least and (self._has_trained or workers) else "starting"
        message = self._connection_trouble()
        if self._connectivity.failing:
            state = "waiting"
        if poll.stopping:
            state = "stopping" if self._view or self._holders() else "stopped"
        evaluating = any(member.beat.activity == "evaluation" for member in staying)
        return PollReply(
            *(reports, happened, drafts, state, workers, len(staying), self._faults.verdict, self._liveness.interval),
            message=message,
            evaluating=evaluating,
            avoided=self._bad_nodes.avoided(self._now),
        )

    def direct(self, name: str) -> HeartbeatReply:
        if name in self._released:
            replica, kill = self._expelled.get(name, (None, False))
            if any(member.evicted and member.beat.replica == replica for member in self._members.values()):
                return HeartbeatReply()  # its end would be theirs, and they may have to save first
            return HeartbeatReply(release=True, kill=kill)
        view = self._view if self._view and name in self._view.members else None
        ledger, leave = self._ledger, not self._stays(self._members[name])
        stamps = ledger.received, ledger.taken
        return HeartbeatReply(view, self._end, leave, False, False, *stamps, ledger.saved_step, self._liveness.interval)

    def tick(self, now: float) -> None:
        elapsed, self._now = now - self._now, now
        self._liveness.elapse(elapsed)
        self._liveness.members = len(self._members)
        if elapsed > 2 * self._liveness.interval:  # it was this side that was not listening
            for member in self._members.values():
                member.heard = min(member.heard + elapsed, now)
        if self._view:
            self._commit(self._view)
        self._give_up_on_the_silent()
        self._give_up_on_the_hung()
        if now - self._last_heard > PARDON_SECONDS:
            self._bad_nodes.pardon()
        if self._view:
            self._watch(self._view)
        if not self._view and not self._faults.verdict:
            self._form()

    # A view's life

    def _commit(self, view: View) -> None:
        beats = [self._members[name].beat for name in view.members if name in self._members]
        if len(beats) < len(view.members):
            return
        self._liveness.step_seconds = max(beat.step_seconds for beat in beats) or self._liveness.step_seconds
        last = min(beats, key=lambda beat: beat.stamp)
        if last.stamp[0] == view.generation:
            if last.stamp[1] and last.stamp > self._ledger.committed:
                self._connectivity.made_a_step(view.members, self._now)
                self._has_stepped = True
            self._ledger.commit(last.stamp, last.step)
            self._faults.reached(last.step)
            self._state_lost = None

    def _give_up_on_the_silent(self) -> None:
        inside = self._view.members if self._view else ()
        broke = any(self._has_ended(name) and self._members[name].beat.broke for name in inside)
        for name, member in list(self._members.items()):
            if member.beat.phase == "loading":
                limit = self._liveness.loading_silence
            else:
                limit = self._liveness.silence(corroborated=broke and name in inside)
            if self._now - member.heard > limit:
                self._given_up.add(name)
                self._faults.vanished(name, member.beat.node)
                if member.beat.stamp != NO_STATE:
                    self._state_lost = self._now
                self._remove(name, events.WorkerLost() if name in inside else None)
                if member.beat.phase == "loading":
                    self._strike(member.beat.node, "its workers keep dying while they load")

    def _give_up_on_the_hung(self) -> None:
        inside = self._view.members if self._view else ()
        beats = [member.beat for member in self._members.values()]
        for beat in beats:
            if beat.phase == "working" and self._liveness.is_hung(beat, beats, left_behind=beat.member not in inside):
                self._faults.vanished(beat.member, beat.node, hung=True)
                self._expel(beat.member, events.WorkerHung(seconds=round(beat.computing)), kill=True)
                self._strike(beat.node, "its workers keep hanging")

    def _watch(self, view: View) -> None:
        present = [self._members[name] for name in view.members if name in self._members]
        ended = [member for member in present if self._has_ended(member.beat.member)]
        limit = CONNECTING_SECONDS if any(member.beat.connecting for member in present) else self._liveness.stuck
        stuck = present and min(member.beat.waiting for member in present) > limit
        if self._end != "now" and (len(present) < len(view.members) or stuck or any(m.beat.broke for m in ended)):
            self._end, self._ended = "now", self._now
            if stuck and self._connectivity.failures:
                self._liveness.mistaken()  # the link may only be slow
        elif not self._end and not view.hold:
            room = len(view.members) < self._most
            joining = room and any(member.beat.member not in view.members for member in self._candidates())
            if ended or joining or not all(map(self._stays, present)):
                self._end = "boundary"
        if len(ended) == len(present) or (self._end == "now" and self._now - self._ended > self._liveness.stuck):
            if self._end == "now" and len(ended) == len(view.members) and all(map(self._stays, present)):
                self._failed_with_all_alive(present)
            self._view, self._end = None, ""
            self._ledger.forget_uncommitted()
        else:
            for name, member in list(self._members.items()):
                if name not in view.members and not self._stays(member):
                    self._release(name)

    def _failed_with_all_alive(self, present: list[_Member]) -> None:
        connectivity = self._connectivity
        ready, holders = ([each.beat.member for each in members] for members in (self._ready(), self._holders()))
        connectivity.failed([each.beat.reason for each in present], ready, holders, self._now)
        if connectivity.failures == 2:
            self._events.append(events.CannotConnect(workers=len(present), reason=connectivity.reason))
        if connectivity.is_hopeless(len(ready)) and not self._has_stepped:  # later, it may be a cut that will heal
            message = f"The workers cannot connect to each other: {connectivity.reason}\n{CURE}"
            self._faults.verdict = self._faults.verdict or Failure("TrainingError", message, self._ledger.step)

    def _connection_trouble(self) -> str:
        connectivity = self._connectivity
        if connectivity.failing:
            return f"the workers cannot connect to each other: {connectivity.reason}"
        if left_out := connectivity.left_out(self._now) & self._members.keys():
            return f"{len(left_out)} more cannot connect"
        return ""

    # Workers that fail

    def _failed(self, member: _Member, failure: Failure) -> None:
        beat, error = member.beat, f"{failure.kind}: {failure.message}"
        others = [each.beat for each in self._members.values() if each.beat.replica != beat.replica]
        others_hold = any(other.stamp != NO_STATE for other in others)
        if beat.phase == "loading" or (beat.stamp == NO_STATE and others_hold):
            loaded = any(other.phase != "loading" for other in others)
            self._faults.failed_to_join(failure, others_loaded=loaded, others_loading=bool(others))
            self._expel(beat.member, events.WorkerDropped(error=error))
            self._strike(beat.node, "a worker could not join there", at_once=True)
        else:
            self._faults.raised(failure)
            self._expel(beat.member, events.WorkerFailed(error=error))
            self._strike(beat.node, "its workers keep raising errors")

    def _diverged(self, found: Divergence) -> None:
        """Every member of that view says the same, and the first to be heard is acted on."""
        suspects = [self._members[name].beat for name in found.suspects if name in self._members]
        if found.generation <= self._distrusted or not (suspects or found.go_back):
            return
        took_part = [each.beat for each in self._members.values() if each.beat.view == found.generation]
        nodes = sorted({beat.node[:12] for beat in suspects or took_part})
        self._events.append(
            events.WorkersDiverged(
                step=self._ledger.step, cause=found.cause, nodes=nodes, outvoted=bool(suspects), went_back=found.go_back
            )
        )
        for beat in suspects:
            self._expel(beat.member, kill=True)
            audit = found.cause == "audit"
            self._strike(beat.node, "it computes wrongly" if audit else "weights keep going wrong there", at_once=audit)
        if found.go_back:
            self._distrusted = self._generation
            self._faults.went_back(self._ledger.saved_step, nodes)
            for name, member in list(self._members.items()):
                if member.beat.stamp != NO_STATE or member.beat.phase == "working":
                    self._expel(name, kill=True)

    def _expel(self, name: str, event: events.WorkerEvent | None = None, kill: bool = False) -> None:
        replica = self._members[name].beat.replica
        self._expelled[name] = replica, kill
        self._release(name, event)
        for member in self._members.values():
            member.evicted |= member.beat.replica == replica

    def _strike(self, node: str, reason: str, at_once: bool = False) -> None:
        """A node is avoided only while the run has workers elsewhere and none there: it may be the only one."""
        elsewhere = [member.beat.node != node for member in self._members.values() if not member.evicted]
        if elsewhere and all(elsewhere) and self._bad_nodes.strike(node, self._now, at_once):
            self._events.append(events.NodeAvoided(node=node[:12], reason=reason))

    # Forming a view

    def _form(self) -> None:
        if not self._driver_heard or self._now - self._started < SETTLE_SECONDS:
            return
        if self._now < self._connectivity.retry_at and not self._stopping:
            return
        working = any(member.beat.phase == "working" for member in self._members.values())
        if working and self._now - self._ended < self._liveness.stuck:
            return  # it is about to notice that its view is over, and may hold the latest state
        holders, candidates = self._holders(), self._candidates()
        held = {member.beat.member for member in holders}
        candidates.sort(key=lambda member: (member.beat.member in held, member.beat.stamp), reverse=True)
        chosen = candidates[: self._most]
        if holders and len(chosen) >= self._least and chosen[0].beat.member in held:
            self._open(chosen)
        elif holders and not any(member.beat.saved for member in holders):
            self._open([holders[0], *(member for member in chosen if member is not holders[0])], hold=True)
        elif holders and len(chosen) >= self._least and self._stays(holders[0]):  # it had been benched
            self._open([holders[0], *chosen[: self._most - 1]])
        elif not holders and len(chosen) >= self._least and self._may_restore(len(chosen)):
            if chosen[0].beat.step > self._ledger.step:  # it slept through a fall back, and cannot undo its steps
                self._release(chosen[0].beat.member)
            else:
                self._open(chosen, restore=True)
        for name, member in list(self._members.items()):
            if not self._stays(member) and not (self._view and name in self._view.members):
                on_notice = name in held and not (self._stopping or member.evicted)
                self._release(name, events.WorkerLeft() if on_notice else None)

    def _may_restore(self, count: int) -> bool:
        self._ledger.abandon_later_drafts()
        self._first_ready = self._first_ready or self._now
        loading = count < self._most and any(member.beat.phase == "loading" for member in self._members.values())
        since = self._state_lost or (self._first_ready if loading else None)
        patient = since is not None and self._now - since < PATIENCE_SECONDS
        return not patient and self._ledger.empty and self._driver_is_current  # the last save must be published

    def _open(self, members: list[_Member], hold: bool = False, restore: bool = False) -> None:
        self._generation += 1
        first = members[0].beat
        names = tuple(member.beat.member for member in members)
        behind = tuple(m.beat.member for m in members[1:] if restore or m.beat.stamp != first.stamp)
        self._view = View(self._generation, names, first.address, restore, behind, hold)
        self._has_trained = True
        for member in members:
            if (member.beat.stamp[0] < first.stamp[0] or restore) and member.announced != member.beat.stamp:
                member.announced = member.beat.stamp
                self._note(events.WorkerJoined(workers=len(members), founding=restore), member)

    # Questions about members

    def _has_ended(self, name: str) -> bool:
        member, view = self._members.get(name), self._view
        return bool(member and view and member.beat.view == view.generation and member.beat.phase == "ready")

    def _stays(self, member: _Member) -> bool:
        told_to_go = member.evicted or member.beat.replica in self._leaving or member.beat.node in self._draining
        return not (self._stopping or told_to_go)

    def _ready(self) -> list[_Member]:
        return [member for member in self._members.values() if member.beat.phase == "ready" and self._stays(member)]

    def _candidates(self) -> list[_Member]:
        left_out = self._connectivity.left_out(self._now)
        return [member for member in self._ready() if member.beat.member not in left_out]

    def _holders(self) -> list[_Member]:
        """Those between views who hold the latest state, unless even that is older than what was committed."""
        ready = [member for member in self._members.values() if member.beat.phase == "ready"]
        latest = max((member.beat.stamp for member in ready), default=NO_STATE)
        if latest == NO_STATE or latest < self._ledger.committed:
            return []
        return sorted((member for member in ready if member.beat.stamp == latest), key=self._stays, reverse=True)

    def _release(self, name: str, event: events.WorkerEvent | None = None) -> None:
        self._released.add(name)
        self._remove(name, event)

    def _remove(self, name: str, event: events.WorkerEvent | None) -> None:
        member = self._members.pop(name)
        if event:
            self._note(event, member)

    def _note(self, event: events.WorkerEvent, member: _Member) -> None:
        self._events.append(dataclasses.replace(event, worker=member.beat.member, node=member.beat.node[:12]))
