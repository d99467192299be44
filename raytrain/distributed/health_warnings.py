"""What the driver tells the user when a run goes on, but not as it should."""

from collections.abc import Callable

from raytrain.distributed.connectivity import CURE
from raytrain.distributed.messages import PollReply
from raytrain.distributed.retry_policy import AVOID_SECONDS
from raytrain.runs.events import CannotConnect, Event, NodeAvoided, WorkerDropped, WorkersDiverged
from raytrain.runs.writer import STALLED

_REPEAT_AFTER_SECONDS = 600.0
_LEAST_STALL_SECONDS = 5.0
_FIRST_STEP_SECONDS = 60.0


class StallDetector:
    """Notices that steps have stopped coming."""

    def __init__(self, now: float) -> None:
        self._step: int | None = None
        self._since, self._limit = now, _FIRST_STEP_SECONDS

    def describe(self, step: int, news: PollReply, now: float) -> str:
        """Call at each poll. Returns nothing while the last step is recent."""
        if step != self._step or news.state not in ("training", "stopping"):
            if self._step is not None and step > self._step:
                usual = min(now - self._since, self._limit)  # one stall should not hide the next
                self._limit = max(_LEAST_STALL_SECONDS, 3 * usual)
            self._step, self._since = step, now
        seconds = now - self._since
        if seconds < self._limit:
            return ""
        unit = 5 if seconds < 30 else 30 if seconds < 300 else 300  # each new message is a new line in a log
        return f"{STALLED} {seconds // unit * unit:.0f} s" + (", evaluating" if news.evaluating else "")


class HealthWarnings:
    def __init__(self, warn: Callable[[str], None]) -> None:
        self._warn = warn
        self._given: dict[str, float] = {}

    def about(self, event: Event, now: float) -> None:
        """A fault that keeps coming back is in `events.jsonl` each time, and is warned of now and then."""
        text = _warning(event)
        if text and now - self._given.get(text, float("-inf")) > _REPEAT_AFTER_SECONDS:
            self._given[text] = now
            self._warn(text)


def _warning(event: Event) -> str | None:
    match event:
        case WorkerDropped(node=str(node)):
            return f"A new worker on node {node[:8]} could not join: {event.error.splitlines()[0]}"
        case NodeAvoided():
            minutes = AVOID_SECONDS / 60
            return f"Node {event.node[:8]} gets no new worker for {minutes:.0f} minutes, since {event.reason}."
        case CannotConnect():
            return f"The workers cannot connect to each other, so fewer are tried: {event.reason}\n{CURE}"
        case WorkersDiverged():
            return _divergence(event)
    return None


def _divergence(event: WorkersDiverged) -> str:
    nodes = ", ".join(node[:8] for node in event.nodes)
    what = "hold different weights" if event.cause == "weights" else "got different gradients for one micro-batch"
    who = f"The one on node {nodes} was outvoted" if event.outvoted else f"There is no majority among nodes {nodes}"
    then = "New workers go back to the last checkpoint" if event.went_back else "It is replaced, and nothing is redone"
    return f"The workers {what}. {who}. {then}."
