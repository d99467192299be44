"""The warnings that the driver gives when a run goes on, but not as it should."""

from collections.abc import Callable

from raytrain.distributed.connectivity import CONNECTION_ADVICE
from raytrain.distributed.messages import PollReply
from raytrain.distributed.retry_policy import AVOID_SECONDS
from raytrain.runs.events import CannotConnect, Event, NodeAvoided, WorkerDropped, WorkersDiverged
from raytrain.runs.writer import STALLED

_REPEAT_AFTER_SECONDS = 600.0
_MIN_STALL_SECONDS = 5.0
_FIRST_STEP_SECONDS = 60.0


class StallDetector:
    """A detector of pauses that are long beside the usual time between steps."""

    def __init__(self, now: float) -> None:
        self._step: int | None = None
        self._since = now
        self._limit = _FIRST_STEP_SECONDS

    def describe(self, step: int, reply: PollReply, now: float) -> str:
        """Return the status message for a stall, or "" if the last step is recent. Call this after each poll."""
        if step != self._step or reply.state not in ("training", "stopping"):
            if self._step is not None and step > self._step:
                usual = min(now - self._since, self._limit)  # one stall should not hide the next
                self._limit = max(_MIN_STALL_SECONDS, 3 * usual)
            self._step = step
            self._since = now
        seconds = now - self._since
        if seconds < self._limit:
            return ""
        message = f"{STALLED} {_rounded_down(seconds):.0f} s"
        return f"{message}, evaluating" if reply.evaluating else message


def _rounded_down(seconds: float) -> float:
    """Round ever more coarsely, since each new message is a new line in a log."""
    if seconds < 30:
        unit = 5
    elif seconds < 300:
        unit = 30
    else:
        unit = 300
    return seconds // unit * unit


class HealthWarnings:
    """The warnings that the coordinator's events call for."""

    def __init__(self, warn: Callable[[str], None]) -> None:
        self._warn = warn
        self._warned_at: dict[str, float] = {}

    def on_event(self, event: Event, now: float) -> None:
        """Warn of an event, unless the same warning was given recently. `events.jsonl` has every repetition."""
        text = warning_for(event)
        if text and now - self._warned_at.get(text, float("-inf")) > _REPEAT_AFTER_SECONDS:
            self._warned_at[text] = now
            self._warn(text)


def warning_for(event: Event) -> str | None:
    match event:
        case WorkerDropped(node=str(node)):
            return f"A new worker on node {node[:8]} could not join: {event.error.splitlines()[0]}"
        case NodeAvoided():
            minutes = AVOID_SECONDS / 60
            return f"Node {event.node[:8]} gets no new worker for {minutes:.0f} minutes, since {event.reason}."
        case CannotConnect():
            return f"The workers cannot connect to each other, so fewer are tried: {event.reason}\n{CONNECTION_ADVICE}"
        case WorkersDiverged():
            return _divergence(event)
    return None


def _divergence(event: WorkersDiverged) -> str:
    nodes = ", ".join(node[:8] for node in event.nodes)
    what = "hold different weights" if event.cause == "weights" else "got different gradients for one micro-batch"
    who = f"The one on node {nodes} was outvoted" if event.outvoted else f"There is no majority among nodes {nodes}"
    then = "New workers go back to the last checkpoint" if event.went_back else "It is replaced, and nothing is redone"
    return f"The workers {what}. {who}. {then}."
