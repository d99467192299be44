"""What the terminal shows of a sweep: its trials as they run, its leaderboard and its winners."""

import shlex
import time
from typing import TYPE_CHECKING

from rich.console import Console, Group
from rich.live import Live

from raytrain.cli.live import ConsoleCallback
from raytrain.cli.terminal import console, mean_and_spread, plain, print_line, table
from raytrain.report.runs import shown
from raytrain.runs.status import Status
from raytrain.sweep.callback import SweepCallback
from raytrain.sweep.state import Setting, SweepState, Trial
from raytrain.wording import number

if TYPE_CHECKING:
    from raytrain.sweep.results import SweepResult

_SETTINGS_SHOWN = 20


class ConsoleSweepCallback(ConsoleCallback, SweepCallback):
    """Shows a live table of the trials on a terminal, and otherwise a line whenever one changes its state."""

    def __init__(self, screen: Console, live: Live | None) -> None:
        super().__init__(screen, live)
        self._shown: dict[str, str] = {}
        """The state in which each run was last seen."""
        self._drawn_at = 0.0

    def links(self, dashboard: str | None, tensorboard: str) -> None:
        self.say(plain(f"Ray's dashboard: {dashboard or 'this cluster has none'}"))
        self.say(plain(f"Curves: tensorboard --logdir {shlex.quote(tensorboard)}"))

    def trials(self, state: SweepState, running: dict[str, Status]) -> None:
        if time.monotonic() - self._drawn_at < 0.25 and running:
            return
        names = {trial.name for _, trial in state.trials()}
        stages = {name: status for name, status in running.items() if name not in names}
        if self._live:
            self._live.update(self._table(state, running, stages))
        else:
            self._say_changes(state, stages)
        self._drawn_at = time.monotonic()

    def _say_changes(self, state: SweepState, stages: dict[str, Status]) -> None:
        now = {trial.name: (trial.state, _describe(setting, trial)) for setting, trial in state.trials()}
        now |= {name: ("running", f"{name}: running") for name in stages}
        for name, (current, line) in now.items():
            changed = self._shown.get(name, "pending") != current
            # The first call leaves out the trials that ended during earlier commands.
            if changed and (self._drawn_at or current in ("running", "waiting")):
                self.say(plain(line))
            self._shown[name] = current

    def _table(self, state: SweepState, running: dict[str, Status], stages: dict[str, Status]) -> Group:
        """Return a table of the shared stages that are running and of as many trials as the screen can hold."""
        pairs = sorted(state.trials(), key=lambda pair: _table_position(state, *pair))
        names = list(state.settings[0].values) if state.settings else []
        blanks = [""] * len(names)
        rows = [
            [name, *blanks, each.state, _progress(each), "", *_loss_and_workers(each)] for name, each in stages.items()
        ]
        for setting, trial in pairs:
            figures = [trial.state, _progress(trial), _dev(trial), *_loss_and_workers(running.get(trial.name))]
            rows.append([trial.name, *map(shown, setting.values.values()), *figures])
        headings = ["trial", *names, "status", "step", "dev", "loss", "workers"]
        height = max(self._screen.height - 6, 3)
        return Group(table(headings, rows[:height]), plain(state.tally(), "bold"))


def show_sweep(state: SweepState) -> None:
    """Print each variant's leaderboard, and why any of its trials failed."""
    for variant, goal in state.goals.items():
        print_line(f"\n{' '.join(filter(None, [state.name, variant]))}: {state.tally(variant)}", "bold")
        if settings := state.leaderboard(variant):
            rows = map(_leaderboard_row, settings[:_SETTINGS_SHOWN])
            headings = ["setting", *settings[0].values, f"dev {goal.metric}", "seeds", "steps", "status"]
            console().print(table(headings, rows))
        if len(settings) > _SETTINGS_SHOWN:
            print_line(f"These are the best of {len(settings):,}. `raytrain report` has them all.", "dim")
        for _, trial in state.trials(variant):
            if trial.error:
                print_line(f"{trial.name} failed: {trial.error.splitlines()[0]}", "red")


def show_winners(result: "SweepResult") -> None:
    winners = {"": result.best} if result.best else result.winners
    for variant, winner in winners.items():
        test = winner.metrics.get("test", {})
        scores = f"dev {winner.metric} {mean_and_spread(winner.mean, winner.spread)}"
        if winner.metric in test:
            scores += f"; on test, {winner.trial} has {number(test[winner.metric])}"
        title = f"Best for {variant}" if variant else "Best"
        print_line(f"\n{title}: {_values(winner.values)}", "bold")
        for line in (scores, f"Job: {winner.job}", f"Model: {winner.model}"):
            print_line(f"  {line}")


def _leaderboard_row(setting: Setting) -> list[str]:
    figures = [mean_and_spread(setting.score, setting.spread), str(len(setting.scores) or ""), f"{setting.steps:,}"]
    return [setting.name, *map(shown, setting.values.values()), *figures, setting.status]


def _describe(setting: Setting, trial: Trial) -> str:
    if trial.state == "waiting":
        return f"{trial.name}: waiting for room on the cluster"
    if trial.state == "running":
        return f"{trial.name}: running with {_values(setting.values)}"
    line = f"{trial.name}: {trial.status} at step {trial.step:,}"
    if trial.error:
        return f"{line}: {trial.error.splitlines()[0]}"
    if trial.dev is not None:
        return f"{line}, dev {_dev(trial)}"
    return line


def _values(values: dict[str, object]) -> str:
    return " ".join(f"{name}={shown(value)}" for name, value in values.items()) or "the job as it is"


def _table_position(state: SweepState, setting: Setting, trial: Trial) -> tuple[bool, bool, str, float]:
    """Return a key that sorts running trials first and pending ones last, and otherwise by variant and score."""
    score = state.goals[setting.variant].signed(trial.dev)
    return trial.status != "running", trial.status == "pending", setting.variant, -score


def _progress(run: Trial | Status) -> str:
    return f"{run.step:,}/{run.total_steps:,}" if run.total_steps else ""


def _dev(trial: Trial) -> str:
    return "" if trial.dev is None else number(trial.dev)


def _loss_and_workers(status: Status | None) -> list[str]:
    return [number(status.loss), str(status.workers)] if status and status.step else ["", ""]
