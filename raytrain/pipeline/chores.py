"""What the stages that train nothing share. The driver does them itself."""

from collections.abc import Callable
from typing import Any

from raytrain.errors import Stopped
from raytrain.training.journal import Journal


def at_work(journal: Journal, stopping: Callable[[], bool], state: str, what: str) -> Callable[[], None]:
    """For the driver's own long jobs: a call that shows it alive, and is where it stops if asked to."""

    def between() -> None:
        if stopping():
            raise Stopped
        journal.update(state, 0, what)

    between()
    return between


def finish(journal: Journal, draft: str, **result: Any) -> None:
    nothing = {"steps": 0, "best_step": 0, "stopped_early": False, "steps_skipped": 0}
    unscored: dict[str, Any] = {"metrics": {}, "per_label": {}, "scoring": None}
    journal.record({"event": "finished", "model": draft, "result": nothing | unscored | result})
