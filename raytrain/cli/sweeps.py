"""What `tune` shows."""

import shlex
import time
from typing import TYPE_CHECKING

from rich.console import Console, Group
from rich.live import Live

from raytrain.cli.live import ConsoleCallback
from raytrain.cli.terminal import console, mean_and_spread, number, plain, print_line, table
from raytrain.report.runs import shown
from raytrain.runs.status import Status
from raytrain.sweep.runner import SweepCallback
from raytrain.sweep.state import Setting, SweepState, Trial

if TYPE_CHECKING:
    from raytrain.sweep.results import SweepResult

_SETTINGS_SHOWN = 20


class ConsoleSweepCallback(ConsoleCallback, SweepCallback):
    def __init__(self, screen: Console, live: Live | None) -> None:
        super().__init__(screen, live)
        self._states: dict[str, str] = {}
        self._drawn = 0.0

    def links(self, dashboard: str | None, tensorboard: str) -> None:
        self.say(plain(f"Ray's dashboard: {dashboard or 'this cluster has none'}"))
        self.say(plain(f"Curves: tensorboard --logdir {shlex.quote(tensorboard)}"))

    def trials(self, record: SweepState, running: dict[str, Status]) -> None:
        if time.monotonic() - self._drawn < 0.25 and running:
            return
        names = {trial.name for _, trial in record.trials()}
        stages = {name: status for name, status in running.items() if name not in names}
        if self._live:
            self._live.update(self._table(record, running, stages))
        else:
            self._say_changes(record, stages)
        self._drawn = time.monotonic()

    def _say_changes(self, record: SweepState, stages: dict[str, Status]) -> None:
        now = {trial.name: (trial.state, _line(setting, trial)) for setting, trial in record.trials()}
        for name, (state, line) in (now | {name: ("running", f"{name}: running") for name in stages}).items():
            if self._states.get(name, "pending") != state and (self._drawn or state in ("running", "waiting")):
                self.say(plain(line))
            self._states[name] = state

    def _table(self, record: SweepState, running: dict[str, Status], stages: dict[str, Status]) -> Group:
        """What is running, then the best, then what is to come, as far as the screen has room."""
        pairs = record.trials()
        pairs.sort(key=lambda pair: (pair[1].status != "running", pair[1].status == "pending", _lag(record, *pair)))
        names = list(pairs[0][0].values) if pairs else []
        rows = [[name, *[""] * len(names), it.state, _progress(it), "", *_pace(it)] for name, it in stages.items()]
        for setting, trial in pairs:
            figures = [trial.state, _progress(trial), _dev(trial), *_pace(running.get(trial.name))]
            rows.append([trial.name, *map(shown, setting.values.values()), *figures])
        headings, room = ["trial", *names, "status", "step", "dev", "loss", "workers"], max(self._screen.height - 6, 3)
        return Group(table(headings, rows[:room]), plain(record.tally(), "bold"))


def show_sweep(record: SweepState) -> None:
    for variant, goal in record.goals.items():
        print_line(f"\n{' '.join(filter(None, [record.name, variant]))}: {record.tally(variant)}", "bold")
        if settings := record.leaderboard(variant):
            rows = map(_standing, settings[:_SETTINGS_SHOWN])
            console().print(
                table(["setting", *settings[0].values, f"dev {goal.metric}", "seeds", "steps", "status"], rows)
            )
        if len(settings) > _SETTINGS_SHOWN:
            print_line(f"These are the best of {len(settings):,}. `raytrain report` has them all.", "dim")
        for _, trial in record.trials(variant):
            if trial.error:
                print_line(f"{trial.name} failed: {trial.error.splitlines()[0]}", "red")


def show_winners(result: "SweepResult") -> None:
    for variant, winner in ({"": result.best} if result.best else result.winners).items():
        test = winner.metrics.get("test", {})
        scores = f"dev {winner.metric} {mean_and_spread(winner.mean, winner.spread)}"
        scores += f"; on test, {winner.trial} has {number(test[winner.metric])}" if winner.metric in test else ""
        print_line(f"\nBest{f' for {variant}' * bool(variant)}: {_values(winner.values)}", "bold")
        for line in (scores, f"Job: {winner.job}", f"Model: {winner.model}"):
            print_line(f"  {line}")


def _standing(setting: Setting) -> list[str]:
    figures = [mean_and_spread(setting.score, setting.spread), str(len(setting.scores) or ""), f"{setting.steps:,}"]
    return [setting.name, *map(shown, setting.values.values()), *figures, setting.status]


def _line(setting: Setting, trial: Trial) -> str:
    if trial.state == "waiting":
        return f"{trial.name}: waiting for room on the cluster"
    if trial.state == "running":
        return f"{trial.name}: running with {_values(setting.values)}"
    ending = f": {trial.error.splitlines()[0]}" if trial.error else f", dev {_dev(trial)}" * (trial.dev is not None)
    return f"{trial.name}: {trial.status} at step {trial.step:,}{ending}"


def _values(values: dict[str, object]) -> str:
    return " ".join(f"{name}={shown(value)}" for name, value in values.items()) or "the job as it is"


def _lag(record: SweepState, setting: Setting, trial: Trial) -> tuple[str, float]:
    return setting.variant, -record.goals[setting.variant].merit(trial.dev)


def _progress(of: Trial | Status) -> str:
    return f"{of.step:,}/{of.total_steps:,}" if of.total_steps else ""


def _dev(trial: Trial) -> str:
    return "" if trial.dev is None else number(trial.dev)


def _pace(status: Status | None) -> list[str]:
    return [number(status.loss), str(status.workers)] if status and status.step else ["", ""]
