"""Scoring a held-out split, with its chunks shared among the workers."""

from typing import Any

from raytrain.data.shards import Shards
from raytrain.inference.running import outcomes_for
from raytrain.tasks.base import Scores, Task
from raytrain.training.engine import Engine
from raytrain.training.group import Group


class Evaluator:
    """A chunk is always batched in the same way, and scores come from pooled outcomes, so the worker count is moot."""

    def __init__(self, task: Task, engine: Engine, data: dict[str, Shards], batch_size: int) -> None:
        self._task, self._engine, self._data, self._batch_size = task, engine, data, batch_size
        self._subject: tuple[str, int] | None = None
        self._done: dict[int, list[Any]] = {}

    def score(self, split: str, step: int, group: Group) -> Scores:
        """Chunks that a worker finished before the group changed are not done again."""
        if self._subject != (split, step):
            self._subject, self._done = (split, step), {}
        shards = self._data[split]
        finished = {chunk for chunks in group.gather(list(self._done)) for chunk in chunks}
        left = [chunk for chunk in range(shards.chunks) if chunk not in finished]
        self._engine.model.eval()
        try:
            for chunk in left if self._engine.lockstep else left[group.rank :: group.size]:
                with self._engine.autocast():
                    self._done[chunk] = outcomes_for(
                        self._task,
                        self._engine.model,
                        shards.chunk(chunk),
                        self._batch_size,
                        between=lambda: group.check(urgent_only=False),
                    )
        finally:
            self._engine.model.train()
        pooled = {chunk: outcomes for done in group.gather(list(self._done.items())) for chunk, outcomes in done}
        self._subject = None
        return self._task.score([outcome for chunk in range(shards.chunks) for outcome in pooled[chunk]])
