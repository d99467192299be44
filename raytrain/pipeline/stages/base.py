"""What the stages that train nothing share. The driver does them itself."""

from collections.abc import Callable
from typing import Any

from raytrain.errors import Stopped
from raytrain.runs.writer import RunWriter


def at_work(run_writer: RunWriter, stopping: Callable[[], bool], state: str, what: str) -> Callable[[], None]:
    """For the driver's own long jobs: a call that shows it alive, and is where it stops if asked to."""

    def between() -> None:
        if stopping():
            raise Stopped
        run_writer.update(state, 0, what)

    between()
    return between


def finish(run_writer: RunWriter, draft: str, **result: Any) -> None:
    nothing = {"steps": 0, "best_step": 0, "stopped_early": False, "steps_skipped": 0}
    unscored: dict[str, Any] = {"metrics": {}, "per_label": {}, "scoring": None}
    run_writer.record({"event": "finished", "model": draft, "result": nothing | unscored | result})
