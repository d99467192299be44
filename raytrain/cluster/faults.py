"""Telling a preemption, which is retried for ever, from a fault that would come back for ever."""

from collections import Counter

from raytrain.cluster.messages import Failure

CRASHES_IN_A_ROW = 5
EXPLAINED = ("InputError", "StorageError", "TrainingError")
"""Failures that have had their retries, or that no retry can mend."""


class Faults:
    def __init__(self) -> None:
        self.verdict: Failure | None = None
        self._step = 0
        self._raised: Counter[tuple[str, int]] = Counter()
        self._crashes: dict[str, int] = {}
        self._crashes_before: dict[str, int] = {}

    def reached(self, step: int) -> None:
        if step > self._step:
            self._step = step
            self._crashes.clear()
            self._crashes_before.clear()

    def raised(self, failure: Failure) -> None:
        """Once may be a bad card. The same exception at the same step twice is the job's own."""
        self._raised[failure.kind, failure.step] += 1
        if failure.kind in EXPLAINED or self._raised[failure.kind, failure.step] > 1:
            self.verdict = self.verdict or failure

    def arrived(self, member: str, node: str) -> None:
        self._crashes_before[member] = self._crashes.get(node, 0)

    def vanished(self, member: str, node: str) -> None:
        """A preempted node does not come back under its old id. One that keeps losing new workers is killing them."""
        count = self._crashes_before.pop(member, 0) + 1
        self._crashes[node] = max(self._crashes.get(node, 0), count)
        if count >= CRASHES_IN_A_ROW:
            message = (
                f"A worker died {count} times in a row after step {self._step}, on a node that stayed up. The usual "
                "cause is lack of memory: lower train.micro_batch, or set train.activation_checkpointing."
            )
            self.verdict = self.verdict or Failure("TrainingError", message, self._step)
