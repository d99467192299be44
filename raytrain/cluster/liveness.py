"""How long a worker may be silent, or a group stuck, before it is given up on."""

from dataclasses import dataclass

_LONGEST_SILENCE = 120.0
_MOST_LENIENT = 16.0
_LENIENCY_HALF_LIFE = 600.0


@dataclass
class Liveness:
    """Beats come from a thread of their own, so a slow step is not silence. The limits still grow with the step time,
    since a pause that is short beside a step costs little, and they double each time a worker given up on comes back.
    """

    members: int = 1
    step_seconds: float = 0.0
    leniency: float = 1.0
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

    def mistaken(self) -> None:
        self.leniency = min(2 * self.leniency, _MOST_LENIENT)

    def elapse(self, seconds: float) -> None:
        self.leniency = max(1.0, self.leniency * 0.5 ** (seconds / _LENIENCY_HALF_LIFE))
