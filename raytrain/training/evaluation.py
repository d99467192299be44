"""Scoring a held-out split, with its chunks shared among the workers."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from raytrain.data.shards import Shards
from raytrain.inference.batching import index_batches, outcomes_for
from raytrain.tasks.core import capabilities
from raytrain.tasks.core.knowledge import IndexedTask
from raytrain.tasks.core.task import Task
from raytrain.training.engines.base import Engine
from raytrain.training.group import GroupMember

_INDEX = "index"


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
        """The step at which each split, and the task's index, was last worked on."""
        self._done: dict[str, dict[int, Any]] = {}
        """What this worker computed then, by chunk."""

    def outcomes(self, split: str, step: int, group: GroupMember) -> list[Any]:
        """Return an outcome for each record."""
        task = self.task_at(step, group)
        shards = self._data[split]

        def judge(chunk: int) -> list[Any]:
            items = shards.chunk(chunk)
            return outcomes_for(
                task, self._engine.model, items, self._batch_size, lambda: group.check(urgent_only=False)
            )

        own = self._own_chunks(split, shards.chunks, judge, step, group)
        pooled = {chunk: found for part in group.all_gather_object(list(own.items())) for chunk, found in part}
        return capabilities.settle(task, [outcome for chunk in range(shards.chunks) for outcome in pooled[chunk]])

    def task_at(self, step: int, group: GroupMember) -> Task:
        """Return the task with the vectors of its dictionary or graph, if it has one, under this step's weights."""
        task = self._task
        if not isinstance(task, IndexedTask):
            return task
        batches = index_batches(task)

        def embed(batch: int) -> np.ndarray:
            group.check(urgent_only=False)
            with torch.no_grad():
                return task.index_rows(self._engine.model, batches[batch])

        own = self._own_chunks(_INDEX, len(batches), embed, step, group)
        width = max(group.all_gather_object(max((rows.shape[1] for rows in own.values()), default=0)))
        index = torch.zeros(task.index_size, width)
        for batch, rows in own.items():
            index[batches[batch].start : batches[batch].stop] += torch.from_numpy(rows)
        index = index.to(self._engine.device)
        group.all_reduce(index)  # one worker fills each row, so the sum gathers them without rounding
        return task.with_index(index.cpu().numpy())

    def _own_chunks(
        self, name: str, count: int, work: Callable[[int], Any], step: int, group: GroupMember
    ) -> dict[int, Any]:
        """Return what `work` gives for this worker's share of the chunks. No two workers return the same one.

        A chunk that some worker has done for this step is not done again.
        """
        if self._steps.get(name) != step:
            self._steps[name] = step
            self._done[name] = {}
        done = self._done[name]
        holders = {chunk: rank for rank, chunks in enumerate(group.all_gather_object(list(done))) for chunk in chunks}
        left = [chunk for chunk in range(count) if chunk not in holders]
        together = self._engine.lockstep
        worked_on = left[group.rank // together :: group.size // together]
        share = worked_on[group.rank % together :: together]
        self._engine.model.eval()
        try:
            with group.busy_with("evaluation"), self._engine.evaluating():
                for chunk in worked_on:
                    done[chunk] = work(chunk)
        finally:
            self._engine.model.train()
        return {chunk: done[chunk] for chunk in (*share, *(n for n, rank in holders.items() if rank == group.rank))}
