"""Where the time of a step goes. Each moment belongs to one part, so the parts add up to the whole."""

import time
from typing import Literal, get_args

Part = Literal["data", "forward", "backward", "exchange", "optimizer"]


class StepClock:
    """It reads the host's clock. A GPU works behind the host, so its time shows in the exchange's wait."""

    def __init__(self) -> None:
        self.restart()

    def restart(self) -> None:
        self._seconds: dict[str, float] = dict.fromkeys(get_args(Part), 0.0)
        self._part: Part = "data"
        self._since = time.perf_counter()

    def begin(self, part: Part) -> None:
        """End the part that is under way, and begin this one."""
        now = time.perf_counter()
        self._seconds[self._part] += now - self._since
        self._part, self._since = part, now

    def seconds(self) -> dict[str, float]:
        self.begin(self._part)
        return {part: round(seconds, 4) for part, seconds in self._seconds.items()}
