"""How long a worker may be silent or hung, or a view stuck, before the coordinator gives up on it."""

from collections.abc import Collection
from dataclasses import dataclass

from raytrain.distributed.messages import Heartbeat

HUNG_SECONDS = 10.0
"""A worker counts as hung only if it has held the others up for at least this long."""
LONG_HUNG_SECONDS = 1800.0
"""The same limit for work on storage, and for a worker that nobody waits for."""
CONNECTING_SECONDS = 200.0
"""How long a view may take to connect. Each backend gives up by itself before this."""

_MAX_SILENCE_SECONDS = 120.0
_MAX_LENIENCY = 16.0
_LENIENCY_HALF_LIFE_SECONDS = 600.0


@dataclass
class FailureDetector:
    """The time limits of an elastic run, in seconds.

    Heartbeats come from a thread of their own, so a slow step is not silence. The limits still grow with the step time,
    since a pause that is short beside a step costs little. They also double after each false alarm, for a while.
    """

    members: int = 1
    step_seconds: float = 0.0
    leniency: float = 1.0
    """The factor by which false alarms have raised the limits."""
    long_hung_seconds: float = LONG_HUNG_SECONDS
    single_worker: bool = False
    """Whether the run can have only one worker, for which nobody ever waits."""

    @property
    def interval(self) -> float:
        """The time between a worker's heartbeats. It is longer in a large group, to spare the coordinator."""
        if self.single_worker and self.step_seconds:
            return 0.5
        return max(0.1, self.members / 500)

    def silence_limit(self, corroborated: bool) -> float:
        """Return how long a worker may be silent. A silence is `corroborated` if a collective has just failed."""
        if corroborated:
            return 5 * self.interval * self.leniency
        first_step = self.step_seconds == 0  # it may compile, or load a library with the interpreter locked
        usual = 10.0 if first_step else max(15 * self.interval, 3 * self.step_seconds)
        return min(usual * self.leniency, _MAX_SILENCE_SECONDS)

    @property
    def loading_silence_limit(self) -> float:
        """How long a worker may be silent while it loads its libraries and its model."""
        return 30.0 * self.leniency

    @property
    def stuck_limit(self) -> float:
        """How long all members may wait in one collective, or one may take to notice that its view is over."""
        return max(10.0, 5 * self.step_seconds) * self.leniency

    def is_hung(self, heartbeat: Heartbeat, group: Collection[Heartbeat], left_behind: bool) -> bool:
        """Return whether a worker is far into one pass while others wait for it, or have gone on without it.

        The limit follows the longest pass that any worker has finished. So if the pass was only long, the worker that
        takes it over finishes it, and the same mistake is not made again.
        """
        if heartbeat.computing < HUNG_SECONDS:
            return False
        if heartbeat.computing > self.long_hung_seconds:
            self.long_hung_seconds *= 2  # it may be the job that is so slow
            return True
        if heartbeat.activity == "storage":
            return False
        longest_step = max(each.longest_passes.get("step", 0.0) for each in group)
        longest_of_activity = max(each.longest_passes.get(heartbeat.activity, 0.0) for each in group)
        if longest_of_activity:
            usual = longest_of_activity
        elif longest_step:  # until a pass of an evaluation has been timed, it may be one that writes hundreds of tokens
            usual = 40 * longest_step
        else:
            usual = 12.0
        limit = max(HUNG_SECONDS, 5 * usual, 3 * self.step_seconds)
        return heartbeat.computing > limit and (left_behind or any(each.waiting > 0.9 * limit for each in group))

    def on_false_alarm(self) -> None:
        """Raise the limits, because something that was given up on was only slow."""
        self.leniency = min(2 * self.leniency, _MAX_LENIENCY)

    def elapse(self, seconds: float) -> None:
        """Let the limits fall back towards their usual values."""
        self.leniency = max(1.0, self.leniency * 0.5 ** (seconds / _LENIENCY_HALF_LIFE_SECONDS))
