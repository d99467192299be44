"""The coordinator's state machine for `train.shard`, in which only a whole replica holds the state.

It shows each replica to a `Membership` as one member, whose heartbeat is made from those of all its workers. A view's
members are then replicas, and each of their workers gets the same reply.
"""

import dataclasses

from raytrain.distributed.membership import Membership
from raytrain.distributed.messages import Heartbeat, HeartbeatReply, PollReply, PollRequest
from raytrain.distributed.protocols import StateMachine
from raytrain.runs import events

_LOST_PEER_SECONDS = 3.0
"""A worker's collective fails when its peer dies. For this long, its error waits to see whether that was the cause."""


@dataclasses.dataclass
class _Replica:
    heartbeats: dict[int, Heartbeat] = dataclasses.field(default_factory=dict)
    """The latest of each worker, by its shard."""
    unheard: set[int] = dataclasses.field(default_factory=set)
    """The workers that have sent nothing since the replica's last heartbeat. It is silent if any of them is."""
    failed_at: float | None = None


class ReplicaMembership(StateMachine):
    """Puts whole replicas into views. It counts in workers, as the driver does."""

    def __init__(self, replica_size: int, membership: Membership) -> None:
        """`membership` counts in replicas."""
        self._size = replica_size
        self._membership = membership
        self._replicas: dict[str, _Replica] = {}
        self._replica_of: dict[str, str] = {}

    def on_heartbeat(self, heartbeat: Heartbeat, now: float) -> None:
        name = self._replica_of[heartbeat.member] = heartbeat.leader
        replica = self._replicas.setdefault(name, _Replica(unheard=set(range(self._size))))
        replica.heartbeats[heartbeat.shard] = heartbeat
        replica.unheard.discard(heartbeat.shard)
        if heartbeat.failure and replica.failed_at is None:
            replica.failed_at = now
        if replica.unheard:
            return
        replica.unheard = set(range(self._size))
        merged = _as_one([replica.heartbeats[shard] for shard in range(self._size)])
        if replica.failed_at is not None and now - replica.failed_at < _LOST_PEER_SECONDS:
            merged = dataclasses.replace(merged, failure=None)
        self._membership.on_heartbeat(merged, now)

    def reply_for(self, name: str) -> HeartbeatReply:
        replica = self._replica_of[name]
        return self._membership.reply_for(replica) if self._membership.knows(replica) else HeartbeatReply()

    def poll(self, request: PollRequest) -> PollReply:
        granted = None if request.granted is None else request.granted // self._size
        reply = self._membership.poll(dataclasses.replace(request, granted=granted))
        return dataclasses.replace(
            reply,
            events=list(map(self._in_workers, reply.events)),
            workers=reply.workers * self._size,
            placed=reply.placed * self._size,
        )

    def tick(self, now: float) -> None:
        self._membership.tick(now)

    def _in_workers(self, event: events.Event) -> events.Event:
        if isinstance(event, events.WorkerJoined | events.CannotConnect) and event.workers:
            return dataclasses.replace(event, workers=event.workers * self._size)
        return event


def _as_one(workers: list[Heartbeat]) -> Heartbeat:
    """Return a replica's heartbeat. It has come only as far as its slowest worker, and has the faults of them all."""
    first = workers[0]
    phases = {worker.phase for worker in workers}
    phase = "working" if "working" in phases else "loading" if "loading" in phases else "ready"
    slowest = min(workers, key=lambda worker: worker.version)
    failures = [worker.failure for worker in workers if worker.failure]
    return dataclasses.replace(
        first,
        phase=phase,  # type: ignore[arg-type]
        activity="storage" if any(worker.activity == "storage" for worker in workers) else first.activity,
        generation=min(worker.generation for worker in workers),
        aborted=any(worker.aborted for worker in workers),
        reason=max((worker.reason for worker in workers), key=len),
        version=slowest.version,
        step=slowest.step,
        saved=all(worker.saved for worker in workers),
        leaving=any(worker.leaving for worker in workers),
        waiting=max(worker.waiting for worker in workers),
        connecting=any(worker.connecting for worker in workers),
        computing=min(worker.computing for worker in workers),
        failure=failures[0] if failures else None,
    )
