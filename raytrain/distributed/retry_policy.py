"""What follows a failure: a preemption is retried for ever, a bad node is avoided, and a fault of the job stops it."""

from collections import Counter

from raytrain.distributed.messages import Failure

MAX_CRASHES_IN_A_ROW = 5
MAX_ROLLBACKS_TO_ONE_CHECKPOINT = 5
AVOID_SECONDS = 600.0
"""How long a bad node is avoided, and how long a first fault on a node is remembered."""
FATAL_KINDS = ("InputError", "StorageError", "TrainingError")
"""The exceptions that stop a run the first time, because they have had their retries or no retry can mend them."""

_MAX_JOIN_FAILURES = 3
"""How many workers may fail to load while none has succeeded."""


class RetryPolicy:
    """A count of the failures since the run last made progress, which decides when the run must stop."""

    def __init__(self) -> None:
        self.fatal: Failure | None = None
        """The failure that stops the run, once there is one."""
        self._step = 0
        self._join_failures = 0
        self._errors: Counter[tuple[str, int]] = Counter()  # by kind and step
        self._rollbacks: Counter[int] = Counter()  # by the checkpoint's step
        self._crashes_on_node: dict[str, int] = {}
        self._crashes_before_worker: dict[str, int] = {}  # how many its node had seen when each worker started

    def give_up(self, failure: Failure) -> None:
        """Stop the run with this failure, unless an earlier one has stopped it."""
        if self.fatal is None:
            self.fatal = failure

    def on_progress(self, step: int) -> None:
        """Forget the failures that the run has got past."""
        if step <= self._step:
            return
        self._step = step
        self._join_failures = 0
        self._errors = Counter({(kind, at): count for (kind, at), count in self._errors.items() if at >= step})
        self._crashes_on_node.clear()
        self._crashes_before_worker.clear()

    def on_error(self, failure: Failure) -> None:
        """Count an exception. One may come from a bad card, but the same twice at one step is the job's own."""
        self._errors[failure.kind, failure.step] += 1
        if failure.kind in FATAL_KINDS or self._errors[failure.kind, failure.step] > 1:
            self.give_up(failure)

    def on_join_failure(self, failure: Failure, others_loaded: bool, others_loading: bool) -> None:
        """Count a worker that could not load. If another has loaded, the fault is this worker's and not the job's."""
        if others_loaded:
            return
        self._join_failures += 1
        last_chance = not others_loading and (failure.kind in FATAL_KINDS or self._join_failures > 1)
        if last_chance or self._join_failures >= _MAX_JOIN_FAILURES:
            self.give_up(failure)

    def on_rollback(self, saved_step: int, nodes: list[str]) -> None:
        """Count a return to the checkpoint at `saved_step`, after the workers on these nodes disagreed."""
        self._rollbacks[saved_step] += 1
        if self._rollbacks[saved_step] >= MAX_ROLLBACKS_TO_ONE_CHECKPOINT:
            message = (
                f"The workers disagreed {self._rollbacks[saved_step]} times without reaching a checkpoint after step "
                f"{saved_step}. One of these nodes computes wrongly: {', '.join(nodes)}. Run on three or more workers, "
                "so that it is outvoted, or take it out of the cluster."
            )
            self.give_up(Failure("TrainingError", message, self._step))

    def on_worker_started(self, worker: str, node: str) -> None:
        self._crashes_before_worker[worker] = self._crashes_on_node.get(node, 0)

    def on_worker_lost(self, worker: str, node: str, hung: bool = False) -> None:
        """Count a worker that died or hung.

        A preempted node does not come back under its old id, so a node that keeps losing new workers is killing them.
        """
        count = self._crashes_before_worker.pop(worker, 0) + 1
        self._crashes_on_node[node] = max(self._crashes_on_node.get(node, 0), count)
        if count < MAX_CRASHES_IN_A_ROW:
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
        self.give_up(Failure("TrainingError", message, self._step))


class BadNodes:
    """The nodes on which no new worker should be placed for a while."""

    def __init__(self) -> None:
        self._blamed_at: dict[str, float] = {}
        self._avoided_at: dict[str, float] = {}

    def blame(self, node: str, now: float, at_once: bool = False) -> bool:
        """Count a fault on a node, and return whether the node is avoided because of it.

        That takes two faults within `AVOID_SECONDS`, or one with `at_once`.
        """
        again = now - self._blamed_at.get(node, float("-inf")) < AVOID_SECONDS
        self._blamed_at[node] = now
        if (again or at_once) and node not in self.avoided(now):
            self._avoided_at[node] = now
            return True
        return False

    def avoided(self, now: float) -> frozenset[str]:
        return frozenset(node for node, since in self._avoided_at.items() if now - since < AVOID_SECONDS)

    def clear(self) -> None:
        """Stop avoiding any node. When no worker is left, a node that failed before is better than none."""
        self._avoided_at.clear()
