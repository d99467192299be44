"""The cluster as the scheduler's agent reports it, in `.queue/cluster.json`."""

from collections.abc import Collection
from typing import NamedTuple

from raytrain.cluster.capacity import Capacity
from raytrain.service.allocator import Request, Resources
from raytrain.service.records import Record

FILE = "cluster.json"
RUN_KEY = "raytrain.run"
OWNER_KEY = "raytrain.owner"
STORAGE_KEY = "raytrain.storage"
"""These keys of a Ray job's metadata say which run of which queue it drives."""


class Holding(NamedTuple):
    """What one Ray job holds on one node."""

    holder: str
    """The name of a run, or the id of some other job."""
    queued: bool
    """Whether this queue's scheduler started it."""
    node: str
    resources: Resources
    owner: str = ""


class ClusterView(Record):
    """The nodes that are up and have had no notice, and who holds them."""

    agent: str
    time: float = 0.0
    nodes: dict[str, Resources]
    holdings: tuple[Holding, ...] = ()
    capacity: Capacity

    def free_of(self, holdings: Collection[Holding]) -> dict[str, Resources]:
        """Return what each node has beyond these holdings."""
        free = dict(self.nodes)
        for holding in holdings:
            free[holding.node] = free[holding.node].plus(holding.resources, -1)
        return free

    def held_by(self, request: Request) -> int:
        """Return for how many workers a run holds resources."""
        own = (each for each in self.holdings if each.queued and each.holder == request.name)
        return round(sum(each.resources.cpus for each in own) / request.need.cpus)

    def could_ever_hold(self, request: Request) -> bool:
        """Return whether a run's minimum fits in the largest cluster that is known to be possible."""
        each = {"CPU": request.replica.cpus, "GPU": request.replica.gpus}
        return self.capacity.growth == "unknown" or (
            self.capacity.room_for(each) * request.need.replica >= request.need.least
        )
