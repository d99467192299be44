"""Scoring a held-out split, with its chunks shared among the workers."""

from typing import Any

from raytrain.data.labelled.shards import Shards
from raytrain.inference.batching import outcomes_for
from raytrain.tasks.core.task import Task
from raytrain.training.engines.replicated import Engine
from raytrain.training.group import GroupMember


class Evaluator:
    """A chunk is always batched in the same way, and scores come from pooled outcomes, so the worker count is moot."""

    def __init__(self, task: Task, engine: Engine, data: dict[str, Shards], batch_size: int) -> None:
        self._task, self._engine, self._data, self._batch_size = task, engine, data, batch_size
        self._latest: dict[str, tuple[int, dict[int, list[Any]]]] = {}

    def outcomes(self, split: str, step: int, group: GroupMember) -> list[Any]:
        """One for each record. Chunks that a worker has already judged for this step are not done again."""
        if split not in self._latest or self._latest[split][0] != step:
            self._latest[split] = step, {}
        shards, done = self._data[split], self._latest[split][1]
        finished = {chunk for chunks in group.all_gather_object(list(done)) for chunk in chunks}
        left = [chunk for chunk in range(shards.chunks) if chunk not in finished]
        self._engine.model.eval()
        try:
            with group.busy_with("evaluation"), self._engine.autocast():
                for chunk in left if self._engine.lockstep else left[group.rank :: group.size]:
                    done[chunk] = outcomes_for(
                        self._task,
                        self._engine.model,
                        shards.chunk(chunk),
                        self._batch_size,
                        between=lambda: group.check(urgent_only=False),
                    )
        finally:
            self._engine.model.train()
        pooled = {chunk: outcomes for part in group.all_gather_object(list(done.items())) for chunk, outcomes in part}
        return self._task.settle([outcome for chunk in range(shards.chunks) for outcome in pooled[chunk]])
