"""A run's progress in Ray's dashboard. The dashboard lists tasks by name, so each line is the name of an empty task."""

from collections.abc import Iterable
from typing import Any

from raytrain.cluster.compat import core as ray_compat
from raytrain.runs.events import Entry, Evaluated, OutputReady, StepMetrics

_STEP_SECONDS = 30.0


def dashboard_link() -> str | None:
    """Return the dashboard's address, with where to find the token if it asks for one."""
    address = ray_compat.dashboard_address()
    token = ray_compat.token_location()
    return f"{address} (it asks for the token in {token})" if address and token else address


def announce(actor: Any, title: str) -> Any:
    """Show a line in the dashboard by running an empty task of that name on the actor, and return the call."""
    return actor.__ray_call__.options(name=title, enable_task_events=True).remote(lambda _: None)


class Titles:
    """The choice of what the dashboard shows of a run's log: each evaluation, the end, and a step now and then."""

    def __init__(self, run: str) -> None:
        self._run = run
        self._step_shown = -_STEP_SECONDS

    def of(self, lines: Iterable[Entry], now: float) -> list[str]:
        """Return the titles of the tasks that stand for these new lines."""
        titles = []
        for line in lines:
            if isinstance(line, Evaluated):
                scores = ", ".join(f"{name} {value:.4g}" for name, value in line.metrics.items() if value is not None)
                titles.append(f"{self._run}: step {line.step}, dev {scores}")
            elif isinstance(line, OutputReady):
                titles.append(f"{self._run}: finished at step {line.step}")
            elif isinstance(line, StepMetrics) and line.loss is not None and now - self._step_shown >= _STEP_SECONDS:
                self._step_shown = now
                titles.append(f"{self._run}: step {line.step}, loss {line.loss:.4g}, workers {line.workers}")
        return titles
