"""The words for a run's events and status, which the live view and `raytrain logs` share."""

from raytrain.runs import events
from raytrain.runs.status import Status
from raytrain.wording import counted, duration, number

_INJECTED = {
    "freeze": "froze a worker with SIGSTOP for a few seconds",
    "hang": "made a worker hang in the middle of a step",
    "slow": "slowed a worker to a fifth of its speed for a while",
    "corrupt": "flipped a bit in a worker's weights",
}


def headline(status: Status) -> str:
    return f"{status.name}: {status.state}" + (f": {status.message}" if status.message else "")


def figures(status: Status) -> list[str]:
    if status.state == "labelling" or not status.total_steps:
        return []
    figures = [f"step {status.step:,}/{status.total_steps:,}"]
    if status.step:
        figures.append(f"loss {number(status.loss)}")
    has_speed = status.state == "training" and status.tokens_per_second is not None
    if has_speed:
        figures.append(f"{status.tokens_per_second:,.0f} tokens/s")
    if has_speed and status.mfu:
        figures.append(f"MFU {status.mfu:.0%}")
    figures.append(counted(status.workers, "worker"))
    if has_speed:
        figures.append(f"{duration(status.seconds_left or 0)} left")
    return figures


def describe_event(event: events.Event) -> str | None:
    """Return the line to print for an event, or None if it is not worth one."""
    match event:
        case events.Evaluated():
            scores = ", ".join(f"{name} {number(value)}" for name, value in event.metrics.items())
            return f"dev {scores} (best so far)" if event.best else f"dev {scores}"
        case events.Resumed():
            resumed = "resumed from a checkpoint" if event.step else "started again"
            return f"{resumed}; {counted(event.redone, 'step')} to redo" if event.redone else resumed
        case events.Extended():
            return f"made longer, from {event.steps_before:,} steps to {event.steps:,}"
        case events.Labelled():
            reused = f"; {event.reused:,} of the blocks were in storage" if event.reused else ""
            return f"the teacher has labelled the texts{reused}"
        case events.LossSpike():
            outcome = "; the step was skipped" if event.skipped else ""
            return f"the loss spiked to {number(event.loss)}, from about {number(event.usual)}{outcome}"
        case events.NodeKilled():
            return "killed a node with SIGKILL, and started a new one"
        case events.FaultInjected():
            return _INJECTED[event.fault]
        case events.WorkerJoined(founding=False):
            return f"{_who(event)} joined"
        case events.WorkerHung():
            return f"{_who(event)} hung, and is being replaced"
        case events.WorkerLost():
            return f"{_who(event)} was lost"
        case events.WorkerYielded():
            return f"{_who(event)} was given up to the queue"
        case events.Granted():
            granted = f"the queue grants {counted(event.workers, 'worker')}"
            return f"{granted}: {event.reason}" if event.reason else granted
        case events.WorkerLeft():
            return f"{_who(event)} left on notice"
        case events.GroupRestarted():
            return f"{_who(event)} restarted to take in more"
        case events.WorkerFailed():
            return f"{_who(event)} raised an error"
    return None


def _who(event: events.WorkerEvent) -> str:
    if event.worker is None or event.node is None:
        return "the group of workers"
    return f"worker {event.worker} on node {event.node[:8]}"
