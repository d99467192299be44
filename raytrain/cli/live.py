"""Showing a run as it goes on, as one live view on a terminal and as plain lines anywhere else."""

import os
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import TypeVar

from rich.console import Console, RenderableType
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.spinner import Spinner
from rich.table import Table
from rich.text import Text

from raytrain.cli.terminal import console, counted, duration, number, plain, warning
from raytrain.runs import events
from raytrain.runs.callbacks import Callback
from raytrain.runs.status import Status

AnyConsoleCallback = TypeVar("AnyConsoleCallback", bound="ConsoleCallback")

_LINE_SECONDS = 10
_STYLES: dict[type[events.Event], str] = {
    events.NodeKilled: "bold red",
    events.FaultInjected: "bold red",
    events.WorkerLost: "red",
    events.WorkerFailed: "red",
    events.WorkerHung: "red",
    events.WorkerLeft: "yellow",
    events.LossSpike: "yellow",
    events.WorkerJoined: "green",
    events.Resumed: "cyan",
}
_INJECTED = {
    "freeze": "froze a worker with SIGSTOP for a few seconds",
    "hang": "made a worker hang in the middle of a step",
    "slow": "slowed a worker to a fifth of its speed for a while",
    "corrupt": "flipped a bit in a worker's weights",
}


@contextmanager
def live_console(make_callback: Callable[[Console, Live | None], AnyConsoleCallback]) -> Iterator[AnyConsoleCallback]:
    """Give a callback a copy of the real standard output, so that the process's own can be pointed at Ray's log."""
    with ExitStack() as stack:
        real = {descriptor: os.dup(descriptor) for descriptor in (1, 2)}
        screen = console(stack.enter_context(os.fdopen(os.dup(1), "w", encoding=sys.stdout.encoding, errors="replace")))
        live = Live(console=screen, transient=True, refresh_per_second=4, redirect_stdout=False, redirect_stderr=False)
        try:
            yield make_callback(screen, stack.enter_context(live) if screen.is_terminal else None)
        finally:
            _point_output_at(real)
            for copy in real.values():
                os.close(copy)


class ConsoleCallback(Callback):
    """Shows a run's progress and events. With no `live` view it prints a line now and then."""

    def __init__(self, screen: Console, live: Live | None, brief: bool = False) -> None:
        """`brief` leaves evaluations out."""
        self._screen = screen
        self._live = live
        self._brief = brief
        self._spinner = Spinner("dots")
        self._last_printed: tuple[str, str] | None = None
        self._last_printed_at = 0.0

    def divert(self, log: Path) -> bool:
        with log.open("ab") as stream:
            _point_output_at(dict.fromkeys((1, 2), stream.fileno()))
        return True

    def note(self, text: str) -> None:
        if self._live:
            self._spinner.update(text=plain(text))
            self._live.update(self._spinner)
        elif self._last_printed != (text, ""):
            self._last_printed = (text, "")
            self.say(plain(text))

    def warn(self, text: str) -> None:
        self.say(warning(text))

    def say(self, text: Text) -> None:
        self._screen.print(text, soft_wrap=True)

    def on_event(self, event: events.Event) -> None:
        if isinstance(event, events.Resumed):
            for folder, reason in event.damaged.items():
                self.warn(f"Passed over the checkpoint {folder}: {reason}.")
        if self._brief and isinstance(event, events.Evaluated):
            return
        if text := _describe(event):
            self.say(Text.assemble((f"step {event.step:,}: ", "dim"), plain(text, _STYLES.get(type(event), ""))))

    def on_status(self, status: Status) -> None:
        if status.state in ("finished", "stopped", "failed"):
            return
        if self._live:
            self._live.update(self._view(status))
            return
        changed = (status.state, status.message) != self._last_printed
        due = status.state == "training" and time.monotonic() - self._last_printed_at > _LINE_SECONDS
        if changed or due:
            self._last_printed = (status.state, status.message)
            self._last_printed_at = time.monotonic()
            self.say(plain(", ".join([_headline(status), *_figures(status)])))

    def _view(self, status: Status) -> RenderableType:
        self._spinner.update(text=plain(_headline(status), "bold"))
        top = Table.grid(padding=(0, 2))
        top.add_row(self._spinner, ProgressBar(status.total_steps or None, status.step, width=30))
        view = Table.grid()
        view.add_row(top)
        view.add_row(Text("  " + "   ".join(_figures(status))))
        return view


def _headline(status: Status) -> str:
    return f"{status.name}: {status.state}" + (f": {status.message}" if status.message else "")


def _figures(status: Status) -> list[str]:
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


def _describe(event: events.Event) -> str | None:
    """Return the line to print for an event, or None if it is not worth one."""
    match event:
        case events.Evaluated():
            scores = ", ".join(f"{name} {number(value)}" for name, value in event.metrics.items())
            return f"dev {scores} (best so far)" if event.best else f"dev {scores}"
        case events.Resumed():
            resumed = "resumed from a checkpoint" if event.step else "started again"
            return f"{resumed}; {counted(event.redone, 'step')} to redo" if event.redone else resumed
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


def _point_output_at(targets: dict[int, int]) -> None:
    sys.stdout.flush()
    sys.stderr.flush()
    for stream, target in targets.items():
        os.dup2(target, stream)
