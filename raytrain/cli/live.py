"""Following a run: one live view on a terminal, plain lines anywhere else."""

import os
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, TypeVar

from rich.console import Console, RenderableType
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.spinner import Spinner
from rich.table import Table
from rich.text import Text

from raytrain.cli.terminal import console, counted, duration, number, plain, warning
from raytrain.runs.status import Status
from raytrain.runs.writer import Callback

Kind = TypeVar("Kind", bound="ConsoleCallback")

_LINE_SECONDS = 10
_STYLES = {"killed": "bold red", "injected": "bold red", "lost": "red", "error": "red", "hung": "red"}
_STYLES |= {"left": "yellow", "spike": "yellow", "joined": "green", "resumed": "cyan"}
_INJECTED = {
    "freeze": "froze a worker with SIGSTOP for a few seconds",
    "hang": "made a worker hang in the middle of a step",
    "slow": "slowed a worker to a fifth of its speed for a while",
    "corrupt": "flipped a bit in a worker's weights",
}


@contextmanager
def watching(follower: Callable[[Console, Live | None], Kind]) -> Iterator[Kind]:
    """The follower keeps the real standard output, so that the process's own can be pointed at Ray's log."""
    with ExitStack() as stack:
        real = {number: os.dup(number) for number in (1, 2)}
        screen = console(stack.enter_context(os.fdopen(os.dup(1), "w", encoding=sys.stdout.encoding, errors="replace")))
        live = Live(console=screen, transient=True, refresh_per_second=4, redirect_stdout=False, redirect_stderr=False)
        try:
            yield follower(screen, stack.enter_context(live) if screen.is_terminal else None)
        finally:
            _point_output_at(real)
            for copy in real.values():
                os.close(copy)


class ConsoleCallback(Callback):
    def __init__(self, screen: Console, live: Live | None, brief: bool = False) -> None:
        """`brief` leaves evaluations out."""
        self._screen, self._live, self._brief = screen, live, brief
        self._spinner = Spinner("dots")
        self._said: tuple[str, str] | None = None
        self._said_at = 0.0

    def divert(self, log: Path) -> bool:
        with log.open("ab") as stream:
            _point_output_at(dict.fromkeys((1, 2), stream.fileno()))
        return True

    def note(self, text: str) -> None:
        if self._live:
            self._spinner.update(text=plain(text))
            self._live.update(self._spinner)
        elif self._said != (text, ""):
            self._said = (text, "")
            self.say(plain(text))

    def warn(self, text: str) -> None:
        self.say(warning(text))

    def say(self, text: Text) -> None:
        self._screen.print(text, soft_wrap=True)

    def event(self, line: dict[str, Any]) -> None:
        for folder, reason in line.get("damaged", {}).items():
            self.warn(f"Passed over the checkpoint {folder}: {reason}.")
        if (text := _describe(line)) and not (self._brief and line["event"] == "evaluated"):
            self.say(Text.assemble((f"step {line['step']:,}: ", "dim"), plain(text, _STYLES.get(line["event"], ""))))

    def status(self, status: Status) -> None:
        if status.state in ("finished", "stopped", "failed"):
            return
        if self._live:
            self._live.update(self._view(status))
        elif (status.state, status.message) != self._said or (
            status.state == "training" and time.monotonic() - self._said_at > _LINE_SECONDS
        ):
            self._said, self._said_at = (status.state, status.message), time.monotonic()
            self.say(plain(", ".join([_stage(status), *_figures(status)])))

    def _view(self, status: Status) -> RenderableType:
        self._spinner.update(text=plain(_stage(status), "bold"))
        top = Table.grid(padding=(0, 2))
        top.add_row(self._spinner, ProgressBar(status.total_steps or None, status.step, width=30))
        view = Table.grid()
        view.add_row(top)
        view.add_row(Text("  " + "   ".join(_figures(status))))
        return view


def _stage(status: Status) -> str:
    return f"{status.name}: {status.state}" + (f": {status.message}" if status.message else "")


def _figures(status: Status) -> list[str]:
    if status.state == "labelling" or not status.total_steps:
        return []
    figures = [f"step {status.step:,}/{status.total_steps:,}"] + [f"loss {number(status.loss)}"] * bool(status.step)
    moving = status.state == "training" and status.tokens_per_second is not None
    figures += [f"{status.tokens_per_second:,.0f} tokens/s"] if moving else []
    figures += [f"MFU {status.mfu:.0%}"] if moving and status.mfu else []
    figures.append(counted(status.workers, "worker"))
    return figures + ([f"{duration(status.seconds_left or 0)} left"] if moving else [])


def _describe(line: dict[str, Any]) -> str | None:
    who = f"worker {line['worker']} on node {line['node'][:8]}" if "worker" in line else "the group of workers"
    match line["event"]:
        case "evaluated":
            scores = ", ".join(f"{name} {number(value)}" for name, value in line["metrics"].items())
            return f"dev {scores}" + " (best so far)" * line["best"]
        case "resumed":
            resumed = "resumed from a checkpoint" if line["step"] else "started again"
            return f"{resumed}; {counted(line['redone'], 'step')} to redo" if line["redone"] else resumed
        case "joined" if not line.get("founding"):
            return f"{who} joined"
        case "labelled":
            return "the teacher has labelled the texts" + f"; {line['reused']:,} of the blocks were in storage" * bool(
                line["reused"]
            )
        case "killed":
            return "killed a node with SIGKILL, and started a new one"
        case "injected":
            return _INJECTED[line["fault"]]
        case "hung":
            return f"{who} hung, and is being replaced"
        case "spike":
            outcome = "; the step was skipped" if line["skipped"] else ""
            return f"the loss spiked to {number(line['loss'])}, from about {number(line['usual'])}{outcome}"
        case "lost":
            return f"{who} was lost"
        case "left":
            return f"{who} left on notice"
        case "restarted":
            return f"{who} restarted to take in more"
        case "error":
            return f"{who} raised an error"
    return None


def _point_output_at(targets: dict[int, int]) -> None:
    sys.stdout.flush()
    sys.stderr.flush()
    for stream, target in targets.items():
        os.dup2(target, stream)
