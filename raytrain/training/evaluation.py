"""Scoring a held-out split, with its chunks shared among the workers."""

from typing import Any

from raytrain.data.shards import Shards
from raytrain.inference.batching import outcomes_for
from raytrain.tasks.core import capabilities
from raytrain.tasks.core.task import Task
from raytrain.training.engines.base import Engine
from raytrain.training.group import GroupMember


class Evaluator:
    """Runs the model over a held-out split.

    A chunk is always batched in the same way, and scores come from the pooled outcomes of all chunks, so they do not
    depend on the number of workers.
    """

    def __init__(self, task: Task, engine: Engine, data: dict[str, Shards], batch_size: int) -> None:
        self._task = task
        self._engine = engine
        self._data = data
        self._batch_size = batch_size
        self.held_out_splits = [split for split in data if split != "train"]
        self._steps: dict[str, int] = {}
        """The step at which each split was last evaluated."""
        self._done: dict[str, dict[int, list[Any]]] = {}
        """The outcomes that this worker computed then, by split and chunk."""

    def outcomes(self, split: str, step: int, group: GroupMember) -> list[Any]:
        """Return an outcome for each record. A chunk that some worker has done for this step is not done again."""
        if self._steps.get(split) != step:
            self._steps[split] = step
            self._done[split] = {}
        shards = self._data[split]
        done = self._done[split]
        finished = {chunk for chunks in group.all_gather_object(list(done)) for chunk in chunks}
        left = [chunk for chunk in range(shards.chunks) if chunk not in finished]
        share = left if self._engine.lockstep else left[group.rank :: group.size]
        self._engine.model.eval()
        try:
            with group.busy_with("evaluation"), self._engine.autocast():
                for chunk in share:
                    done[chunk] = outcomes_for(
                        self._task,
                        self._engine.model,
                        shards.chunk(chunk),
                        self._batch_size,
                        before_batch=lambda: group.check(urgent_only=False),
                    )
        finally:
            self._engine.model.train()
        pooled = {chunk: outcomes for part in group.all_gather_object(list(done.items())) for chunk, outcomes in part}
        return capabilities.settle(self._task, [outcome for chunk in range(shards.chunks) for outcome in pooled[chunk]])
