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
_GLANCE_SECONDS = 1.0


@dataclass(frozen=True)
class NodeType:
    resources: Resources
    most: float

    def holds(self, each: Resources) -> int:
        """How many times one such node has the resources `each`."""
        shares = (self.resources.get(name, 0) / amount for name, amount in each.items() if amount)
        return math.floor(min(shares) + _ROUNDING)


@dataclass(frozen=True)
class Capacity:
    growth: Literal["limited", "none", "unknown"]
    """With `none` there is no autoscaler, though someone may still add a node."""
    standing: tuple[NodeType, ...]
    """The nodes that are up, less those that `launchable` covers."""
    launchable: tuple[NodeType, ...] = ()
    most_launched: float = math.inf

    @property
    def has_gpus(self) -> bool | None:
        """Whether it has, or can start, a node with a GPU. None if that cannot be told."""
        if self.room_for({"GPU": 1}):
            return True
        return None if self.growth == "unknown" or self.is_empty else False

    @property
    def is_empty(self) -> bool:
        """It has no autoscaler, and none of its worker nodes has joined yet."""
        return self.growth == "none" and not self.total("CPU")

    def total(self, resource: str) -> float:
        return self.room_for({resource: _GRAIN}) * _GRAIN

    def room_for(self, each: Resources) -> float:
        """How many times the resources `each` fit, on one node each time, in the largest cluster that is known."""
        count, left = sum(kind.holds(each) * kind.most for kind in self.standing), self.most_launched
        for kind in sorted(self.launchable, key=lambda kind: kind.holds(each), reverse=True):
            if (nodes := min(kind.most, left)) and kind.holds(each):
                count += nodes * kind.holds(each)
                left = left if math.isinf(left) else left - nodes
        return count

    def refuse_the_impossible(self, cluster: Cluster, who: str) -> None:
        """Refuse workers that would never all be placed. `cluster.gpus` is a number by now."""
        least = cluster.workers[0]
        has = "can grow to" if self.growth == "limited" else "has"
        more = "raise the autoscaler's max_workers" if self.growth == "limited" else "add nodes"
        cure = f"Lower cluster.workers, cluster.cpus or cluster.gpus, or {more}."
        for name, amount in demand(cluster, least).items():
            if amount > self.total(name) + _ROUNDING:
                raise InputError(
                    f"{who} needs {amount:g} {name}s, and the cluster {has} only {self.total(name):g}. {cure}"
                )
        together = demand(cluster, cluster.replica)
        room = self.room_for(together) * cluster.replica
        if not room:
            wanted = " and ".join(f"{amount:g} {name}s" for name, amount in together.items() if amount)
            raise InputError(
                f"{who} needs {wanted} on one node, and no node has them. Lower cluster.replica or cluster.cpus."
            )
        if room < least:
            raise InputError(
                f"{who} needs {least} workers, and the nodes that the cluster {has} hold only {room:g}. {cure}"
            )


def demand(cluster: Cluster, workers: int) -> dict[str, float]:
    return {"CPU": workers * cluster.cpus, "GPU": workers * float(cluster.gpus)}


def capacity_of(config: Mapping[str, Any] | None, nodes: Sequence[LiveNode]) -> Capacity:
    """`config` is the autoscaler's. It is empty if the cluster has none, and None if it cannot be read."""
    present = tuple(NodeType(node.resources, 1) for node in nodes)
    if not config:
        return Capacity("unknown" if config is None else "none", present)
    launchable = {}
    for name, declared in config.get("available_node_types", {}).items():
        most = declared.get("max_workers", 0 if name == config.get("head_node_type") else math.inf)
        # A node that is up knows better: Ray counts the cores and the cards that the config leaves out.
        seen = [node.resources for node in nodes if node.node_type == name and not node.is_head]
        resources = seen[0] if seen else declared.get("resources") or {}
        if most and "CPU" not in resources and not seen:
            return Capacity("unknown", present)
        launchable[name] = NodeType(resources, most)
    standing = tuple(NodeType(node.resources, 1) for node in nodes if node.is_head or node.node_type not in launchable)
    return Capacity("limited", standing, tuple(launchable.values()), config.get("max_workers", math.inf))


def cluster_capacity(await_a_worker: bool = False) -> Capacity:
    """Of the cluster that this process has joined. One with no autoscaler shows its hardware only once a node is up."""
    config = ray_compat.autoscaler_config()
    capacity = capacity_of(config, ray_compat.live_nodes())
    if await_a_worker and capacity.is_empty:
        logging.getLogger("raytrain").warning("No node offers a CPU yet. Waiting for one, to see whether it has a GPU.")
        while capacity.is_empty:
            time.sleep(_GLANCE_SECONDS)
            capacity = capacity_of(config, ray_compat.live_nodes())
    return capacity
