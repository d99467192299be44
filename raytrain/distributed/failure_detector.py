"""How long a worker may be silent or hung, or a group stuck, before it is given up on."""

from collections.abc import Collection
from dataclasses import dataclass

from raytrain.distributed.messages import Heartbeat

HUNG_SECONDS = 10.0
"""The least time for which one worker must hold the others up to count as hung."""
UNHURRIED_SECONDS = 1800.0
"""The same for work on storage, and for a worker that nobody waits for."""
CONNECTING_SECONDS = 200.0
"""Each backend gives up by itself before this."""

_LONGEST_SILENCE = 120.0
_MOST_LENIENT = 16.0
_LENIENCY_HALF_LIFE = 600.0


@dataclass
class FailureDetector:
    """Beats come from a thread of their own, so a slow step is not silence. The limits still grow with the step time,
    since a pause that is short beside a step costs little, and they double each time a worker given up on comes back.
    """

    members: int = 1
    step_seconds: float = 0.0
    leniency: float = 1.0
    unhurried: float = UNHURRIED_SECONDS
    lone: bool = False
    """Whether the run can have but one worker, for which nobody ever waits."""

    @property
    def interval(self) -> float:
        """Between one worker's beats. In a large group they are spread out, to spare the coordinator."""
        return 0.5 if self.lone and self.step_seconds else max(0.1, self.members / 500)

    def silence(self, corroborated: bool) -> float:
        """`corroborated`: a collective has just failed, so somebody is surely gone."""
        if corroborated:
            return 5 * self.interval * self.leniency
        first_step = self.step_seconds == 0  # it may compile, or load a library with the interpreter locked
        usual = 10.0 if first_step else max(15 * self.interval, 3 * self.step_seconds)
        return min(usual * self.leniency, _LONGEST_SILENCE)

    @property
    def loading_silence(self) -> float:
        return 30.0 * self.leniency

    @property
    def stuck(self) -> float:
        """For every member at once to wait in a collective, or for one to notice that its view is over."""
        return max(10.0, 5 * self.step_seconds) * self.leniency

    def is_hung(self, beat: Heartbeat, group: Collection[Heartbeat], left_behind: bool) -> bool:
        """A worker is hung if it is far into one pass while others wait for it, or have gone on without it.

        The limit follows the longest pass that any worker has finished. So if the pass was only long, the worker that
        takes it over finishes it, and the same mistake is not made again.
        """
        if beat.computing < HUNG_SECONDS:
            return False
        if beat.computing > self.unhurried:
            self.unhurried *= 2  # it may be the job that is so slow
            return True
        if beat.activity == "storage":
            return False
        longest = {
            activity: max(each.longest_passes.get(activity, 0.0) for each in group)
            for activity in ("step", beat.activity)
        }
        # Until a pass of an evaluation has been timed, it may be one that writes hundreds of tokens.
        usual = longest[beat.activity] or 40 * longest["step"] or 12.0
        limit = max(HUNG_SECONDS, 5 * usual, 3 * self.step_seconds)
        return beat.computing > limit and (left_behind or any(each.waiting > 0.9 * limit for each in group))

    def mistaken(self) -> None:
        self.leniency = min(2 * self.leniency, _MOST_LENIENT)

    def elapse(self, seconds: float) -> None:
        self.leniency = max(1.0, self.leniency * 0.5 ** (seconds / _LENIENCY_HALF_LIFE))
