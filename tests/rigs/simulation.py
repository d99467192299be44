"""The real `Membership` and `Seat` in simulated time, with workers whose whole state is the name of their last step.

Each step gets a new name and records its parent's, so the driver sees at once if a step that it was told is committed
is later dropped, repeated or replaced.
"""

import itertools
import random
from dataclasses import dataclass, field

from raytrain.cluster.member import UNANSWERED_SECONDS
from raytrain.cluster.membership import Membership
from raytrain.cluster.messages import NO_STATE, Beat, Poll
from raytrain.cluster.seat import Seat
from raytrain.training.manifest import Draft

TICK = 0.1


class Broken(Exception):
    pass


@dataclass
class Collective:
    size: int
    values: dict = field(default_factory=dict)
    failed: set | None = None
    """Once all have arrived, the workers on which it fails."""


class Worker:
    """`Member.serve`, as a generator that yields once a tick."""

    def __init__(self, world, name, loading):
        self.world, self.name, self.seat = world, name, Seat(Beat(name, node=name, replica=name))
        self.step, self.state, self.saved_step = 0, "start", 0
        self.frozen_until = self.cut_until = self.next_beat = 0.0
        self.answered, self.dead = world.now, False
        self.life = self._serve(world.now + loading)

    def tick(self):
        world = self.world
        if world.now < self.frozen_until:
            return
        if world.now >= max(self.next_beat, self.cut_until):
            self.next_beat = world.now + self.seat.directive.interval - 1e-6
            world.machine.hear(self.seat.beat(), world.now)
            if world.random.random() >= world.lost_answers:
                self.seat.obey(world.machine.direct(self.name))
                self.answered = world.now
        if next(self.life, "over") == "over":
            world.remove(self)

    def _serve(self, loaded):
        while self.world.now < loaded:
            yield
        self.seat.set(phase="ready")
        while not self.seat.directive.release:
            if view := self.seat.enter():
                self._view, self._calls = view, itertools.count()
                try:
                    yield from self._assemble(view)
                    yield from self._hold() if view.hold else self._train()
                    self.seat.exit(broke=False)
                except Broken:
                    self.seat.exit(broke=True)
                self.world.closed.add((view.generation, self.name))
            yield

    def _assemble(self, view):
        yield from self._gather(None)
        outbox = list(self.seat.outbox)
        if view.restore and view.members[0] == self.name:
            self.seat.forget_state()
            if self.world.checkpoint[0] >= self.step:
                self.step, self.state = self.world.checkpoint
                self.saved_step = self.step
            outbox = [((view.generation, -1), {"event": "resumed", "step": self.step, "state": self.state})]
        if view.behind:
            *state, outbox = (yield from self._gather((self.step, self.state, self.saved_step, outbox)))[
                view.members[0]
            ]
            if self.name in view.behind:
                self.step, self.state, self.saved_step = state
        self.seat.synced(list(outbox), self.step)

    def _train(self):
        while self.step < self.world.steps:
            if self.step % 10 == 0 and self.saved_step < self.step:
                self._save()
            yield
            self._check()
            shares = yield from self._gather((self.state, bool(self.seat.directive.end)))
            assert len({state for state, _ in shares.values()}) == 1, "workers with different states shared a step"
            self.step, parent, self.state = self.step + 1, self.state, f"{self.step + 1}@{self._view.generation}"
            self.seat.report({"step": self.step, "state": self.state, "parent": parent, "workers": len(shares)})
            self.seat.set(step_seconds=2 * TICK)
            if any(change for _, change in shares.values()):
                return
        while not (self.seat.must_abort or self.seat.directive.end):
            yield

    def _hold(self):
        self._save()
        yield from self._gather(None)
        self.seat.set(saved=True)

    def _save(self):
        self.saved_step = self.step
        if self._view.members[0] == self.name:
            folder = f"folder-{len(self.world.written)}"
            self.world.written[folder] = (self.step, self.state)
            self.seat.submit(Draft(folder, self.step, {}))

    def _check(self):
        if self.seat.must_abort or self.world.now - self.answered > UNANSWERED_SECONDS:
            raise Broken

    def _gather(self, value):
        world, view, began = self.world, self._view, self.world.now
        call = world.collectives.setdefault((view.generation, next(self._calls)), Collective(len(view.members)))
        call.values[self.name] = value
        if len(call.values) == call.size:
            call.failed = world.spoil(view)
        while call.failed is None:
            neighbour = view.members[view.members.index(self.name) - 1]
            self._check()
            if {(view.generation, neighbour), neighbour} & world.closed:
                raise Broken
            self.seat.set(waiting=world.now - began)
            yield
        self.seat.set(waiting=0.0)
        if self.name in call.failed:
            raise Broken
        return call.values


