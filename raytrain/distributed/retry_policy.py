"""Telling a preemption, which is retried for ever, from a bad node, which is avoided, and from a fault of the job."""

from collections import Counter

from raytrain.distributed.messages import Failure

CRASHES_IN_A_ROW = 5
RETURNS_TO_ONE_CHECKPOINT = 5
AVOID_SECONDS = 600.0
"""How long a bad node is left alone, and how long a first strike against one is remembered."""
EXPLAINED = ("InputError", "StorageError", "TrainingError")
"""Failures that have had their retries, or that no retry can mend."""

_FAILURES_WITH_NOBODY_LOADED = 3


class RetryPolicy:
    """Decides when a run must stop."""

    def __init__(self) -> None:
        self.verdict: Failure | None = None
        self._step = self._failed_to_join = 0
        self._raised: Counter[tuple[str, int]] = Counter()
        self._returns: Counter[int] = Counter()
        self._crashes: dict[str, int] = {}
        self._crashes_before: dict[str, int] = {}

    def reached(self, step: int) -> None:
        if step > self._step:
            self._step, self._failed_to_join = step, 0
            self._raised = Counter({key: count for key, count in self._raised.items() if key[1] >= step})
            self._crashes.clear()
            self._crashes_before.clear()

    def raised(self, failure: Failure) -> None:
        """Once may be a bad card. The same exception at the same step twice is the job's own."""
        self._raised[failure.kind, failure.step] += 1
        if failure.kind in EXPLAINED or self._raised[failure.kind, failure.step] > 1:
            self.verdict = self.verdict or failure

    def failed_to_join(self, failure: Failure, others_loaded: bool, others_loading: bool) -> None:
        """That another worker has loaded shows that the job can be loaded, so the fault is this one's alone."""
        if others_loaded:
            return
        self._failed_to_join += 1
        last_chance = not others_loading and (failure.kind in EXPLAINED or self._failed_to_join > 1)
        if last_chance or self._failed_to_join >= _FAILURES_WITH_NOBODY_LOADED:
            self.verdict = self.verdict or failure

    def went_back(self, saved_step: int, nodes: list[str]) -> None:
        """The workers on these nodes disagreed, and the run returns to its checkpoint at `saved_step`."""
        self._returns[saved_step] += 1
        if self._returns[saved_step] >= RETURNS_TO_ONE_CHECKPOINT:
            message = (
                f"The workers disagreed {self._returns[saved_step]} times without reaching a checkpoint after step "
                f"{saved_step}. One of these nodes computes wrongly: {', '.join(nodes)}. Run on three or more workers, "
                "so that it is outvoted, or take it out of the cluster."
            )
            self.verdict = self.verdict or Failure("TrainingError", message, self._step)

    def arrived(self, member: str, node: str) -> None:
        self._crashes_before[member] = self._crashes.get(node, 0)

    def vanished(self, member: str, node: str, hung: bool = False) -> None:
        """A preempted node does not come back under its old id. One that keeps losing new workers is killing them."""
        count = self._crashes_before.pop(member, 0) + 1
        self._crashes[node] = max(self._crashes.get(node, 0), count)
        if count < CRASHES_IN_A_ROW:
            return
        if hung:
            message = (
                f"A worker hung {count} times in a row after step {self._step}. The run's ray.log shows where. If that "
                "is in your own task, mend it; otherwise take the node out of the cluster."
            )
        else:
            message = (
                f"A worker died {count} times in a row after step {self._step}, on a node that stayed up. The usual "
                "cause is lack of memory: lower train.micro_batch, or set train.activation_checkpointing."
            )
        self.verdict = self.verdict or Failure("TrainingError", message, self._step)


class BadNodes:
    """The nodes on which no new worker should be placed for a while."""

    def __init__(self) -> None:
        self._struck: dict[str, float] = {}
        self._avoided: dict[str, float] = {}

    def strike(self, node: str, now: float, at_once: bool = False) -> bool:
        """A second strike within `AVOID_SECONDS` has the node avoided. Returns whether this one did."""
        again = now - self._struck.get(node, float("-inf")) < AVOID_SECONDS
        self._struck[node] = now
        if (again or at_once) and node not in self.avoided(now):
            self._avoided[node] = now
            return True
        return False

    def avoided(self, now: float) -> frozenset[str]:
        return frozenset(node for node, since in self._avoided.items() if now - since < AVOID_SECONDS)

    def pardon(self) -> None:
        """With no worker left, a node that failed before is better than none."""
        self._avoided.clear()
