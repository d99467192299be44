"""The workers that a run's coordinator knows of, and which of them may stay.

A worker that is silent is *presumed dead*, and may rejoin if it is heard from again. One that is no longer needed is
*released*, and exits. One that has hung, failed or diverged is *expelled*. Ray Train restarts a replica as a whole, so
the rest of an expelled worker's replica is *evicted*: those workers leave in good order first. If the run holds more
workers than the queue grants it, whole replicas *yield*: they leave as if they had had notice.
"""

from collections.abc import Collection, Iterator
from dataclasses import dataclass

from raytrain.distributed.messages import NO_STATE, Heartbeat, HeartbeatReply, StateVersion


@dataclass
class Member:
    """A worker that is believed to be alive, whether or not it is in the current view."""

    heartbeat: Heartbeat
    heard_at: float
    announced: StateVersion | None = None
    """The version that it held at its last `joined` event, so that a repeated attempt to join makes no new event."""
    evicted: bool = False

    @property
    def name(self) -> str:
        return self.heartbeat.member


class Roster:
    """The members in order of arrival, and the names of those that have gone."""

    def __init__(self) -> None:
        self.stopping = False
        self.draining_nodes: frozenset[str] = frozenset()
        self._members: dict[str, Member] = {}
        self._presumed_dead: set[str] = set()
        self._released: set[str] = set()
        self._expelled: dict[str, str] = {}  # the replica of each expelled worker
        self._to_kill: set[str] = set()
        self._leaving_replicas: set[str] = set()
        self._yielding_replicas: set[str] = set()

    def __contains__(self, name: str) -> bool:
        return name in self._members

    def __getitem__(self, name: str) -> Member:
        return self._members[name]

    def __iter__(self) -> Iterator[Member]:
        """Members may be removed on the way."""
        return iter(list(self._members.values()))

    def __len__(self) -> int:
        return len(self._members)

    def hear(self, heartbeat: Heartbeat, now: float) -> None:
        """Note the heartbeat of a worker that has not been released."""
        self._presumed_dead.discard(heartbeat.member)
        member = self._members.setdefault(heartbeat.member, Member(heartbeat, now))
        member.heartbeat = heartbeat
        member.heard_at = now
        if heartbeat.leaving:
            self._leaving_replicas.add(heartbeat.replica)

    # Who stays

    def heartbeats(self) -> list[Heartbeat]:
        return [member.heartbeat for member in self]

    def stays(self, member: Member) -> bool:
        """Return whether a worker may go on training, which it may not if it has had notice or the run is stopping."""
        heartbeat = member.heartbeat
        has_notice = heartbeat.replica in self._leaving_replicas or heartbeat.node in self.draining_nodes
        return not (self.stopping or member.evicted or has_notice)

    def all_stay(self, members: list[Member]) -> bool:
        return all(map(self.stays, members))

    def staying(self) -> list[Member]:
        return list(filter(self.stays, self))

    def ready(self) -> list[Member]:
        """Return the workers that stay and are between views."""
        return [member for member in self.staying() if member.heartbeat.phase == "ready"]

    def holders(self, committed: StateVersion) -> list[Member]:
        """Return the workers between views that hold the latest state, with those that stay first.

        There are none if even that state is older than what was committed.
        """
        ready = [member for member in self if member.heartbeat.phase == "ready"]
        latest = max((member.heartbeat.version for member in ready), default=NO_STATE)
        if latest == NO_STATE or latest < committed:
            return []
        holders = [member for member in ready if member.heartbeat.version == latest]
        return sorted(holders, key=self.stays, reverse=True)

    # Who goes

    def presume_dead(self, name: str) -> None:
        self._presumed_dead.add(name)
        del self._members[name]

    def is_presumed_dead(self, name: str) -> bool:
        return name in self._presumed_dead

    def release(self, name: str, kill: bool = False) -> None:
        """Remove a worker for good. Its later heartbeats are ignored, and it is told to exit."""
        self._released.add(name)
        if kill:
            self._to_kill.add(name)
        del self._members[name]

    def is_released(self, name: str) -> bool:
        return name in self._released

    def expel(self, name: str, kill: bool = False) -> None:
        """Release a worker that is at fault, and evict the rest of its replica."""
        replica = self._expelled[name] = self[name].heartbeat.replica
        self.release(name, kill)
        for member in self._of_replica(replica):
            member.evicted = True

    def reply_for_released(self, name: str) -> HeartbeatReply:
        if any(member.evicted for member in self._of_replica(self._expelled.get(name))):
            return HeartbeatReply()  # its exit would end the rest of its replica, which may have to save first
        return HeartbeatReply(release=True, kill=name in self._to_kill)

    def yield_down_to(self, workers: int, heard_since: float, in_view: Collection[str]) -> None:
        """Have replicas leave until only this many workers stay. Those with the oldest state, or none, go first.

        Only workers that were heard since that time count, so that one that has just died does not beside its heir.
        """
        staying = [member for member in self.staying() if member.heard_at >= heard_since]
        staying.sort(key=lambda member: member.heartbeat.version.generation, reverse=True)
        while len(staying) > workers:
            replica = staying[-1].heartbeat.replica
            self._leaving_replicas.add(replica)
            self._yielding_replicas.add(replica)
            leaving = self._of_replica(replica)
            staying = [member for member in staying if member.heartbeat.replica != replica]
            if all(member.heartbeat.version == NO_STATE and member.name not in in_view for member in leaving):
                for member in leaving:  # or the slots would be free only once the model had loaded
                    self.release(member.name, kill=True)

    def yields(self, member: Member) -> bool:
        return member.heartbeat.replica in self._yielding_replicas

    def _of_replica(self, replica: str | None) -> list[Member]:
        return [member for member in self if member.heartbeat.replica == replica]
