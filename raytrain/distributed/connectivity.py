"""What follows when views keep failing although nobody has died: the workers cannot reach each other."""

import random
from collections import Counter
from collections.abc import Sequence

BENCH_SECONDS = 60.0
CURE = (
    "Check that the nodes can reach each other on any port, that GLOO_SOCKET_IFNAME and NCCL_SOCKET_IFNAME name the "
    "right interface, and that /dev/shm has at least 1 GB. `raytrain doctor` tests this."
)

_ATTEMPTS = 6
_MOST_DOUBLINGS = 3
_LONGEST_PAUSE_SECONDS = 5.0
_REASON_LENGTH = 300


class Connectivity:
    """Tries ever smaller random groups, at ever longer intervals. Those left out try again after a while."""

    def __init__(self, least: int, seed: int) -> None:
        self._least, self._random = least, random.Random(seed)
        self.failures = 0
        """Views in a row that failed with all their members alive."""
        self.reason = ""
        self.retry_at = 0.0
        self._benched: dict[str, float] = {}
        self._times_left_out: Counter[str] = Counter()

    @property
    def failing(self) -> bool:
        """One failure may be chance."""
        return self.failures > 1

    def failed(self, reasons: Sequence[str], ready: Sequence[str], holders: Sequence[str], now: float) -> None:
        """The next group is drawn from `ready`, and has one of the `holders` of the state if there are any."""
        self.failures += 1
        reason = next((each for each in reasons if each), "they waited for each other and nothing arrived")
        self.reason = " ".join(reason.split())[:_REASON_LENGTH]
        if not self.failing:
            return
        self.retry_at = now + min(0.25 * 2 ** min(self.failures - 2, 8), _LONGEST_PAUSE_SECONDS)
        first = self._random.choice(holders or ready)
        others = [name for name in self._random.sample(ready, len(ready)) if name != first]
        size = max(self._least, len(ready) >> (self.failures - 1))
        doublings = {name: min(self._times_left_out[name], _MOST_DOUBLINGS) for name in others[size - 1 :]}
        self._benched = {name: now + BENCH_SECONDS * 2**count for name, count in doublings.items()}

    def is_hopeless(self, ready: int) -> bool:
        """With workers to spare, more groups have to be tried before that can be said."""
        return self.failures >= _ATTEMPTS + 4 * max(ready - self._least, 0)

    def made_a_step(self, members: Sequence[str], now: float) -> None:
        """Each try with those left out stalls the others, so it comes later each time that it fails."""
        if self.failing:
            self._times_left_out.update(self.left_out(now))
        for name in self._times_left_out.keys() & members:
            del self._times_left_out[name]
        self.failures = 0

    def left_out(self, now: float) -> set[str]:
        return {name for name, until in self._benched.items() if until > now}
