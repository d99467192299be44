"""The micro-batches of each step, made ahead of time. They do not depend on which worker makes them."""

import functools
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np

from raytrain.data.batches import Mixture, Order, by_length, derive_seed, share_out
from raytrain.data.blocks import Blocks
from raytrain.data.shards import Shards
from raytrain.tasks.base import Objective, Task
from raytrain.tasks.batch import Batch
from raytrain.training.workload import Workload, order_of, total_steps

_STEPS_AHEAD = 2


@dataclass(frozen=True)
class Stretch:
    """Steps that draw the same kind of batch: a phase, or the whole run."""

    steps: range
    examples: Shards | Blocks
    order: Order | Mixture
    micro_batch: int


@dataclass(frozen=True)
class StepBatch:
    micro_batch: Callable[[int], Batch]
    costs: list[int]
    examples: int
    tokens: int
    epoch: float
    targets: float | None
    """None if each worker reads only its own share, as it does of a corpus."""


class Feed:
    def __init__(self, objective: Objective, stretches: Sequence[Stretch], seed: int) -> None:
        self._objective, self._stretches, self._seed = objective, stretches, seed
        self._pool = ThreadPoolExecutor(1, thread_name_prefix="prefetch")
        self._ahead: dict[int, Future[StepBatch]] = {}

    def get(self, step: int, rank: int, workers: int) -> StepBatch:
        """The worker's place only tells what is worth making ahead."""
        self._ahead = {
            number: self._ahead.get(number) or self._pool.submit(self._with_its_share, number, rank, workers)
            for number in range(step, min(step + _STEPS_AHEAD + 1, self._stretches[-1].steps.stop))
        }
        return self._ahead[step].result()

    def make(self, step: int) -> StepBatch:
        stretch = next(each for each in self._stretches if step in each.steps)
        source, indices = stretch.examples, stretch.order.indices(step + 1 - stretch.steps.start)
        if isinstance(source, Blocks):
            examples, lengths = None, source.lengths(indices)
        else:
            examples = source.take(indices)
            lengths = [len(example["input_ids"]) for example in examples]
        groups = by_length(lengths, stretch.micro_batch)

        @functools.cache
        def micro_batch(number: int) -> Batch:
            own = (
                [examples[n] for n in groups[number]] if examples else source.take([indices[n] for n in groups[number]])
            )
            return self._objective.collate(own, np.random.default_rng(derive_seed(self._seed, "collate", step, number)))

        if examples:
            batches = [*map(micro_batch, range(len(groups)))]
            costs, targets = [each.cost for each in batches], sum(each.targets for each in batches)
        else:
            costs, targets = [len(group) * lengths[group[0]] for group in groups], None
        done = (
            len(range(each.steps.start, min(step + 1, each.steps.stop))) / each.order.steps_per_epoch
            for each in self._stretches
        )
        return StepBatch(micro_batch, costs, len(indices), sum(lengths), sum(done), targets)

    def _with_its_share(self, step: int, rank: int, workers: int) -> StepBatch:
        batch = self.make(step)
        for number in share_out(batch.costs, workers)[rank]:
            batch.micro_batch(number)
        return batch


def stretches_of(workload: Workload, task: Task, shards: Shards | None) -> list[Stretch]:
    """`shards` are the training examples, unless the run is on a corpus."""
    job, train = workload.job, workload.job.train
    whole, micro_batch = range(1, total_steps(job, workload.data) + 1), train.micro_batch or train.batch_size
    if shards is not None:
        return [Stretch(whole, shards, order_of(job, workload.data), micro_batch)]
    tokens, weights = workload.data.tokens(), [each.weight for each in job.data.mix.values()]
    tokens.copy_in_background()

    def stretch(steps: range, max_length: int | None, batch_size: int, micro_batch: int) -> Stretch:
        blocks, seed = Blocks(tokens, *task.window(max_length)), derive_seed(train.seed, steps.start)
        order = Mixture(blocks.sizes, weights, batch_size, seed) if weights else Order(len(blocks), batch_size, seed)
        return Stretch(steps, blocks, order, micro_batch)

    return [
        stretch(steps, phase.max_length, phase.batch_size or train.batch_size, phase.micro_batch or micro_batch)
        for phase, steps in zip(train.phases, train.phase_steps(), strict=True)
    ] or [stretch(whole, None, train.batch_size, micro_batch)]
