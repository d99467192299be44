"""The real `Membership` and `WorkerState` in simulated time. A worker's whole state is the name of its last step.

Each step gets a new name and records its parent's, so the driver sees at once if a step that it was told is committed
is later dropped, repeated or replaced. As under Ray Train, a replica is placed on one node, and is restarted as a whole
when one of its workers fails.
"""

import itertools
import random
from collections import Counter
from dataclasses import dataclass, field
from types import SimpleNamespace

from raytrain.distributed.elastic_worker import UNANSWERED_SECONDS
from raytrain.distributed.membership import Membership
from raytrain.distributed.messages import NO_STATE, Divergence, Failure, Heartbeat, PollRequest
from raytrain.distributed.pass_timer import PassTimer
from raytrain.distributed.worker_state import WorkerState
from raytrain.runs.events import GroupChanged
from raytrain.runs.manifest import PendingCheckpoint
from raytrain.training.group import Diverged
from raytrain.training.integrity import outvoted

TICK = 0.1
CLEAN_FAULTS = ["kill", "kill", "vanish", "freeze", "cut", "notice", "coordinator"]
DIRTY_FAULTS = ["hang", "slow", "corrupt", "raise", "full disk", "wrong interface"]


class Aborted(Exception):
    """The stand-in for `CollectiveAborted`."""


@dataclass
class Collective:
    size: int
    values: dict = field(default_factory=dict)
    failed: set | None = None
    """Once all have arrived, the workers on which it fails."""


class Worker:
    """`ElasticWorker.serve`, as a generator that yields once a tick."""

    def __init__(self, world, name, node, replica, loading):
        self.world, self.name, self.node, self.replica = world, name, node, replica
        self.worker_state = WorkerState(Heartbeat(name, node, replica))
        self.passes = PassTimer(False, lambda: world.now)
        self.step, self.state, self.saved_step = 0, "start", 0
        self.frozen_until = self.cut_until = self.next_heartbeat_at = self.slow_until = self.unreachable_until = 0.0
        self.answered, self.hung, self.dies_at = world.now, False, float("inf")
        self.flaw = self.error = self._waiting_since = None
        self.life = self._live(world.now + loading)

    def tick(self):
        world = self.world
        if world.now >= self.dies_at:
            return world.remove(self, failed=True)
        if world.now < self.frozen_until:
            return None
        if world.now >= max(self.next_heartbeat_at, self.cut_until):
            self.next_heartbeat_at = world.now + self.worker_state.reply.interval - 1e-6
            self.worker_state.set(
                **self.passes.heartbeat_fields(0.0 if self._waiting_since is None else world.now - self._waiting_since)
            )
            world.machine.on_heartbeat(self.worker_state.next_heartbeat(), world.now)
            if world.random.random() >= world.lost_answers:
                self.worker_state.apply(world.machine.reply_for(self.name))
                self.answered = world.now
        if self.worker_state.reply.kill or next(self.life, "over") == "over":
            world.remove(self, failed=self.worker_state.reply.kill or bool(self.worker_state.current.failure))
        return None

    def _live(self, loaded):
        try:
            while self.world.now < loaded:
                yield
            if self.node in self.world.full_disks:
                raise OSError("no space left")
            yield from self._serve()
        except (OSError, ArithmeticError) as error:
            self.world.closed.add(self.name)
            kind = "StorageError" if isinstance(error, OSError) else str(error)
            self.worker_state.set(failure=Failure(kind, str(error), self.worker_state.current.step))
            while not self.worker_state.reply.release:
                yield

    def _serve(self):
        self.worker_state.set(phase="ready")
        while not self.worker_state.reply.release:
            self.passes.end_pass()
            if view := self.worker_state.enter_view():
                self._view, self._calls = view, itertools.count()
                try:
                    yield from self._join(view)
                    yield from (self._save_only() if view.save_only else self._train())
                    self.worker_state.exit_view(aborted=False)
                except Aborted as reason:
                    self.worker_state.exit_view(aborted=True, reason=str(reason))
                except Diverged as found:
                    suspects = tuple(view.members[rank] for rank in found.suspects)
                    self.worker_state.exit_view(
                        aborted=False, divergence=Divergence(found.cause, suspects, found.go_back, view.generation)
                    )
                self._waiting_since = None
                self.world.closed.add((view.generation, self.name))
            yield

    def _connect(self, view):
        self.world.connections += view.members[0] == self.name
        if len(view.members) > 1 and self.world.now < self.unreachable_until:
            raise Aborted("no such interface")
        self.worker_state.set(connecting=True)
        self._waiting_since = began = self.world.now
        while len(view.members) > 1 and self.world.now < began + self.world.connect_seconds:
            self._check()
            yield
        yield from self._gather(None)
        self.worker_state.set(connecting=False)

    def _join(self, view):
        yield from self._connect(view)
        outbox = list(self.worker_state.outbox)
        if view.restore and view.members[0] == self.name:
            self.worker_state.forget_state()
            if self.world.checkpoint[0] >= self.step:
                (self.step, self.state), self.flaw = self.world.checkpoint, None
                self.saved_step = self.step
            outbox = [
                self.worker_state.restore_report(SimpleNamespace(event="resumed", step=self.step, state=self.state))
            ]
        if view.behind:
            shared = yield from self._gather((self.step, self.state, self.saved_step, self.flaw, outbox))
            *state, outbox = shared[view.members[0]]
            if self.name in view.behind:
                self.step, self.state, self.saved_step, self.flaw = state
        self.worker_state.mark_synced(list(outbox), self.step)

    def _train(self):
        while self.step < self.world.steps:
            if self.step % 10 == 0 and self.saved_step < self.step:
                self._save()
            yield from self._compute()
            shares = yield from self._gather((self.state, self.flaw, bool(self.worker_state.reply.end)))
            states, flaws, changes = zip(*(shares[name] for name in self._view.members), strict=True)
            assert len(set(states)) == 1, "workers with different states shared a step"
            if len(set(flaws)) > 1:
                suspects = outvoted(flaws, lambda first, second: first == second)
                raise Diverged("weights", suspects, go_back=not suspects)
            self.step, parent, self.state = self.step + 1, self.state, f"{self.step + 1}@{self._view.generation}"
            line = {"step": self.step, "state": self.state, "parent": parent, "workers": len(shares), "flaw": flaws[0]}
            self.worker_state.report(SimpleNamespace(**line))
            self.worker_state.set(step_seconds=2 * TICK)
            if any(changes):
                return
        with self.passes.busy_with("storage"):
            while not (self.worker_state.must_abort or self.worker_state.reply.end):
                yield

    def _compute(self):
        self.passes.begin_pass()
        for _ in range(10 if self.world.now < self.slow_until else 1):
            yield
        while self.hung:
            yield
        if self.error:
            raise ArithmeticError(self.error)
        self._check()

    def _save_only(self):
        self._save()
        yield from self._gather(None)
        self.worker_state.set(saved=True)

    def _save(self):
        self.saved_step = self.step
        if self._view.members[0] == self.name:
            folder = f"folder-{len(self.world.written)}"
            self.world.written[folder] = (self.step, self.state)
            self.worker_state.submit(PendingCheckpoint(folder, self.step, {}))

    def _check(self):
        if self.worker_state.must_abort or self.world.now - self.answered > UNANSWERED_SECONDS:
            raise Aborted

    def _gather(self, value):
        world, view = self.world, self._view
        self.passes.end_pass()
        self._waiting_since = world.now
        call = world.collectives.setdefault((view.generation, next(self._calls)), Collective(len(view.members)))
        call.values[self.name] = value
        if len(call.values) == call.size:
            call.failed = world.spoil(view)
        while call.failed is None:
            neighbour = view.members[view.members.index(self.name) - 1]
            self._check()
            if {(view.generation, neighbour), neighbour} & world.closed:
                raise Aborted
            yield
        self._waiting_since = None
        if self.name in call.failed:
            raise Aborted
        return call.values


