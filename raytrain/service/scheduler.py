"""One round of the scheduler: read the queue and the cluster, decide the grants, publish them, and start drivers."""

import dataclasses
import socket
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field

from raytrain.cluster.jobs_api import ClusterUnreachable, JobsApi
from raytrain.errors import InputError, StorageError
from raytrain.service.agent_job import AgentJob
from raytrain.service.allocator import GrowthDamper, Request, allocate, in_line, unmet_needs
from raytrain.service.cluster_view import ClusterView
from raytrain.service.compaction import Compactor
from raytrain.service.queue import Allocation, Queue, QueueState, Ticket
from raytrain.service.reasons import reasons_for
from raytrain.service.submission import read_submission
from raytrain.service.supervisor import Supervisor
from raytrain.service.usage import UsageLog
from raytrain.service.webhooks import Outbox
from raytrain.wording import counted

_HEARTBEAT_SECONDS = 5
_SET_ASIDE_SECONDS = 60
_ASK_RAY_SECONDS = 2


@dataclass(frozen=True)
class Policy:
    """The choices that `raytrain scheduler` takes as options."""

    caps: dict[str, int] = field(default_factory=dict)
    """The most workers of each owner. The key `*` holds for all others."""
    price: float | None = None
    webhook: str | None = field(default=None, repr=False)
    stall_seconds: float = 600


