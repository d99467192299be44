"""What the coordinator does when views keep failing although nobody has died: the workers cannot reach each other."""

import random
from collections import Counter
from collections.abc import Sequence

EXCLUDE_SECONDS = 60.0
"""How long a worker is first left out of the views."""
CONNECTION_ADVICE = (
    "Check that the nodes can reach each other on any port, that GLOO_SOCKET_IFNAME and NCCL_SOCKET_IFNAME name the "
    "right interface, and that /dev/shm has at least 1 GB. `raytrain doctor` tests this."
)

_ATTEMPTS = 6
_MAX_DOUBLINGS = 3
_MAX_PAUSE_SECONDS = 5.0
_REASON_LENGTH = 300


class Connectivity:
    """The search for workers that can connect. It tries ever smaller random groups, at ever longer intervals."""

    def __init__(self, min_workers: int, seed: int) -> None:
        self._min_workers = min_workers
        self._random = random.Random(seed)
        self.failed_views = 0
        """The number of views in a row that have failed with all their members alive."""
        self.reason = ""
        """Why the last of them failed."""
        self.retry_at = 0.0
        """The earliest time for the next view."""
        self._excluded_until: dict[str, float] = {}
        self._times_excluded: Counter[str] = Counter()

    @property
    def failing(self) -> bool:
        """Whether views keep failing. One failure may be chance."""
        return self.failed_views > 1

    def on_failed_view(self, reasons: Sequence[str], ready: Sequence[str], holders: Sequence[str], now: float) -> None:
        """Count a failed view and, from the second on, exclude some of the `ready` workers from the next.

        If there are `holders` of the state, at least one of them is kept.
        """
        self.failed_views += 1
        reason = next((each for each in reasons if each), "they waited for each other and nothing arrived")
        self.reason = " ".join(reason.split())[:_REASON_LENGTH]
        if not self.failing:
            return
        self.retry_at = now + min(0.25 * 2 ** min(self.failed_views - 2, 8), _MAX_PAUSE_SECONDS)
        self._shrink(ready, holders, now)

    def on_step(self, members: Sequence[str], now: float) -> None:
        """Note that these members have made a step together.

        Each new try with an excluded worker stalls the others, so it comes later each time that it has failed.
        """
        if self.failing:
            self._times_excluded.update(self.excluded(now))
        for name in self._times_excluded.keys() & members:
            del self._times_excluded[name]
        self.failed_views = 0

    def is_hopeless(self, ready: int) -> bool:
        """Return whether enough groups have been tried. The more workers there are to spare, the more that takes."""
        return self.failed_views >= _ATTEMPTS + 4 * max(ready - self._min_workers, 0)

    def excluded(self, now: float) -> set[str]:
        """Return the workers that are left out of the views for now."""
        return {name for name, until in self._excluded_until.items() if until > now}

    def _shrink(self, ready: Sequence[str], holders: Sequence[str], now: float) -> None:
        """Draw a group that is halved with each failure, and exclude everyone else."""
        kept = self._random.choice(holders or ready)
        others = [name for name in self._random.sample(ready, len(ready)) if name != kept]
        size = max(self._min_workers, len(ready) >> (self.failed_views - 1))
        self._excluded_until = {}
        for name in others[size - 1 :]:
            doublings = min(self._times_excluded[name], _MAX_DOUBLINGS)
            self._excluded_until[name] = now + EXCLUDE_SECONDS * 2**doublings
