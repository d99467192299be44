"""The actor around the state machine. It holds nothing that beats cannot rebuild, so Ray may simply restart it."""

import time

import ray

from raytrain.distributed.gang import GangMembership
from raytrain.distributed.membership import Membership
from raytrain.distributed.messages import Heartbeat, HeartbeatReply, PollReply, PollRequest

NAMESPACE = "raytrain"

_TICK_SECONDS = 0.02


class Coordinator:
    def __init__(self, least: int, most: int, gang: bool) -> None:
        now = time.monotonic()
        self._machine = (
            GangMembership(least, now) if gang else Membership(least, most, now, time.time_ns() // 1_000_000)
        )
        self._least, self._ticked, self._starved = least, now, False

    def beat(self, beat: Heartbeat) -> HeartbeatReply:
        now = time.monotonic()
        self._machine.hear(beat, now)
        if now - self._ticked > _TICK_SECONDS:  # a tick looks at every member, so not one for each beat
            self._tick()
        return self._machine.direct(beat.member)

    def poll(self, poll: PollRequest) -> PollReply:
        self._tick()
        news = self._machine.poll(poll)
        self._starved = news.placed < self._least and not poll.stopping
        return news

    def is_starved(self) -> bool:
        return self._starved

    def _tick(self) -> None:
        self._ticked = time.monotonic()
        self._machine.tick(self._ticked)


def another_run_is_starved(own_name: str) -> bool:
    questions = []
    for actor in ray.util.list_named_actors(all_namespaces=True):
        if actor["namespace"] == NAMESPACE and actor["name"] != own_name:
            try:
                questions.append(ray.get_actor(actor["name"], NAMESPACE).is_starved.remote())
            except ValueError:  # it has just ended
                continue
    try:
        return any(ray.get(questions, timeout=2))
    except ray.exceptions.RayError:
        return False