class Scheduler:
    """The scheduler that holds a storage's lease. All that it knows is in the storage, so it may die at any time."""

    def __init__(
        self,
        queue: Queue,
        jobs: JobsApi,
        policy: Policy,
        outbox: Outbox,
        say: Callable[[str], None],
        may_write: Callable[[], None] = lambda: None,
    ) -> None:
        """`may_write` raises if another scheduler has taken over."""
        self.closing = False
        """Once this is set, every driver saves and ends, and none is started."""
        self.state = queue.state().changed(closing=False)
        self._queue = queue
        self._jobs = jobs
        self._policy = policy
        self._outbox = outbox
        self._say = say
        self._may_write = may_write
        self._runs: dict[str, Supervisor] = {}
        self._set_aside: dict[str, float] = {}
        """When to try again with each ticket whose run could not be read."""
        self._agent = AgentJob(queue, jobs, self.state.agent)
        self._damper = GrowthDamper({name: each.workers for name, each in self.state.runs.items()})
        self._compactor = Compactor()
        self._usage = UsageLog(queue)
        self._progress: dict[str, tuple[str, float]] = {}
        self._stalled: set[str] = set()
        self._published_at = float("-inf")
        self._trouble = ""
        self._ask_ray_at = float("-inf")

    @property
    def has_drivers(self) -> bool:
        return any(run.has_driver for run in self._runs.values())

    @property
    def cluster_answers(self) -> bool:
        return not self._trouble

    def tick(self, now: float) -> None:
        self._may_write()
        self._read_tickets(now)
        with self._reaching_the_cluster(now):
            for run in self._runs.values():
                with self._confined_to(run, now):
                    run.look(now)
        if now >= self._ask_ray_at:
            with self._reaching_the_cluster(now):
                self._agent.keep_alive(now, announce=lambda agent: self._publish(self.state.changed(agent=agent), now))
                self._trouble = ""
                for run in self._runs.values():
                    with self._confined_to(run, now):
                        run.ask_ray(now)
        self._retire_ended_runs()

        view = self._agent.view(now)
        self._publish(self._decide(view, now), now)
        if view and not (self._trouble or self.closing):
            self._start_a_driver(now)
        self._watch_for_stalls(view is None, now)

    def close(self) -> None:
        self._usage.flush()

    @contextmanager
    def _reaching_the_cluster(self, now: float) -> Iterator[None]:
        try:
            yield
        except ClusterUnreachable as error:
            self._trouble = str(error)
            self._ask_ray_at = now + _ASK_RAY_SECONDS

    @contextmanager
    def _confined_to(self, run: Supervisor, now: float) -> Iterator[None]:
        """Set a run aside for a while if its own files fail, as when its folder is closed to the scheduler's user."""
        try:
            yield
        except (InputError, StorageError) as error:
            if run.setback != str(error):
                self._say(f"{run.ticket.name}: {error}")
            run.setback = str(error)
            if not run.has_driver:
                run.retry_at = now + _SET_ASIDE_SECONDS

    def _read_tickets(self, now: float) -> None:
        tickets = self._queue.tickets()
        for name, run in self._runs.items():
            run.is_wanted = name in tickets
            if not (run.is_wanted or run.has_driver or run.outcome):
                run.outcome = "stopped"
        for name, ticket in tickets.items():
            if name in self._runs and self._runs[name].ticket.id == ticket.id:
                self._runs[name].ticket = ticket
            elif now >= self._set_aside.get(ticket.id, now):
                self._admit(ticket, now)

    def _admit(self, ticket: Ticket, now: float) -> None:
        folder = self._queue.storage / ticket.name
        try:
            submission = read_submission(folder)
            if submission:
                self._runs[ticket.name] = Supervisor(folder, ticket, submission, self._jobs, self._say)
        except (InputError, StorageError) as error:
            if ticket.id not in self._set_aside:
                self._say(f"{ticket.name}: {error}")
            self._set_aside[ticket.id] = now + _SET_ASIDE_SECONDS
            return
        if submission:
            self._say(f"{ticket.name}: in the queue for {ticket.owner}, with priority {ticket.priority}")
        else:
            self._say(f"{ticket.name}: dropped, since its folder is gone")
            self._queue.remove(ticket)

    def _retire_ended_runs(self) -> None:
        for name, run in list(self._runs.items()):
            if not run.outcome:
                continue
            if run.outcome != "stopped":
                self._call_webhooks(run, run.outcome, occasion=run.outcome)
            self._queue.remove(run.ticket)
            del self._runs[name]
            self._say(f"{name}: {run.outcome}")

    def _decide(self, view: ClusterView | None, now: float) -> QueueState:
        state = QueueState(
            host=socket.gethostname(),
            dashboard=self._jobs.url,
            price=self._policy.price,
            message=self._trouble or self._agent.trouble,
            agent=self._agent.job,
            closing=self.closing,
        )
        if view is None:  # whichever drivers are alive keep what they have
            reason = f"waiting for the cluster: {state.message}" if state.message else "waiting for the cluster"
            kept = {name: each.workers for name, each in self.state.runs.items()}
            runs = {name: self._allocation(name, kept.get(name, 0), reason) for name in self._runs}
            return state.changed(runs=runs)

        caps = self._policy.caps
        line = in_line(self._request_of(run, view) for run in self._runs.values() if now >= run.retry_at)
        outsiders = [each for each in view.holdings if not (each.queued and each.holder in self._runs)]
        decision = allocate(line, list(view.free_of(outsiders).values()), caps)
        grants = self._damper.grants(decision.workers, now)
        self._compactor.update(line, grants, view, now)
        reasons = reasons_for(line, decision, view, outsiders, caps)
        places = {name: place for place, name in enumerate(decision.shortfalls, start=1)}
        runs = {
            name: self._allocation(name, grants.get(name, 0), reasons.get(name, run.setback), places.get(name))
            for name, run in self._runs.items()
        }
        feasible = [request for request in line if view.could_ever_hold(request)]
        unmet = unmet_needs(feasible, {request.name: view.held_by(request) for request in feasible}, caps)
        self._usage.record(view, now)
        return state.changed(runs=runs, unmet=tuple(unmet) if view.capacity.growth != "none" else ())

    def _request_of(self, run: Supervisor, view: ClusterView) -> Request:
        need = run.need
        if need.gpus is None:
            need = dataclasses.replace(need, gpus=1 if view.capacity.has_gpus else 0)
        ticket = run.ticket
        return Request(ticket.name, ticket.owner, ticket.priority, ticket.arrival, need)

    def _allocation(self, name: str, workers: int, reason: str, position: int | None = None) -> Allocation:
        run = self._runs[name]
        return Allocation(
            workers=workers,
            attempt=run.number,
            has_driver=run.has_driver,
            reason=reason,
            position=position,
            vacate=self._compactor.vacate(name),
            is_in_the_way=name in self._compactor.in_the_way,
        )

    def _publish(self, state: QueueState, now: float) -> None:
        before = self.state
        if state.changed(time=before.time) == before and now - self._published_at < _HEARTBEAT_SECONDS:
            return
        self._may_write()
        state = state.changed(time=time.time())
        self._queue.publish(state)
        self.state = state
        self._published_at = now
        if state.message != before.message:
            self._say(f"Waiting for the cluster: {state.message}" if state.message else "The cluster answers")
        for name, allocation in state.runs.items():
            if allocation.workers != before.runs.get(name, Allocation()).workers:
                self._say(f"{name}: granted {counted(allocation.workers, 'worker')}")

    def _start_a_driver(self, now: float) -> None:
        """Start one in each round, so that a new urgent run never waits for a long row of starts."""
        for run in sorted(self._runs.values(), key=lambda run: (-run.ticket.priority, run.ticket.arrival)):
            may_run = self.state.runs[run.ticket.name].workers or not run.need.least
            if may_run and not run.has_driver and now >= run.retry_at:
                with self._reaching_the_cluster(now), self._confined_to(run, now):
                    run.start(self._queue.storage)
                return

    def _watch_for_stalls(self, has_no_cluster: bool, now: float) -> None:
        """A run has stalled if it makes no step although it has workers, or because the cluster is gone."""
        before = self._progress
        self._progress = {}
        for name, run in self._runs.items():
            if self.state.runs[name].workers or has_no_cluster:
                progress = run.attempt.progress if run.attempt else ""
                last, since = before.get(name, (progress, now))
                self._progress[name] = (last, since) if progress in (last, "") else (progress, now)
        stalled = {name for name, (_, since) in self._progress.items() if now - since > self._policy.stall_seconds}
        for name in stalled - self._stalled:
            self._say(f"{name}: stalled")
            self._call_webhooks(self._runs[name], "stalled", occasion=f"stalled-{uuid.uuid4().hex[:6]}")
        self._stalled = stalled

    def _call_webhooks(self, run: Supervisor, event: str, occasion: str) -> None:
        error = (run.attempt.error or "DriverCrashed") if run.attempt and event == "failed" else None
        own = run.submission.webhook
        with suppress(InputError, StorageError):  # it may have been submitted again, with another
            own = (read_submission(run.run) or run.submission).webhook
        self._outbox.post(f"{run.ticket.id}-{occasion}", event, run.run, error, own)
