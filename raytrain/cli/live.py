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

from raytrain.cli.terminal import console, plain, warning
from raytrain.process import point_output_at, point_output_at_file
from raytrain.runs import events
from raytrain.runs.callbacks import Callback
from raytrain.runs.descriptions import describe_event, figures, headline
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
    events.WorkerYielded: "yellow",
    events.LossSpike: "yellow",
    events.WorkerJoined: "green",
    events.Resumed: "cyan",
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
            point_output_at(real)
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
        point_output_at_file(log)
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
        if text := describe_event(event):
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
            self.say(plain(", ".join([headline(status), *figures(status)])))

    def _view(self, status: Status) -> RenderableType:
        self._spinner.update(text=plain(headline(status), "bold"))
        top = Table.grid(padding=(0, 2))
        top.add_row(self._spinner, ProgressBar(status.total_steps or None, status.step, width=30))
        view = Table.grid()
        view.add_row(top)
        view.add_row(Text("  " + "   ".join(figures(status))))
        return view