class World:
    def __init__(self, seed, least, most, steps, spare_a_holder):
        """With `spare_a_holder`, no fault is allowed to touch the last sound worker that holds the committed state."""
        self.random, self.least, self.most, self.steps = random.Random(seed), least, most, steps
        self.now, self._spare_a_holder, self._names = 0.0, spare_a_holder, itertools.count()
        self.fault_rate = self.lost_answers = 0.0
        self.workers, self.arrivals = [], [0.0] * most
        self.collectives, self.closed, self.written, self.checkpoint = {}, set(), {}, (0, "start")
        self.log, self.head, self.redone, self.taken, self.faults = [], "start", 0, NO_STATE, 0
        self.events, self.stopping, self.news = [], False, None
        self.restart_coordinator()

    def run(self, seconds, until=None):
        deadline, until = self.now + seconds, until or (lambda: len(self.log) >= self.steps)
        while self.now < deadline and not until():
            self.now += TICK
            for due in [due for due in self.arrivals if due <= self.now]:
                self.arrivals.remove(due)
                self.workers.append(Worker(self, f"w{next(self._names)}", self.random.uniform(0, 2)))
            if self.random.random() < self.fault_rate * TICK and self.workers:
                self._strike()
            for worker in self.random.sample(self.workers, len(self.workers)):
                worker.tick()
            self.machine.tick(self.now)
            self._drive()
        return until()

    def restart_coordinator(self):
        self.machine = Membership(self.least, self.most, self.now, first_generation=round(self.now * 1000))

    def remove(self, worker, replace=True, noticed=True):
        """A machine that loses power closes no socket, so its peers hang rather than fail."""
        self.workers.remove(worker)
        self.closed |= {worker.name} if noticed else set()
        self.arrivals += [self.now + self.random.uniform(0, 6)] * replace

    def spoil(self, view):
        """A collective can succeed on some workers and fail on the others."""
        if self.random.random() >= self.fault_rate / 10:
            return set()
        return {name for name in view.members if self.random.random() < 0.5}

    def _strike(self):
        self.faults += 1
        kind = self.random.choice(["kill", "kill", "vanish", "freeze", "cut", "notice", "coordinator"])
        if kind == "coordinator":
            return self.restart_coordinator()
        count = self.random.choice([1, 1, 1, 2, len(self.workers) // 2, len(self.workers)])
        victims = self.random.sample(self.workers, min(count, len(self.workers)))
        if self._spare_a_holder and not self._has_sound_holder(besides=victims):
            return None
        for worker in victims:
            until = self.now + self.random.choice([0.3, 1, 3, 12, 40])
            if kind in ("kill", "vanish"):
                self.remove(worker, noticed=kind == "kill")
            elif kind == "notice":
                worker.seat.set(leaving=True)
            else:
                setattr(worker, "frozen_until" if kind == "freeze" else "cut_until", until)
        return None

    def _has_sound_holder(self, besides):
        latest = max((worker.seat.now.stamp[0] for worker in self.workers), default=0)
        given = max(worker.seat.now.view for worker in self.workers)
        return any(
            worker not in besides
            and worker.seat.now.stamp[0] == latest == given
            and not worker.seat.now.leaving
            and max(worker.frozen_until, worker.cut_until) < self.now - 1
            for worker in self.workers
        )

    def _drive(self):
        self.news = self.machine.poll(Poll(self.taken, self.checkpoint[0], self.stopping, step=len(self.log)))
        assert not self.news.failure
        self.events += self.news.events
        for self.taken, line in self.news.reports:  # noqa: B020
            if line.get("event") == "resumed":
                assert line["step"] <= len(self.log), "the run went on from a step that was never committed"
                self.redone += len(self.log) - line["step"]
                del self.log[line["step"] :]
            elif line:
                assert (line["step"], line["parent"]) == (len(self.log) + 1, self.head), "a committed step was undone"
                assert self.least <= line["workers"] <= self.most
                self.log.append(line)
            self.head = line.get("state", self.head)
        for draft in self.news.drafts:
            assert draft.step <= len(self.log), "a checkpoint holds a step that was never committed"
            self.checkpoint = max(self.checkpoint, self.written[draft.folder])
