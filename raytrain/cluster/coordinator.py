"""The coordinator actor. It holds nothing that heartbeats and polls cannot rebuild, so Ray may simply restart it."""

import time

import ray

from raytrain.distributed.messages import Heartbeat, HeartbeatReply, PollReply, PollRequest
from raytrain.distributed.strategies.base import Strategy

NAMESPACE = "raytrain"

_TICK_SECONDS = 0.02


class Coordinator:
    """A strategy's state machine, with a real clock."""

    def __init__(self, strategy: Strategy, min_workers: int, max_workers: int) -> None:
        now = time.monotonic()
        self._machine = strategy.make_state_machine(min_workers, max_workers, now)
        self._min_workers = min_workers
        self._ticked_at = now
        self._starved = False

    def heartbeat(self, heartbeat: Heartbeat) -> HeartbeatReply:
        now = time.monotonic()
        self._machine.on_heartbeat(heartbeat, now)
        if now - self._ticked_at > _TICK_SECONDS:  # a tick looks at every member, so not every heartbeat gets one
            self._tick()
        return self._machine.reply_for(heartbeat.member)

    def poll(self, request: PollRequest) -> PollReply:
        self._tick()
        reply = self._machine.poll(request)
        self._starved = reply.placed < self._min_workers and not request.stopping
        return reply

    def is_starved(self) -> bool:
        """Return whether this run holds too few slots in the cluster to train."""
        return self._starved

    def _tick(self) -> None:
        self._ticked_at = time.monotonic()
        self._machine.tick(self._ticked_at)


def another_run_is_starved(own_name: str) -> bool:
    """Ask the coordinators of the cluster's other runs whether any of those has too few slots to train."""
    calls = []
    for actor in ray.util.list_named_actors(all_namespaces=True):
        if actor["namespace"] == NAMESPACE and actor["name"] != own_name:
            try:
                calls.append(ray.get_actor(actor["name"], NAMESPACE).is_starved.remote())
            except ValueError:  # it has just ended
                continue
    try:
        return any(ray.get(calls, timeout=2))
    except ray.exceptions.RayError:
        return False
