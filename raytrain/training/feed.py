"""The micro-batches of each step, made ahead of time. They are the same on every worker."""

from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np

from raytrain.data.batches import Order, by_length, derive_seed
from raytrain.data.shards import Shards
from raytrain.tasks.base import Batch, Objective

_STEPS_AHEAD = 2


@dataclass(frozen=True)
class StepBatch:
    micro_batches: list[Batch]
    examples: int
    tokens: int

    @property
    def targets(self) -> float:
        return sum(batch.targets for batch in self.micro_batches)

    @property
    def costs(self) -> list[int]:
        return [batch.cost for batch in self.micro_batches]


class Feed:
    def __init__(self, objective: Objective, examples: Shards, order: Order, micro_batch: int) -> None:
        self._objective, self._examples, self._order, self._micro_batch = objective, examples, order, micro_batch
        self._pool = ThreadPoolExecutor(1, thread_name_prefix="prefetch")
        self._ahead: dict[int, Future[StepBatch]] = {}

    def get(self, step: int) -> StepBatch:
        self._ahead = {
            number: self._ahead.get(number) or self._pool.submit(self._make, number)
            for number in range(step, step + _STEPS_AHEAD + 1)
        }
        return self._ahead[step].result()

    def _make(self, step: int) -> StepBatch:
        examples = [self._examples[index] for index in self._order.indices(step)]
        micro_batches = [
            self._objective.collate(
                [examples[position] for position in positions],
                np.random.default_rng(derive_seed(self._order.seed, "collate", step, number)),
            )
            for number, positions in enumerate(by_length(examples, self._micro_batch))
        ]
        return StepBatch(micro_batches, len(examples), sum(len(example["input_ids"]) for example in examples))
