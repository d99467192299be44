"""The coordinator's state machine for an elastic run, which decides who trains with whom.

It has no clock, thread or socket of its own. Workers send it heartbeats, the driver polls it, and `tick` makes the
decisions. `tests/rigs/simulation.py` runs it against simulated workers in simulated time.

**Views.** A view is a fixed list of workers with one process group. Its number is its *generation*. There is at most
one view at a time, and while it lasts its members train without waiting for the coordinator.

**Versions and commits.** Each member reports every step and event, and each report raises the `StateVersion` of the
member's state. A report is *committed* once the heartbeats of all members show that version or a later one. Only
committed reports reach the driver, so a worker that has been cut off cannot change the run's record.

**What ends a view.**

- It ends at a step boundary when a worker is waiting to join, a member must leave, or the run is stopping. The
  members agree on the step through their gradient exchange, so no work is lost.
- It ends at once when a member is silent, hung, has raised an error or has aborted a collective, or when all members
  are stuck waiting for each other. The others abort their collective, and keep the state of their last whole step.

**The next view** is formed when the members have left the last one. Its rank 0 is a *holder*, which is a worker with
the latest version, and the members that are behind copy its state. So a step whose exchange succeeded on one survivor
is adopted by all, and a step that succeeded on none is run again by all. There are two special cases:

- If there are too few workers to train, or every holder must leave, a *save-only* view writes a checkpoint.
- If no live worker holds the committed state, rank 0 *restores* the newest checkpoint. Only then are committed steps
  redone.

**How a worker goes.** One that is silent is *presumed dead*, and may rejoin if it is heard from again. One that is no
longer needed is *released*, and exits. One that has hung, failed or diverged is *expelled*. Ray Train restarts a
replica as a whole, so the rest of an expelled worker's replica is *evicted*: those workers leave in good order first.
If the run holds more workers than the queue grants it, whole replicas *yield*: they leave as if they had had notice.

A new instance learns what it needs from heartbeats and polls, so losing the coordinator costs one change of view.
"""

import dataclasses
from dataclasses import dataclass

from raytrain.distributed.commit_log import CommitLog
from raytrain.distributed.connectivity import CONNECTION_ADVICE, Connectivity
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
    ViewEnd,
)
from raytrain.distributed.protocols import StateMachine
from raytrain.distributed.retry_policy import BadNodes, RetryPolicy
from raytrain.runs import events

SETTLE_SECONDS = 1.0
"""How long a new coordinator waits to hear from every worker before it forms a view."""
RESTORE_DELAY_SECONDS = 10.0
"""How long a restore waits for a silent worker that held the state, or at a cold start for those still loading."""
RETRY_AVOIDED_SECONDS = 30.0
"""How long a run has no worker at all before it tries the avoided nodes again."""


@dataclass
class _Member:
    """A worker that is believed to be alive, whether or not it is in the current view."""

    heartbeat: Heartbeat
    heard_at: float
    announced: StateVersion | None = None
    """The version that it held at its last `joined` event, so that a repeated attempt to join makes no new event."""
    evicted: bool = False

    @property
    def name(self) -> str:
        return self.heartbeat.member


