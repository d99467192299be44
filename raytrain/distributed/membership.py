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

A new instance learns what it needs from heartbeats and polls, so losing the coordinator costs one change of view.
`roster.py` has the ways in which a worker goes.
"""

import dataclasses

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
    View,
    ViewEnd,
)
from raytrain.distributed.protocols import StateMachine
from raytrain.distributed.retry_policy import BadNodes, RetryPolicy
from raytrain.distributed.roster import Member, Roster
from raytrain.runs import events

SETTLE_SECONDS = 1.0
"""How long a new coordinator waits to hear from every worker before it forms a view."""
RESTORE_DELAY_SECONDS = 10.0
"""How long a restore waits for a silent worker that held the state, or at a cold start for those still loading."""
RETRY_AVOIDED_SECONDS = 30.0
"""How long a run has no worker at all before it tries the avoided nodes again."""


class Membership(StateMachine):
    """The state machine that puts workers into views."""

    def __init__(self, min_workers: int, max_workers: int, now: float, first_generation: int) -> None:
        """`first_generation` must exceed the generation of every earlier view of this run."""
        self._min_workers = min_workers
        self._max_workers = max_workers
        self._now = now
        self._started_at = now

        self._roster = Roster()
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
        if self._roster.is_released(name):
            return
        if self._roster.is_presumed_dead(name):
            self._detector.on_false_alarm()
        elif name not in self._roster:
            self._retry_policy.on_worker_started(name, heartbeat.node)
        self._roster.hear(heartbeat, now)
        self._last_heartbeat_at = now
        if self._view and heartbeat.generation == heartbeat.version.generation == self._view.generation:
            self._commit_log.add_reports(heartbeat.reports)
            self._commit_log.add_checkpoints(heartbeat.checkpoints)
            if heartbeat.divergence:  # it was found in a collective, so every member had come this far
                self._commit_log.commit(heartbeat.version, heartbeat.step)
        if heartbeat.divergence:
            self._on_divergence(heartbeat.divergence)
        if name not in self._roster:  # the divergence had it expelled
            return
        if heartbeat.failure:
            self._on_failure(heartbeat, heartbeat.failure)
        elif 0 < heartbeat.version.generation <= self._distrusted_generation:
            self._roster.expel(name, kill=True)

    def knows(self, name: str) -> bool:
        """Return whether `reply_for` has an answer for this name."""
        return name in self._roster or self._roster.is_released(name)

    def reply_for(self, name: str) -> HeartbeatReply:
        if self._roster.is_released(name):
            return self._roster.reply_for_released(name)
        return HeartbeatReply(
            view=self._view if name in self._names_in_view else None,
            end=self._end,
            leave=not self._roster.stays(self._roster[name]),
            received=self._commit_log.received,
            recorded=self._commit_log.recorded,
            saved_step=self._commit_log.saved_step,
            interval=self._detector.interval,
        )

    def poll(self, request: PollRequest) -> PollReply:
        self._roster.stopping = request.stopping
        self._roster.draining_nodes = request.draining
        self._driver_has_polled = True
        if request.granted is not None:
            recently = self._now - 5 * self._detector.interval
            self._roster.yield_down_to(request.granted, recently, self._names_in_view)
        reports, checkpoints = self._commit_log.take(request)
        self._driver_is_current = not reports and not checkpoints
        new_events = self._events
        self._events = []
        staying = self._roster.staying()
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
        self._detector.members = len(self._roster)
        if elapsed > 2 * self._detector.interval:  # the coordinator was not listening, which is no worker's fault
            for member in self._roster:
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

    def _state_and_workers(self, staying: list[Member]) -> tuple[RunState, int]:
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
        if self._roster.stopping:
            state = "stopping" if self._view or self._holders() else "stopped"
        return state, workers

    def _connection_message(self) -> str:
        if self._connectivity.failing:
            return f"the workers cannot connect to each other: {self._connectivity.reason}"
        excluded = [name for name in self._connectivity.excluded(self._now) if name in self._roster]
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
            if exited or joining or not self._roster.all_stay(live):
                self._end = "boundary"

        overdue = self._end == "now" and self._now - self._aborted_at > self._detector.stuck_limit
        if len(exited) == len(live) or overdue:
            if self._end == "now" and len(exited) == len(view.members) and self._roster.all_stay(live):
                self._on_connection_failure(live)
            self._view = None
            self._end = ""
            self._commit_log.forget_uncommitted()
        else:
            for member in self._roster:
                if member.name not in view.members and not self._roster.stays(member):
                    self._roster.release(member.name)

    def _are_stuck(self, members: list[Member]) -> bool:
        """Return whether all of them have waited too long for each other."""
        if not members:
            return False
        connecting = any(member.heartbeat.connecting for member in members)
        limit = CONNECTING_SECONDS if connecting else self._detector.stuck_limit
        return min(member.heartbeat.waiting for member in members) > limit

    def _on_connection_failure(self, members: list[Member]) -> None:
        """Deal with a view that was aborted although all its members are alive."""
        connectivity = self._connectivity
        ready = [member.name for member in self._roster.ready()]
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
        for member in self._roster:
            name, heartbeat = member.name, member.heartbeat
            if heartbeat.phase == "loading":
                limit = self._detector.loading_silence_limit
            else:
                limit = self._detector.silence_limit(corroborated=aborted and name in self._names_in_view)
            if self._now - member.heard_at <= limit:
                continue
            self._roster.presume_dead(name)
            self._retry_policy.on_worker_lost(name, heartbeat.node)
            if heartbeat.version != NO_STATE:
                self._state_lost_at = self._now
            if name in self._names_in_view:
                self._add_event(events.WorkerLost(), heartbeat)
            if heartbeat.phase == "loading":
                self._blame_node(heartbeat.node, "its workers keep dying while they load")

    def _expel_hung_workers(self) -> None:
        heartbeats = self._roster.heartbeats()
        for heartbeat in heartbeats:
            if heartbeat.phase != "working":
                continue
            if self._detector.is_hung(heartbeat, heartbeats, left_behind=heartbeat.member not in self._names_in_view):
                self._retry_policy.on_worker_lost(heartbeat.member, heartbeat.node, hung=True)
                self._roster.expel(heartbeat.member, kill=True)
                self._add_event(events.WorkerHung(seconds=round(heartbeat.computing)), heartbeat)
                self._blame_node(heartbeat.node, "its workers keep hanging")

    def _on_failure(self, heartbeat: Heartbeat, failure: Failure) -> None:
        """Expel a worker that has raised an exception, either before it joined or while it trained."""
        error = f"{failure.kind}: {failure.message}"
        others = [other for other in self._roster.heartbeats() if other.replica != heartbeat.replica]
        others_have_state = any(other.version != NO_STATE for other in others)
        if heartbeat.phase == "loading" or (heartbeat.version == NO_STATE and others_have_state):
            others_loaded = any(other.phase != "loading" for other in others)
            self._retry_policy.on_join_failure(failure, others_loaded=others_loaded, others_loading=bool(others))
            self._roster.expel(heartbeat.member)
            self._add_event(events.WorkerDropped(error=error), heartbeat)
            self._blame_node(heartbeat.node, "a worker could not join there", at_once=True)
        else:
            self._retry_policy.on_error(failure)
            self._roster.expel(heartbeat.member)
            self._add_event(events.WorkerFailed(error=error), heartbeat)
            self._blame_node(heartbeat.node, "its workers keep raising errors")

    def _on_divergence(self, divergence: Divergence) -> None:
        """Expel the workers whose state is in doubt. Every member reports the same, and the first is acted on."""
        suspects = [self._roster[name].heartbeat for name in divergence.suspects if name in self._roster]
        if divergence.generation <= self._distrusted_generation or not (suspects or divergence.go_back):
            return
        heartbeats = self._roster.heartbeats()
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
            self._roster.expel(suspect.member, kill=True)
            if divergence.cause == "audit":
                self._blame_node(suspect.node, "it computes wrongly", at_once=True)
            else:
                self._blame_node(suspect.node, "weights keep going wrong there")
        if divergence.go_back:  # with every state gone, the next view restores the checkpoint
            self._distrusted_generation = self._generation
            self._retry_policy.on_rollback(self._commit_log.saved_step, nodes)
            for heartbeat in self._roster.heartbeats():
                if heartbeat.version != NO_STATE or heartbeat.phase == "working":
                    self._roster.expel(heartbeat.member, kill=True)

    def _blame_node(self, node: str, reason: str, at_once: bool = False) -> None:
        """Count a fault against a node, but only if the run has workers elsewhere and none there.

        Otherwise it may be the only node that there is.
        """
        nodes_in_use = {member.heartbeat.node for member in self._roster if not member.evicted}
        if not nodes_in_use or node in nodes_in_use:
            return
        if self._bad_nodes.blame(node, self._now, at_once):
            self._events.append(events.NodeAvoided(node=node[:12], reason=reason))

    # The next view

    def _form_view(self) -> None:
        """Open a view if one can be formed, and release the workers that must leave and are not needed in it."""
        if not self._driver_has_polled or self._now - self._started_at < SETTLE_SECONDS:
            return
        if self._now < self._connectivity.retry_at and not self._roster.stopping:
            return
        still_working = any(member.heartbeat.phase == "working" for member in self._roster)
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
                self._roster.release(chosen[0].name)
            else:
                self._open_view(chosen, restore=True)

        for member in self._roster:
            if not self._roster.stays(member) and member.name not in self._names_in_view:
                self._roster.release(member.name)
                left_on_notice = member.name in holder_names and not self._roster.stopping and not member.evicted
                if left_on_notice:
                    left = events.WorkerYielded() if self._roster.yields(member) else events.WorkerLeft()
                    self._add_event(left, member.heartbeat)

    def _continue_from(self, holders: list[Member], chosen: list[Member]) -> None:
        """Open a view that trains from the holders' state or, failing that, one that saves it."""
        enough = len(chosen) >= self._min_workers
        holder = holders[0]
        if enough and any(member is chosen[0] for member in holders):
            self._open_view(chosen)
        elif not any(member.heartbeat.saved for member in holders):
            others = [member for member in chosen if member is not holder]
            self._open_view([holder, *others], save_only=True)
        elif enough and self._roster.stays(holder):  # a failed connection has excluded it from the candidates
            self._open_view([holder, *chosen[: self._max_workers - 1]])

    def _may_restore(self, workers: int) -> bool:
        """Return whether it is time to go back to the checkpoint. The last save must have been published first."""
        self._commit_log.drop_uncommitted_checkpoints()
        if not self._first_ready_at:
            self._first_ready_at = self._now
        loading = any(member.heartbeat.phase == "loading" for member in self._roster)
        if self._state_lost_at:
            waiting_since = self._state_lost_at
        elif loading and workers < self._max_workers:
            waiting_since = self._first_ready_at
        else:
            waiting_since = None
        if waiting_since is not None and self._now - waiting_since < RESTORE_DELAY_SECONDS:
            return False
        return self._commit_log.is_drained and self._driver_is_current

    def _open_view(self, members: list[Member], save_only: bool = False, restore: bool = False) -> None:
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
                self._add_event(events.WorkerJoined(workers=len(members), founding=restore), member.heartbeat)

    # Questions about members

    @property
    def _names_in_view(self) -> tuple[str, ...]:
        return self._view.members if self._view else ()

    def _live_members(self, view: View) -> list[Member]:
        return [self._roster[name] for name in view.members if name in self._roster]

    @staticmethod
    def _has_exited(member: Member, view: View) -> bool:
        return member.heartbeat.generation == view.generation and member.heartbeat.phase == "ready"

    def _candidates(self) -> list[Member]:
        """Return the workers that could train in the next view."""
        excluded = self._connectivity.excluded(self._now)
        return [member for member in self._roster.ready() if member.name not in excluded]

    def _holders(self) -> list[Member]:
        return self._roster.holders(self._commit_log.committed)

    def _add_event(self, event: events.WorkerEvent, heartbeat: Heartbeat) -> None:
        self._events.append(dataclasses.replace(event, worker=heartbeat.member, node=heartbeat.node[:12]))
