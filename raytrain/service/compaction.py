"""Moving small workers off a node, so that a replica which needs the whole node can be placed."""

from collections import defaultdict
from collections.abc import Mapping, Sequence

from raytrain.service.allocator import Request, Resources, nodes_to_vacate
from raytrain.service.cluster_view import ClusterView

_PATIENCE_SECONDS = 5
_LONGEST_SECONDS = 180


class Compactor:
    """Clears nodes for one run at a time, and keeps them clear until that run has its workers."""

    def __init__(self) -> None:
        self.beneficiary: str | None = None
        self.nodes: frozenset[str] = frozenset()
        self.in_the_way: set[str] = set()
        """The runs that still hold something on those nodes."""
        self._since = 0.0
        self._stuck_since: dict[str, float] = {}

    def update(self, line: Sequence[Request], grants: Mapping[str, int], view: ClusterView, now: float) -> None:
        self._choose_nodes(line, grants, view, now)
        self.in_the_way = {each.holder for each in view.holdings if each.node in self.nodes} - {self.beneficiary}

    def _choose_nodes(self, line: Sequence[Request], grants: Mapping[str, int], view: ClusterView, now: float) -> None:
        missing = {
            request.name: grants[request.name] - view.held_by(request) for request in line if grants[request.name]
        }
        if self.beneficiary:
            is_short = missing.get(self.beneficiary, 0) > 0
            if is_short and self.nodes <= view.nodes.keys() and now - self._since < _LONGEST_SECONDS:
                return
            self.beneficiary = None
            self.nodes = frozenset()
            self._stuck_since = {}
        if any(view.held_by(request) > grants[request.name] for request in line):
            return  # a run that is shrinking may yet free the right nodes
        wanted = {
            request.name: _nodes_for(request, missing[request.name], line, view)
            for request in line
            if missing.get(request.name, 0) > 0
        }
        self._stuck_since = {name: self._stuck_since.get(name, now) for name, nodes in wanted.items() if nodes}
        for name, since in self._stuck_since.items():
            if now - since >= _PATIENCE_SECONDS:
                self.beneficiary = name
                self.nodes = wanted[name]
                self._since = now
                return

    def vacate(self, name: str) -> tuple[str, ...]:
        """Return the nodes that a run must keep off."""
        return () if name == self.beneficiary else tuple(sorted(self.nodes))


def _nodes_for(request: Request, workers: int, line: Sequence[Request], view: ClusterView) -> frozenset[str]:
    """Only runs with smaller replicas are moved, so two runs never push each other back and forth."""
    size = request.replica.gpus, request.replica.cpus
    smaller = {each.name for each in line if (each.replica.gpus, each.replica.cpus) < size}
    movable: dict[str, Resources] = defaultdict(Resources)
    staying = set()
    for holding in view.holdings:
        if holding.queued and holding.holder in smaller:
            movable[holding.node] = movable[holding.node].plus(holding.resources)
        elif holding.queued and holding.holder != request.name:
            staying.add(holding.node)
    movable = {node: held for node, held in movable.items() if node not in staying}
    return nodes_to_vacate(request.replica, workers // request.need.replica, view.free_of(view.holdings), movable)