class World:
    """The cluster, the coordinator and the driver. It places workers, injects seeded faults, and checks the log."""

    def __init__(self, seed, min_workers, max_workers, steps, spare_a_holder, replica=1):
        """With `spare_a_holder`, no fault is allowed to touch the last sound worker that holds the committed state."""
        self.random, self.min_workers, self.max_workers, self.steps = (
            random.Random(seed),
            min_workers,
            max_workers,
            steps,
        )
        self.now, self._spare_a_holder, self._names, self._replica = 0.0, spare_a_holder, itertools.count(), replica
        self.fault_rate = self.lost_answers = self.connect_seconds = 0.0
        self.kinds, self.injected, self.full_disks, self.connections = CLEAN_FAULTS, Counter(), set(), 0
        self.workers, self.arrivals = [], [(0.0, None)] * (max_workers // replica)
        """When each missing replica comes, and the node that it was on if that is still there."""
        self.collectives, self.closed, self.written, self.checkpoint = {}, set(), {}, (0, "start")
        self.log, self.head, self.redone, self.recorded, self.faults = [], "start", 0, NO_STATE, 0
        self.granted = None
        self.events, self.stopping, self.reply, self.may_fail = [], False, None, False
        self.restart_coordinator()

    def run(self, seconds, until=None):
        deadline, until = self.now + seconds, until or (lambda: len(self.log) >= self.steps)
        while self.now < deadline and not until():
            self.now += TICK
            for arrival in [arrival for arrival in self.arrivals if arrival[0] <= self.now]:
                if self.granted is not None and len(self.workers) >= self.granted:
                    break  # as the launcher would
                self.arrivals.remove(arrival)
                self._place(arrival[1])
            if self.random.random() < self.fault_rate * TICK and self.workers:
                self._inject_fault()
            for worker in self.random.sample(self.workers, len(self.workers)):
                worker.tick()
            self.machine.tick(self.now)
            self._drive()
        return until()

    def restart_coordinator(self):
        self.machine = Membership(self.min_workers, self.max_workers, self.now, first_generation=round(self.now * 1000))

    def remove(self, worker, replace=True, noticed=True, failed=False):
        """A machine that loses power closes no socket, so its peers hang rather than fail."""
        self.workers.remove(worker)
        if noticed:
            self.closed.add(worker.name)
        siblings = [each for each in self.workers if each.replica == worker.replica]
        if failed:
            for sibling in siblings:
                sibling.dies_at = min(sibling.dies_at, self.now + 1)
        if replace and not siblings:
            self.arrivals.append((self.now + self.random.uniform(0, 6), worker.node if failed else None))

    def spoil(self, view):
        """A collective can succeed on some workers and fail on the others."""
        if self.random.random() >= self.fault_rate / 10:
            return set()
        return {name for name in view.members if self.random.random() < 0.5}

    def events_of(self, kind):
        return [event for event in self.events if event["event"] == kind]

    def _place(self, node):
        replica = f"r{next(self._names)}"
        if node is None or node in self.reply.avoided:
            node = f"node-{replica}"
        for number in range(self._replica):
            self.workers.append(Worker(self, f"{replica}w{number}", node, replica, self.random.uniform(0, 2)))

    def _inject_fault(self):
        self.faults += 1
        kind = self.random.choice(self.kinds)
        if kind == "coordinator":
            return self.restart_coordinator()
        count = self.random.choice([1, 1, 1, 2, len(self.workers) // 2, len(self.workers)])
        victims = self.random.sample(self.workers, 1 if kind in DIRTY_FAULTS else min(count, len(self.workers)))
        replicas = {victim.replica for victim in victims}
        whole_replicas = [worker for worker in self.workers if worker.replica in replicas]
        needs_a_witness = self._spare_a_holder or kind in DIRTY_FAULTS
        if needs_a_witness and not self._has_sound_holder(besides=whole_replicas):
            return None
        self.injected[kind] += 1
        for worker in whole_replicas if kind in ("kill", "vanish", "full disk") else victims:
            self._apply_fault(worker, kind, until=self.now + self.random.choice([0.3, 1, 3, 12, 40]))
        return None

    def _apply_fault(self, worker, kind, until):
        match kind:
            case "kill" | "vanish":
                self.remove(worker, noticed=kind == "kill")
            case "full disk":
                self.full_disks.add(worker.node)
                self.remove(worker, failed=True)
            case "notice":
                worker.worker_state.set(leaving=True)
            case "hang":
                worker.hung = True
            case "corrupt":
                worker.flaw = f"flaw-{self.faults}"
            case "raise":
                worker.error = f"Error{self.faults}"
            case _:
                name = {"freeze": "frozen", "wrong interface": "unreachable"}.get(kind, kind)
                setattr(worker, f"{name}_until", until)

    def _has_sound_holder(self, besides):
        latest = max((worker.worker_state.current.version.generation for worker in self.workers), default=0)
        given = max(worker.worker_state.current.generation for worker in self.workers)
        doomed = {each.replica for each in self.workers if each.hung or each.flaw or each.error}
        return any(
            worker not in besides
            and worker.worker_state.current.version.generation == latest == given
            and not (worker.worker_state.current.leaving or worker.worker_state.reply.leave or worker.replica in doomed)
            and max(worker.frozen_until, worker.cut_until) < self.now - 1
            and worker.dies_at == float("inf")
            for worker in self.workers
        )

    def _drive(self):
        self.reply = self.machine.poll(
            PollRequest(self.recorded, self.checkpoint[0], self.stopping, step=len(self.log), granted=self.granted)
        )
        assert self.may_fail or not self.reply.failure
        self.events += [event.to_json() for event in self.reply.events]
        for version, report in self.reply.reports:
            self.recorded = version
            line = {} if isinstance(report, GroupChanged) else vars(report)
            if line.get("event") == "resumed":
                assert line["step"] <= len(self.log), "the run went on from a step that was never committed"
                self.redone += len(self.log) - line["step"]
                del self.log[line["step"] :]
            elif line:
                assert (line["step"], line["parent"]) == (len(self.log) + 1, self.head), "a committed step was undone"
                assert self.min_workers <= line["workers"] <= self.max_workers
                self.log.append(line)
            self.head = line.get("state", self.head)
        for checkpoint in self.reply.checkpoints:
            assert checkpoint.step <= len(self.log), "a checkpoint holds a step that was never committed"
            self.checkpoint = max(self.checkpoint, self.written[checkpoint.folder])
