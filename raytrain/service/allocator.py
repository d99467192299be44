"""Who gets how many workers. These functions are pure, so tests and the simulation run them with no cluster.

Minimums go by priority and then by age, and what is left is shared equally among owners. The whole allocation is made
afresh each time. So a small run may use room that an earlier, larger one cannot yet use, and is paused as soon as that
one fits: nothing that arrives later, at the same priority, can delay a run.
"""

import math
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

from raytrain.cluster.grant import Need

EVERYONE = "*"
"""The key of the cap that holds for each owner who has none of their own."""
GROWTH_DELAY_SECONDS = 5.0

_ROUNDING = 1e-6


class Resources(NamedTuple):
    """What a node has, or what something holds of it."""

    cpus: float = 0
    gpus: float = 0

    def plus(self, other: "Resources", times: float = 1) -> "Resources":
        return Resources(self.cpus + times * other.cpus, self.gpus + times * other.gpus)

    def holds(self, each: "Resources") -> int:
        """Return how many times `each` fits in this."""
        shares = (has / needs for has, needs in zip(self, each, strict=True) if needs)
        return max(math.floor(min(shares) + _ROUNDING), 0)


@dataclass(frozen=True)
class Request:
    """A run's claim on the cluster."""

    name: str
    owner: str
    priority: int
    arrival: float
    need: Need

    @property
    def worker(self) -> Resources:
        return Resources(self.need.cpus, self.need.gpus or 0)

    @property
    def replica(self) -> Resources:
        return Resources().plus(self.worker, self.need.replica)


class Shortfall(NamedTuple):
    """Why a run did not get its minimum."""

    cause: Literal["cap", "room"]
    available: int
    """How many workers its owner's cap, or the cluster, had left when its turn came."""


class Decision(NamedTuple):
    workers: dict[str, int]
    """The workers of every run, by its name."""
    shortfalls: dict[str, Shortfall]
    """An entry for each run that waits, in the order of the line."""


def in_line(requests: Iterable[Request]) -> list[Request]:
    return sorted(requests, key=lambda request: (-request.priority, request.arrival, request.name))


def cap_of(owner: str, caps: Mapping[str, int]) -> float:
    return caps.get(owner, caps.get(EVERYONE, math.inf))


def allocate(requests: Iterable[Request], nodes: Sequence[Resources], caps: Mapping[str, int]) -> Decision:
    """Share out what is free on these nodes. `caps` has the most workers that an owner may have in all."""
    line = in_line(requests)
    shares = _Shares(nodes, caps)
    shortfalls = {}
    for request in line:
        if shortfall := shares.give(request, request.need.least):
            shortfalls[request.name] = shortfall
    growing = [request for request in line if request.name not in shortfalls]
    while growing := [each for each in growing if shares.workers[each.name] + each.need.step <= each.need.most]:
        # The owner who has least goes next, with the most urgent of their runs, and of those the smallest.
        owner = min((request.owner for request in growing), key=shares.of)
        own = (request for request in growing if request.owner == owner)
        request = min(own, key=lambda each: (-each.priority, shares.workers[each.name]))
        if shares.give(request, request.need.step):
            growing.remove(request)
    return Decision({request.name: shares.workers[request.name] for request in line}, shortfalls)


class _Shares:
    """An allocation in the making. Each replica is fitted on a node, which shows that the whole can be placed."""

    def __init__(self, nodes: Sequence[Resources], caps: Mapping[str, int]) -> None:
        self.workers = Counter[str]()
        self._free = Counter(nodes)  # most nodes are alike, so they are counted and not listed
        self._total = Resources(sum(node.cpus for node in nodes), sum(node.gpus for node in nodes))
        self._caps = caps
        self._owners_workers = Counter[str]()
        self._owners_resources: dict[str, Resources] = {}

    def of(self, owner: str) -> float:
        """Return an owner's share of the resource that they hold most of, as in dominant resource fairness."""
        held = self._owners_resources.get(owner, Resources())
        return round(max((has / total for has, total in zip(held, self._total, strict=True) if total), default=0), 9)

    def give(self, request: Request, workers: int) -> Shortfall | None:
        """Give a run this many more workers, or none and return why."""
        below_cap = cap_of(request.owner, self._caps) - self._owners_workers[request.owner]
        if workers > below_cap:
            return Shortfall("cap", int(below_cap))
        replica = request.replica
        room = request.need.replica * sum(node.holds(replica) * count for node, count in self._free.items())
        if workers > room:
            return Shortfall("room", room)
        for _ in range(workers // request.need.replica):
            fullest = min((node for node in self._free if node.holds(replica)), key=lambda node: (node.gpus, node.cpus))
            self._free[fullest.plus(replica, -1)] += 1
            self._free -= Counter([fullest])
        self.workers[request.name] += workers
        self._owners_workers[request.owner] += workers
        held = self._owners_resources.get(request.owner, Resources())
        self._owners_resources[request.owner] = held.plus(request.worker, workers)
        return None


class GrowthDamper:
    """Holds back more workers for a run that has some, until they have been on offer for a while.

    A worker takes seconds to start, which is wasted if its slot is taken again at once. A cut is never held back.
    """

    def __init__(self, granted: Mapping[str, int]) -> None:
        self._granted = dict(granted)
        self._offered_since: dict[str, float] = {}

    def grants(self, offered: Mapping[str, int], now: float) -> dict[str, int]:
        growing = [name for name, workers in offered.items() if 0 < self._granted.get(name, 0) < workers]
        self._offered_since = {name: self._offered_since.get(name, now) for name in growing}
        held_back = [name for name in growing if now - self._offered_since[name] < GROWTH_DELAY_SECONDS]
        self._granted = dict(offered) | {name: self._granted[name] for name in held_back}
        return dict(self._granted)


def nodes_to_vacate(
    replica: Resources, count: int, free: Mapping[str, Resources], movable: Mapping[str, Resources]
) -> frozenset[str]:
    """Return the nodes that other runs must leave for `count` replicas to fit. That is none if it would not help.

    Ray spreads small workers over the nodes, so there may be room enough in all and too little on any one.
    """
    missing = count - sum(room.holds(replica) for room in free.values())
    chosen = set()
    for node in sorted(movable, key=lambda node: (movable[node].gpus, movable[node].cpus, node)):
        gain = free[node].plus(movable[node]).holds(replica) - free[node].holds(replica)
        if missing > 0 and gain:
            chosen.add(node)
            missing -= gain
    return frozenset(chosen if missing <= 0 else ())


def unmet_needs(requests: Iterable[Request], held: Mapping[str, int], caps: Mapping[str, int]) -> list[Need]:
    """Return the further workers that each run could use on a cluster without limit, in the order of the line."""
    used = Counter[str]()
    unmet = []
    for request in in_line(requests):
        need = request.need
        wished = need.within(cap_of(request.owner, caps) - used[request.owner])
        used[request.owner] += wished
        has = held.get(request.name, 0) // need.replica * need.replica
        if wished > has:
            least = need.least - has if has < need.least else need.replica
            unmet.append(Need(least, wished - has, need.replica, need.replica, need.cpus, need.gpus))
    return unmet
