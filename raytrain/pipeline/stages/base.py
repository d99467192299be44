"""What the stages that train nothing share. The driver does them itself."""

from collections.abc import Callable
from typing import Any

from raytrain.errors import Stopped
from raytrain.runs.events import OutputReady
from raytrain.runs.result import FinalScores, RunSummary
from raytrain.runs.writer import RunWriter


def at_work(run_writer: RunWriter, stopping: Callable[[], bool], state: str, what: str) -> Callable[[], None]:
    """For the driver's own long jobs: a call that shows it alive, and is where it stops if asked to."""

    def between() -> None:
        if stopping():
            raise Stopped
        run_writer.update(state, 0, what)

    between()
    return between


def finish(run_writer: RunWriter, draft: str, scores: FinalScores | None = None, **details: Any) -> None:
    run_writer.record(OutputReady(draft=draft, summary=RunSummary(scores=scores, details=details)))
