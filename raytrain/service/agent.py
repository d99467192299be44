"""The scheduler's agent, a Ray job that reports the cluster and asks its autoscaler for what the queue could use.

It talks to the scheduler through the storage, so the scheduler itself need not be on the cluster, and outlives it.
"""

import sys
import time
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import ray

from raytrain.cluster.capacity import capacity_of
from raytrain.cluster.compat import core as ray_compat
from raytrain.cluster.connection import joined
from raytrain.cluster.coordinator import NAMESPACE
from raytrain.cluster.grant import Need
from raytrain.errors import RaytrainError
from raytrain.process import return_to_own_home
from raytrain.service.allocator import Resources
from raytrain.service.cluster_view import FILE, OWNER_KEY, RUN_KEY, STORAGE_KEY, ClusterView, Holding
from raytrain.service.queue import Queue
from raytrain.storage import locate

HEARTBEAT_SECONDS = 5
_LOOK_SECONDS = 1
_ORPHANED_SECONDS = 120
_STAND_BACK_SECONDS = 3
_MOST_PLACEHOLDERS = 256


def serve(queue: Queue, agent: str) -> None:
    """Report until the scheduler has another agent, or has long been silent."""
    config = ray_compat.autoscaler_config()
    placeholders = _Placeholders()
    reported = None
    reported_at = heard_at = time.monotonic()
    state = queue.state()
    while state.agent == agent and time.monotonic() - heard_at < _ORPHANED_SECONDS:
        view = _look(queue, agent, config)
        if view != reported or time.monotonic() - reported_at > HEARTBEAT_SECONDS:
            view.changed(time=time.time()).write(queue.folder / FILE)
            reported = view
            reported_at = time.monotonic()
        placeholders.stand_for(state.unmet if view.capacity.growth != "none" else ())
        time.sleep(_LOOK_SECONDS)
        latest = queue.state()
        if latest.time != state.time:
            heard_at = time.monotonic()
        state = latest


def _look(queue: Queue, agent: str, config: dict[str, Any] | None) -> ClusterView:
    draining = ray_compat.draining_nodes()
    staying = (node for node in ray.nodes() if node["Alive"] and node["NodeID"] not in draining)
    nodes = {node["NodeID"]: _resources(node["Resources"]) for node in staying if node["Resources"].get("CPU")}
    own_job = ray.get_runtime_context().get_job_id()
    held: dict[tuple[str, str], Resources] = defaultdict(Resources)
    for job, node, resources in ray_compat.reservations():
        if job != own_job and node in nodes and any(_resources(resources)):
            held[job, node] = held[job, node].plus(_resources(resources))
    metadata = ray_compat.job_metadata() if held else {}
    coordinators = ray_compat.named_actors(NAMESPACE) if held else {}
    holdings = []
    for (job, node), amount in sorted(held.items()):
        keys = metadata.get(job, {})
        name = keys.get(RUN_KEY) or coordinators.get(job, "").rpartition("-")[0]
        queued = keys.get(STORAGE_KEY) == str(queue.storage)
        holder = name or f"Ray job {keys.get('job_submission_id', job)}"
        holdings.append(Holding(holder, queued, node, amount, keys.get(OWNER_KEY, "")))
    capacity = capacity_of(config, ray_compat.live_nodes())
    return ClusterView(agent=agent, nodes=nodes, holdings=tuple(holdings), capacity=capacity)


def _resources(amounts: dict[str, float]) -> Resources:
    return Resources(amounts.get("CPU", 0), amounts.get("GPU", 0))


class _Placeholders:
    """Placement groups that nothing will use. While they are pending, an autoscaler starts nodes for them.

    Runs are granted only nodes that are up, so an urgent one never waits for a spot instance that may not come. As soon
    as any placeholder is placed, all are removed for a while, and the room goes to whichever run is granted it.
    """

    def __init__(self) -> None:
        self._needs: Sequence[Need] = ()
        self._groups: list[Any] = []
        self._away_until = 0.0

    def stand_for(self, needs: Sequence[Need]) -> None:
        if any(ray.util.placement_group_table(group)["state"] != "PENDING" for group in self._groups):
            self._away_until = time.monotonic() + _STAND_BACK_SECONDS
        if time.monotonic() < self._away_until:
            needs = ()
        if needs == self._needs:
            return
        self._needs = needs
        for group in self._groups:
            ray.util.remove_placement_group(group)
        self._groups = []
        for need in needs:
            replica = {"CPU": need.replica * need.cpus, "GPU": need.replica * (need.gpus or 0)}
            # A minimum is one group, so that no node is started for a part of it.
            sizes = [need.least // need.replica] + [1] * ((need.most - need.least) // need.replica)
            for size in sizes[: _MOST_PLACEHOLDERS - len(self._groups)]:
                self._groups.append(ray.util.placement_group([replica] * size))


if __name__ == "__main__":
    return_to_own_home()
    try:
        with joined(show_worker_output=False):
            serve(Queue(locate(sys.argv[1])), agent=sys.argv[2])
    except RaytrainError as failure:
        sys.exit(f"Error: {failure}")