class Membership(StateMachine):
    """The state machine that puts workers into views."""

    def __init__(self, min_workers: int, max_workers: int, now: float, first_generation: int) -> None:
        """`first_generation` must exceed the generation of every earlier view of this run."""
        self._min_workers = min_workers
        self._max_workers = max_workers
        self._now = now
        self._started_at = now

        self._members: dict[str, _Member] = {}  # in order of arrival
        self._presumed_dead: set[str] = set()
        self._released: set[str] = set()
        self._expelled: dict[str, str] = {}  # the replica of each expelled worker
        self._to_kill: set[str] = set()
        self._leaving_replicas: set[str] = set()
        self._yielding_replicas: set[str] = set()
        self._last_heartbeat_at = now

        self._generation = first_generation
        self._distrusted_generation = 0  # no state of this generation, or of an earlier one, may be used
        self._view: View | None = None
        self._end: ViewEnd = ""
        self._aborted_at = now
        self._state_lost_at: float | None = None
        self._first_ready_at: float | None = None
        self._has_had_a_view = False
        self._has_stepped = False

        self._stopping = False
        self._draining_nodes: frozenset[str] = frozenset()
        self._driver_has_polled = False
        self._driver_is_current = False
        self._events: list[events.Event] = []

        self._commit_log = CommitLog()
        self._retry_policy = RetryPolicy()
        self._detector = FailureDetector(single_worker=max_workers == 1)
        self._connectivity = Connectivity(min_workers, seed=first_generation)
        self._bad_nodes = BadNodes()

    # The coordinator's calls

    def on_heartbeat(self, heartbeat: Heartbeat, now: float) -> None:
        name = heartbeat.member
        if name in self._released:
            return
        if name in self._presumed_dead:
            self._presumed_dead.remove(name)
            self._detector.on_false_alarm()
        elif name not in self._members:
            self._retry_policy.on_worker_started(name, heartbeat.node)
        member = self._members.setdefault(name, _Member(heartbeat, now))
        member.heartbeat = heartbeat
        member.heard_at = now
        self._last_heartbeat_at = now
        if heartbeat.leaving:
            self._leaving_replicas.add(heartbeat.replica)
        if self._view and heartbeat.generation == heartbeat.version.generation == self._view.generation:
            self._commit_log.add_reports(heartbeat.reports)
            self._commit_log.add_checkpoints(heartbeat.checkpoints)
            if heartbeat.divergence:  # it was found in a collective, so every member had come this far
                self._commit_log.commit(heartbeat.version, heartbeat.step)
        if heartbeat.divergence:
            self._on_divergence(heartbeat.divergence)
        if name not in self._members:  # the divergence had it expelled
            return
        if heartbeat.failure:
            self._on_failure(heartbeat, heartbeat.failure)
        elif 0 < heartbeat.version.generation <= self._distrusted_generation:
            self._expel(name, kill=True)

    def knows(self, name: str) -> bool:
        """Return whether `reply_for` has an answer for this name."""
        return name in self._members or name in self._released

    def reply_for(self, name: str) -> HeartbeatReply:
        if name in self._released:
            replica = self._expelled.get(name)
            if any(member.evicted and member.heartbeat.replica == replica for member in self._members.values()):
                return HeartbeatReply()  # its exit would end the rest of its replica, which may have to save first
            return HeartbeatReply(release=True, kill=name in self._to_kill)
        return HeartbeatReply(
            view=self._view if name in self._names_in_view else None,
            end=self._end,
            leave=not self._stays(self._members[name]),
            received=self._commit_log.received,
            recorded=self._commit_log.recorded,
            saved_step=self._commit_log.saved_step,
            interval=self._detector.interval,
        )

    def poll(self, request: PollRequest) -> PollReply:
        self._stopping = request.stopping
        self._draining_nodes = request.draining
        self._driver_has_polled = True
        if request.granted is not None:
            self._yield_down_to(request.granted)
        reports, checkpoints = self._commit_log.take(request)
        self._driver_is_current = not reports and not checkpoints
        new_events = self._events
        self._events = []
        staying = [member for member in self._members.values() if self._stays(member)]
        state, workers = self._state_and_workers(staying)
        return PollReply(
            reports=reports,
            events=new_events,
            checkpoints=checkpoints,
            state=state,
            workers=workers,
            placed=len(staying),
            failure=self._retry_policy.fatal,
            interval=self._detector.interval,
            message=self._connection_message(),
            evaluating=any(member.heartbeat.activity == "evaluation" for member in staying),
            avoided=self._bad_nodes.avoided(self._now),
        )

    def tick(self, now: float) -> None:
        elapsed = now - self._now
        self._now = now
        self._detector.elapse(elapsed)
        self._detector.members = len(self._members)
        if elapsed > 2 * self._detector.interval:  # the coordinator was not listening, which is no worker's fault
            for member in self._members.values():
                member.heard_at = min(member.heard_at + elapsed, now)
        if self._view:
            self._commit(self._view)
        self._remove_silent_workers()
        self._expel_hung_workers()
        if now - self._last_heartbeat_at > RETRY_AVOIDED_SECONDS:
            self._bad_nodes.clear()
        if self._view:
            self._advance_view(self._view)
        if not self._view and not self._retry_policy.fatal:
            self._form_view()

    # What the driver is told

    def _state_and_workers(self, staying: list[_Member]) -> tuple[RunState, int]:
        state: RunState
        if self._view and not self._view.save_only:
            state = "training"
            workers = len(self._view.members)
        else:
            workers = sum(member.heartbeat.phase != "loading" for member in staying)
            too_few = len(staying) < self._min_workers
            state = "waiting" if too_few and (self._has_had_a_view or workers) else "starting"
        if self._connectivity.failing:
            state = "waiting"
        if self._stopping:
            state = "stopping" if self._view or self._holders() else "stopped"
        return state, workers

    def _connection_message(self) -> str:
        if self._connectivity.failing:
            return f"the workers cannot connect to each other: {self._connectivity.reason}"
        excluded = self._connectivity.excluded(self._now) & self._members.keys()
        return f"{len(excluded)} more cannot connect" if excluded else ""

    # The current view

    def _commit(self, view: View) -> None:
        """Commit the latest version that every member of the view holds."""
        heartbeats = [member.heartbeat for member in self._live_members(view)]
        if len(heartbeats) < len(view.members):
            return
        step_seconds = max(heartbeat.step_seconds for heartbeat in heartbeats)
        if step_seconds:
            self._detector.step_seconds = step_seconds
        slowest = min(heartbeats, key=lambda heartbeat: heartbeat.version)
        if slowest.version.generation != view.generation:
            return
        if slowest.version.sequence and slowest.version > self._commit_log.committed:
            self._connectivity.on_step(view.members, self._now)
            self._has_stepped = True
        self._commit_log.commit(slowest.version, slowest.step)
        self._retry_policy.on_progress(slowest.step)
        self._state_lost_at = None

    def _advance_view(self, view: View) -> None:
        """Decide whether the view should end, and close it once its members have left it."""
        live = self._live_members(view)
        exited = [member for member in live if self._has_exited(member, view)]
        stuck = self._are_stuck(live)
        broken = len(live) < len(view.members) or stuck or any(member.heartbeat.aborted for member in exited)
        if broken and self._end != "now":
            self._end = "now"
            self._aborted_at = self._now
            if stuck and self._connectivity.failed_views:
                self._detector.on_false_alarm()  # the network may only be slow
        elif not self._end and not view.save_only:
            has_room = len(view.members) < self._max_workers
            joining = has_room and any(member.name not in view.members for member in self._candidates())
            if exited or joining or not self._all_stay(live):
                self._end = "boundary"

        overdue = self._end == "now" and self._now - self._aborted_at > self._detector.stuck_limit
        if len(exited) == len(live) or overdue:
            if self._end == "now" and len(exited) == len(view.members) and self._all_stay(live):
                self._on_connection_failure(live)
            self._view = None
            self._end = ""
            self._commit_log.forget_uncommitted()
        else:
            for name, member in list(self._members.items()):
                if name not in view.members and not self._stays(member):
                    self._release(name)

    def _are_stuck(self, members: list[_Member]) -> bool:
        """Return whether all of them have waited too long for each other."""
        if not members:
            return False
        connecting = any(member.heartbeat.connecting for member in members)
        limit = CONNECTING_SECONDS if connecting else self._detector.stuck_limit
        return min(member.heartbeat.waiting for member in members) > limit

    def _on_connection_failure(self, members: list[_Member]) -> None:
        """Deal with a view that was aborted although all its members are alive."""
        connectivity = self._connectivity
        ready = [member.name for member in self._ready()]
        holders = [member.name for member in self._holders()]
        connectivity.on_failed_view([member.heartbeat.reason for member in members], ready, holders, self._now)
        if connectivity.failed_views == 2:
            self._events.append(events.CannotConnect(workers=len(members), reason=connectivity.reason))
        if connectivity.is_hopeless(len(ready)) and not self._has_stepped:  # later, it may be a cut that will heal
            message = f"The workers cannot connect to each other: {connectivity.reason}\n{CONNECTION_ADVICE}"
            self._retry_policy.give_up(Failure("TrainingError", message, self._commit_log.step))

    # Workers that fail

    def _remove_silent_workers(self) -> None:
        view = self._view
        aborted = view is not None and any(
            self._has_exited(member, view) and member.heartbeat.aborted for member in self._live_members(view)
        )
        for name, member in list(self._members.items()):
            heartbeat = member.heartbeat
            if heartbeat.phase == "loading":
                limit = self._detector.loading_silence_limit
            else:
                limit = self._detector.silence_limit(corroborated=aborted and name in self._names_in_view)
            if self._now - member.heard_at <= limit:
                continue
            self._presumed_dead.add(name)
            self._retry_policy.on_worker_lost(name, heartbeat.node)
            if heartbeat.version != NO_STATE:
                self._state_lost_at = self._now
            self._remove(name, events.WorkerLost() if name in self._names_in_view else None)
            if heartbeat.phase == "loading":
                self._blame_node(heartbeat.node, "its workers keep dying while they load")

    def _expel_hung_workers(self) -> None:
        heartbeats = [member.heartbeat for member in self._members.values()]
        for heartbeat in heartbeats:
            if heartbeat.phase != "working":
                continue
            if self._detector.is_hung(heartbeat, heartbeats, left_behind=heartbeat.member not in self._names_in_view):
                self._retry_policy.on_worker_lost(heartbeat.member, heartbeat.node, hung=True)
                self._expel(heartbeat.member, events.WorkerHung(seconds=round(heartbeat.computing)), kill=True)
                self._blame_node(heartbeat.node, "its workers keep hanging")

    def _on_failure(self, heartbeat: Heartbeat, failure: Failure) -> None:
        """Expel a worker that has raised an exception, either before it joined or while it trained."""
        error = f"{failure.kind}: {failure.message}"
        others = [each.heartbeat for each in self._members.values() if each.heartbeat.replica != heartbeat.replica]
        others_have_state = any(other.version != NO_STATE for other in others)
        if heartbeat.phase == "loading" or (heartbeat.version == NO_STATE and others_have_state):
            others_loaded = any(other.phase != "loading" for other in others)
            self._retry_policy.on_join_failure(failure, others_loaded=others_loaded, others_loading=bool(others))
            self._expel(heartbeat.member, events.WorkerDropped(error=error))
            self._blame_node(heartbeat.node, "a worker could not join there", at_once=True)
        else:
            self._retry_policy.on_error(failure)
            self._expel(heartbeat.member, events.WorkerFailed(error=error))
            self._blame_node(heartbeat.node, "its workers keep raising errors")

    def _on_divergence(self, divergence: Divergence) -> None:
        """Expel the workers whose state is in doubt. Every member reports the same, and the first is acted on."""
        suspects = [self._members[name].heartbeat for name in divergence.suspects if name in self._members]
        if divergence.generation <= self._distrusted_generation or not (suspects or divergence.go_back):
            return
        heartbeats = [member.heartbeat for member in self._members.values()]
        took_part = [heartbeat for heartbeat in heartbeats if heartbeat.generation == divergence.generation]
        nodes = sorted({heartbeat.node[:12] for heartbeat in suspects or took_part})
        diverged = events.WorkersDiverged(
            step=self._commit_log.step,
            cause=divergence.cause,
            nodes=nodes,
            outvoted=bool(suspects),
            went_back=divergence.go_back,
        )
        self._events.append(diverged)
        for suspect in suspects:
            self._expel(suspect.member, kill=True)
            if divergence.cause == "audit":
                self._blame_node(suspect.node, "it computes wrongly", at_once=True)
            else:
                self._blame_node(suspect.node, "weights keep going wrong there")
        if divergence.go_back:  # with every state gone, the next view restores the checkpoint
            self._distrusted_generation = self._generation
            self._retry_policy.on_rollback(self._commit_log.saved_step, nodes)
            for name, member in list(self._members.items()):
                if member.heartbeat.version != NO_STATE or member.heartbeat.phase == "working":
                    self._expel(name, kill=True)

    def _blame_node(self, node: str, reason: str, at_once: bool = False) -> None:
        """Count a fault against a node, but only if the run has workers elsewhere and none there.

        Otherwise it may be the only node that there is.
        """
        nodes_in_use = {member.heartbeat.node for member in self._members.values() if not member.evicted}
        if not nodes_in_use or node in nodes_in_use:
            return
        if self._bad_nodes.blame(node, self._now, at_once):
            self._events.append(events.NodeAvoided(node=node[:12], reason=reason))

    # The next view

    def _form_view(self) -> None:
        """Open a view if one can be formed, and release the workers that must leave and are not needed in it."""
        if not self._driver_has_polled or self._now - self._started_at < SETTLE_SECONDS:
            return
        if self._now < self._connectivity.retry_at and not self._stopping:
            return
        still_working = any(member.heartbeat.phase == "working" for member in self._members.values())
        if still_working and self._now - self._aborted_at < self._detector.stuck_limit:
            return  # that worker is about to notice that its view is over, and may hold the latest state

        holders = self._holders()
        holder_names = {member.name for member in holders}
        candidates = self._candidates()
        candidates.sort(key=lambda member: (member.name in holder_names, member.heartbeat.version), reverse=True)
        chosen = candidates[: self._max_workers]
        if holders:
            self._continue_from(holders, chosen)
        elif len(chosen) >= self._min_workers and self._may_restore(len(chosen)):
            if chosen[0].heartbeat.step > self._commit_log.step:  # it missed a rollback, and cannot undo its steps
                self._release(chosen[0].name)
            else:
                self._open_view(chosen, restore=True)

        for name, member in list(self._members.items()):
            if not self._stays(member) and name not in self._names_in_view:
                left_on_notice = name in holder_names and not self._stopping and not member.evicted
                yielded = member.heartbeat.replica in self._yielding_replicas
                left = events.WorkerYielded() if yielded else events.WorkerLeft()
                self._release(name, left if left_on_notice else None)

    def _continue_from(self, holders: list[_Member], chosen: list[_Member]) -> None:
        """Open a view that trains from the holders' state or, failing that, one that saves it."""
        enough = len(chosen) >= self._min_workers
        holder = holders[0]
        if enough and any(member is chosen[0] for member in holders):
            self._open_view(chosen)
        elif not any(member.heartbeat.saved for member in holders):
            others = [member for member in chosen if member is not holder]
            self._open_view([holder, *others], save_only=True)
        elif enough and self._stays(holder):  # it is no candidate, having been excluded after a failed connection
            self._open_view([holder, *chosen[: self._max_workers - 1]])

    def _may_restore(self, workers: int) -> bool:
        """Return whether it is time to go back to the checkpoint. The last save must have been published first."""
        self._commit_log.drop_uncommitted_checkpoints()
        if not self._first_ready_at:
            self._first_ready_at = self._now
        loading = any(member.heartbeat.phase == "loading" for member in self._members.values())
        if self._state_lost_at:
            waiting_since = self._state_lost_at
        elif loading and workers < self._max_workers:
            waiting_since = self._first_ready_at
        else:
            waiting_since = None
        if waiting_since is not None and self._now - waiting_since < RESTORE_DELAY_SECONDS:
            return False
        return self._commit_log.is_drained and self._driver_is_current

    def _open_view(self, members: list[_Member], save_only: bool = False, restore: bool = False) -> None:
        self._generation += 1
        first = members[0].heartbeat
        names = tuple(member.name for member in members)
        behind = tuple(member.name for member in members[1:] if restore or member.heartbeat.version != first.version)
        self._view = View(self._generation, names, first.address, restore, behind, save_only)
        self._has_had_a_view = True
        for member in members:
            version = member.heartbeat.version
            is_new = restore or version.generation < first.version.generation
            if is_new and member.announced != version:
                member.announced = version
                self._add_event(events.WorkerJoined(workers=len(members), founding=restore), member)

    # Questions about members

    @property
    def _names_in_view(self) -> tuple[str, ...]:
        return self._view.members if self._view else ()

    def _live_members(self, view: View) -> list[_Member]:
        return [self._members[name] for name in view.members if name in self._members]

    @staticmethod
    def _has_exited(member: _Member, view: View) -> bool:
        return member.heartbeat.generation == view.generation and member.heartbeat.phase == "ready"

    def _stays(self, member: _Member) -> bool:
        """Return whether a worker may go on training, which it may not if it has had notice or the run is stopping."""
        heartbeat = member.heartbeat
        has_notice = heartbeat.replica in self._leaving_replicas or heartbeat.node in self._draining_nodes
        return not (self._stopping or member.evicted or has_notice)

    def _all_stay(self, members: list[_Member]) -> bool:
        return all(self._stays(member) for member in members)

    def _ready(self) -> list[_Member]:
        return [each for each in self._members.values() if each.heartbeat.phase == "ready" and self._stays(each)]

    def _candidates(self) -> list[_Member]:
        """Return the workers that could train in the next view."""
        excluded = self._connectivity.excluded(self._now)
        return [member for member in self._ready() if member.name not in excluded]

    def _holders(self) -> list[_Member]:
        """Return the workers between views that hold the latest state, with those that stay first.

        There are none if even that state is older than what was committed.
        """
        ready = [member for member in self._members.values() if member.heartbeat.phase == "ready"]
        latest = max((member.heartbeat.version for member in ready), default=NO_STATE)
        if latest == NO_STATE or latest < self._commit_log.committed:
            return []
        holders = [member for member in ready if member.heartbeat.version == latest]
        return sorted(holders, key=self._stays, reverse=True)

    # Removing members

    def _yield_down_to(self, workers: int) -> None:
        """Have replicas leave until only this many workers stay. Those with the oldest state, or none, go first."""
        recently = self._now - 5 * self._detector.interval  # a worker that has just died must not count beside its heir
        staying = [each for each in self._members.values() if self._stays(each) and each.heard_at >= recently]
        staying.sort(key=lambda member: member.heartbeat.version.generation, reverse=True)
        while len(staying) > workers:
            replica = staying[-1].heartbeat.replica
            self._leaving_replicas.add(replica)
            self._yielding_replicas.add(replica)
            leaving = [member for member in self._members.values() if member.heartbeat.replica == replica]
            staying = [member for member in staying if member.heartbeat.replica != replica]
            if all(
                member.heartbeat.version == NO_STATE and member.name not in self._names_in_view for member in leaving
            ):
                for member in leaving:  # or the slots would be free only once the model had loaded
                    self._to_kill.add(member.name)
                    self._release(member.name)

    def _expel(self, name: str, event: events.WorkerEvent | None = None, kill: bool = False) -> None:
        """Release a worker that is at fault, and evict the rest of its replica."""
        replica = self._members[name].heartbeat.replica
        self._expelled[name] = replica
        if kill:
            self._to_kill.add(name)
        self._release(name, event)
        for member in self._members.values():
            if member.heartbeat.replica == replica:
                member.evicted = True

    def _release(self, name: str, event: events.WorkerEvent | None = None) -> None:
        """Remove a worker for good. Its later heartbeats are ignored, and it is told to exit."""
        self._released.add(name)
        self._remove(name, event)

    def _remove(self, name: str, event: events.WorkerEvent | None) -> None:
        member = self._members.pop(name)
        if event:
            self._add_event(event, member)

    def _add_event(self, event: events.WorkerEvent, member: _Member) -> None:
        self._events.append(dataclasses.replace(event, worker=member.name, node=member.heartbeat.node[:12]))
