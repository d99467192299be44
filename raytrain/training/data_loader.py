"""The micro-batches of each step, made ahead of time. They do not depend on which worker makes them."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np

from raytrain.data.corpus.blocks import Blocks
from raytrain.data.labelled.shards import Shards
from raytrain.data.samplers import MixtureSampler, ShuffleSampler, by_length, derive_seed
from raytrain.tasks.core.batch import Batch
from raytrain.tasks.core.capabilities import CorpusTask
from raytrain.tasks.core.task import Objective, Task
from raytrain.training.load_balancing import shares_for
from raytrain.training.run_spec import RunSpec, sampler_of, total_steps

_STEPS_AHEAD = 2


@dataclass(frozen=True)
class PhaseData:
    """Steps that draw the same kind of batch: a phase, or the whole run."""

    steps: range
    examples: Shards | Blocks
    order: ShuffleSampler | MixtureSampler
    micro_batch: int


@dataclass(frozen=True)
class StepBatch:
    micro_batch: Callable[[int], Batch]
    costs: list[int]
    examples: int
    tokens: int
    epoch: float
    of_corpus: bool
    targets: float | None = None
    """Over all micro-batches. On a corpus they are counted only as the step is computed."""
    shares: Sequence[Sequence[int]] = ()
    """The micro-batches of each worker."""

    def targets_in(self, numbers: Sequence[int]) -> dict[int, float]:
        return {number: self.micro_batch(number).targets for number in numbers}

    def assigned(self, shares: Sequence[Sequence[int]], targets: Sequence[float]) -> "StepBatch":
        """`targets` are those of each micro-batch. If nobody has counted them yet, this worker collates them all."""
        if not (self.of_corpus or targets):
            targets = list(self.targets_in(range(len(self.costs))).values())
        return dataclasses.replace(self, shares=shares, targets=None if self.of_corpus else sum(targets))


class StepLoader:
    def __init__(self, objective: Objective, stretches: Sequence[PhaseData], seed: int) -> None:
        self._objective, self._stretches, self._seed = objective, stretches, seed
        self._pool = ThreadPoolExecutor(1, thread_name_prefix="prefetch")
        self._ahead: dict[int, Future[StepBatch]] = {}

    def get(self, step: int, rank: int, paces: Sequence[float]) -> StepBatch:
        """The worker's rank and the pace of each worker only tell which micro-batches are worth making ahead."""
        self._ahead = {
            number: self._ahead.get(number) or self._pool.submit(self._with_its_share, number, rank, paces)
            for number in range(step, min(step + _STEPS_AHEAD + 1, self._stretches[-1].steps.stop))
        }
        return self._ahead[step].result()

    def count_ahead(self, step: int, rank: int, paces: Sequence[float]) -> tuple[dict[int, float], int]:
        """The targets in this worker's likely share of a coming step, and how many micro-batches that step has.

        Workers pool these counts a step early, so that none has to collate the others' micro-batches.
        """
        if step not in self._ahead or isinstance(self._stretches[0].examples, Blocks):
            return {}, 0
        batch = self._ahead[step].result()
        return batch.targets_in(shares_for(batch.costs, paces)[rank]), len(batch.costs)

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

        costs = [len(group) * lengths[group[0]] for group in groups]
        done = (
            len(range(each.steps.start, min(step + 1, each.steps.stop))) / each.order.steps_per_epoch
            for each in self._stretches
        )
        return StepBatch(micro_batch, costs, len(indices), sum(lengths), sum(done), of_corpus=examples is None)

    def _with_its_share(self, step: int, rank: int, paces: Sequence[float]) -> StepBatch:
        batch = self.make(step)
        for number in shares_for(batch.costs, paces)[rank]:
            batch.micro_batch(number)
        return batch


def phases_of(run_spec: RunSpec, task: Task, shards: Shards | None) -> list[PhaseData]:
    """`shards` are the training examples, unless the run is on a corpus."""
    job, train = run_spec.job, run_spec.job.train
    whole, micro_batch = range(1, total_steps(job, run_spec.data) + 1), train.micro_batch or train.batch_size
    if shards is not None:
        return [PhaseData(whole, shards, sampler_of(job, run_spec.data), micro_batch)]
    assert isinstance(task, CorpusTask)
    tokens, weights = run_spec.data.tokens(), [each.weight for each in job.data.mix.values()]
    tokens.copy_in_background()

    def stretch(steps: range, max_length: int | None, batch_size: int, micro_batch: int) -> PhaseData:
        blocks, seed = Blocks(tokens, *task.window(max_length)), derive_seed(train.seed, steps.start)
        order = (
            MixtureSampler(blocks.sizes, weights, batch_size, seed)
            if weights
            else ShuffleSampler(len(blocks), batch_size, seed)
        )
        return PhaseData(steps, blocks, order, micro_batch)

    return [
        stretch(steps, phase.max_length, phase.batch_size or train.batch_size, phase.micro_batch or micro_batch)
        for phase, steps in zip(train.phases, train.phase_steps(), strict=True)
    ] or [stretch(whole, None, train.batch_size, micro_batch)]
