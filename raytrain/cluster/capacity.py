"""How far a cluster can grow. Ray does not say, so this comes from its autoscaler's config, or else is unknown."""

import logging
import math
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from raytrain.cluster.compat import core as ray_compat
from raytrain.cluster.compat.core import LiveNode
from raytrain.config.job import Cluster
from raytrain.errors import InputError

Resources = Mapping[str, float]

_ROUNDING = 1e-6
_GRAIN = 1 / 64
_POLL_SECONDS = 1.0


@dataclass(frozen=True)
class NodeType:
    """A kind of node, of which the cluster can have up to `max_nodes`."""

    resources: Resources
    max_nodes: float

    def holds(self, each: Resources) -> int:
        """Return how many times the resources `each` fit on one such node."""
        shares = (self.resources.get(name, 0) / amount for name, amount in each.items() if amount)
        return math.floor(min(shares) + _ROUNDING)


@dataclass(frozen=True)
class Capacity:
    """The largest cluster that is known to be possible."""

    growth: Literal["limited", "none", "unknown"]
    """Whether an autoscaler can add nodes. With `none` there is no autoscaler, though someone may still add a node."""
    fixed: tuple[NodeType, ...]
    """The nodes that are up, apart from those that `launchable` already counts."""
    launchable: tuple[NodeType, ...] = ()
    max_launched: float = math.inf
    """The autoscaler's limit on its nodes of all types together."""

    @property
    def has_gpus(self) -> bool | None:
        """Whether the cluster has, or can start, a node with a GPU. This is None if that cannot be told."""
        if self.room_for({"GPU": 1}):
            return True
        return None if self.growth == "unknown" or self.is_empty else False

    @property
    def is_empty(self) -> bool:
        """Whether the cluster has no autoscaler, and none of its worker nodes has joined yet."""
        return self.growth == "none" and not self.total("CPU")

    def total(self, resource: str) -> float:
        """Return how much of a resource, such as `CPU`, the largest cluster has."""
        return self.room_for({resource: _GRAIN}) * _GRAIN

    def room_for(self, each: Resources) -> float:
        """Return how many times the resources `each` fit in the largest cluster, on one node each time."""
        count = sum(kind.holds(each) * kind.max_nodes for kind in self.fixed)
        left = self.max_launched
        for kind in sorted(self.launchable, key=lambda kind: kind.holds(each), reverse=True):
            nodes = min(kind.max_nodes, left)
            if nodes and kind.holds(each):
                count += nodes * kind.holds(each)
                if not math.isinf(left):
                    left -= nodes
        return count

    def check_fits(self, cluster: Cluster, who: str) -> None:
        """Raise `InputError` if the fewest workers could never all be placed. `cluster.gpus` must be a number."""
        min_workers = cluster.workers[0]
        has = "can grow to" if self.growth == "limited" else "has"
        more = "raise the autoscaler's max_workers" if self.growth == "limited" else "add nodes"
        advice = f"Lower cluster.workers, cluster.cpus or cluster.gpus, or {more}."
        for name, amount in demand(cluster, min_workers).items():
            if amount > self.total(name) + _ROUNDING:
                raise InputError(
                    f"{who} needs {amount:g} {name}s, and the cluster {has} only {self.total(name):g}. {advice}"
                )
        together = demand(cluster, cluster.replica)
        room = self.room_for(together) * cluster.replica
        if not room:
            wanted = " and ".join(f"{amount:g} {name}s" for name, amount in together.items() if amount)
            raise InputError(
                f"{who} needs {wanted} on one node, and no node has them. Lower cluster.replica or cluster.cpus."
            )
        if room < min_workers:
            raise InputError(
                f"{who} needs {min_workers} workers, and the nodes that the cluster {has} hold only {room:g}. {advice}"
            )


def demand(cluster: Cluster, workers: int) -> dict[str, float]:
    """Return the resources that this many workers reserve together."""
    return {"CPU": workers * cluster.cpus, "GPU": workers * float(cluster.gpus)}


def capacity_of(config: Mapping[str, Any] | None, nodes: Sequence[LiveNode]) -> Capacity:
    """Work out the capacity from the autoscaler's config, which is empty if there is none and None if unreadable."""
    present = tuple(NodeType(node.resources, 1) for node in nodes)
    if not config:
        return Capacity("unknown" if config is None else "none", present)
    launchable = {}
    for name, declared in config.get("available_node_types", {}).items():
        max_nodes = declared.get("max_workers", 0 if name == config.get("head_node_type") else math.inf)
        # A node that is up knows better: Ray counts the cores and the cards that the config leaves out.
        seen = [node.resources for node in nodes if node.node_type == name and not node.is_head]
        resources = seen[0] if seen else declared.get("resources") or {}
        if max_nodes and "CPU" not in resources and not seen:
            return Capacity("unknown", present)
        launchable[name] = NodeType(resources, max_nodes)
    fixed = tuple(NodeType(node.resources, 1) for node in nodes if node.is_head or node.node_type not in launchable)
    return Capacity("limited", fixed, tuple(launchable.values()), config.get("max_workers", math.inf))


def cluster_capacity(await_a_worker: bool = False) -> Capacity:
    """Return the capacity of the cluster that this process has joined.

    One with no autoscaler shows its hardware only once a worker node is up, and `await_a_worker` waits for that.
    """
    config = ray_compat.autoscaler_config()
    capacity = capacity_of(config, ray_compat.live_nodes())
    if await_a_worker and capacity.is_empty:
        logging.getLogger("raytrain").warning("No node offers a CPU yet. Waiting for one, to see whether it has a GPU.")
        while capacity.is_empty:
            time.sleep(_POLL_SECONDS)
            capacity = capacity_of(config, ray_compat.live_nodes())
    return capacity
