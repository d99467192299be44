"""The data loader. It makes the micro-batches of each step ahead of time, and they do not depend on who makes them."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np

from raytrain.data.corpus.blocks import Blocks
from raytrain.data.samplers import MixtureSampler, ShuffleSampler, derive_seed, group_by_length
from raytrain.data.shards import Shards
from raytrain.tasks.core.batch import Batch
from raytrain.tasks.core.capabilities import CorpusTask
from raytrain.tasks.core.task import Objective, Task
from raytrain.training.load_balancing import shares_for
from raytrain.training.run_spec import RunSpec, sampler_of, total_steps

_PREFETCHED_STEPS = 2


@dataclass(frozen=True)
class PhaseData:
    """The data of consecutive steps that draw the same kind of batch: one of `train.phases`, or the whole run."""

    steps: range
    examples: Shards | Blocks
    sampler: ShuffleSampler | MixtureSampler
    micro_batch: int

    def epochs_after(self, step: int) -> float:
        """Return how many epochs of this phase are done after a step of the run."""
        return len(range(self.steps.start, min(step + 1, self.steps.stop))) / self.sampler.steps_per_epoch


@dataclass(frozen=True)
class StepBatch:
    """The batch of one step, cut into numbered micro-batches."""

    micro_batch: Callable[[int], Batch]
    """A function that returns the micro-batch with a given number. It collates each when it is first asked for."""
    costs: list[int]
    """The tokens in each micro-batch, padding included."""
    examples: int
    tokens: int
    epoch: float
    of_corpus: bool
    key: tuple[int, ...]
    """What its seeds are derived from: the step, and the island if there are several."""
    targets: float | None = None
    """The targets in all micro-batches. It is None on a corpus, where they are counted as the step is computed."""
    shares: Sequence[Sequence[int]] = ()
    """The numbers of each worker's micro-batches."""

    def assigned(self, shares: Sequence[Sequence[int]], targets: Sequence[float]) -> "StepBatch":
        """Return the batch with its `shares` and its total of `targets`, which has a count for each micro-batch.

        If `targets` is empty, nobody has counted them yet, and this worker collates every micro-batch to do so.
        """
        if self.of_corpus:
            return dataclasses.replace(self, shares=shares)
        if not targets:
            targets = [self.micro_batch(number).targets for number in range(len(self.costs))]
        return dataclasses.replace(self, shares=shares, targets=sum(targets))


class StepLoader:
    """Gives the batch of any step, as a function of the data, the seed and the step. It has no state to save."""

    def __init__(self, objective: Objective, phases: Sequence[PhaseData], seed: int) -> None:
        self._objective = objective
        self._phases = phases
        self._seed = seed
        self._pool = ThreadPoolExecutor(1, thread_name_prefix="prefetch")
        self._prefetched: dict[int, Future[StepBatch]] = {}

    def get(self, step: int, rank: int, paces: Sequence[float]) -> StepBatch:
        """Return the batch of a step, and start to make those of the next steps.

        The worker's rank and the pace of each worker only tell which micro-batches are worth collating ahead.
        """
        self._prefetched = {
            number: self._prefetched.get(number) or self._pool.submit(self._prefetch, number, rank, paces)
            for number in range(step, min(step + _PREFETCHED_STEPS + 1, self._phases[-1].steps.stop))
        }
        return self._prefetched[step].result()

    def count_ahead(self, step: int, rank: int, paces: Sequence[float]) -> list[float]:
        """Return the targets in each micro-batch of a coming step, with 0 for those outside this worker's likely share.

        Workers sum these lists a step early, so that none has to collate the others' micro-batches.
        """
        if step not in self._prefetched or isinstance(self._phases[0].examples, Blocks):
            return []
        batch = self._prefetched[step].result()
        targets = [0.0] * len(batch.costs)
        for number in shares_for(batch.costs, paces)[rank]:
            targets[number] = batch.micro_batch(number).targets
        return targets

    def make(self, step: int, island: int = 0, islands: int = 1) -> StepBatch:
        """Return the batch of a step, or one island's part of it, with no prefetching."""
        phase = next(each for each in self._phases if step in each.steps)
        source = phase.examples
        indices = phase.sampler.indices(step + 1 - phase.steps.start)[island::islands]
        key = (step, island) if islands > 1 else (step,)
        if isinstance(source, Blocks):
            examples = None  # a worker reads only the blocks of its own micro-batches
            lengths = source.lengths(indices)
        else:
            examples = source.take(indices)
            lengths = [len(example["input_ids"]) for example in examples]
        groups = group_by_length(lengths, phase.micro_batch)

        @functools.cache
        def micro_batch(number: int) -> Batch:
            group = groups[number]
            own = [examples[n] for n in group] if examples else source.take([indices[n] for n in group])
            return self._objective.collate(own, np.random.default_rng(derive_seed(self._seed, "collate", *key, number)))

        costs = [len(group) * lengths[group[0]] for group in groups]
        epoch = sum(each.epochs_after(step) for each in self._phases)
        return StepBatch(micro_batch, costs, len(indices), sum(lengths), epoch, of_corpus=examples is None, key=key)

    def _prefetch(self, step: int, rank: int, paces: Sequence[float]) -> StepBatch:
        batch = self.make(step)
        for number in shares_for(batch.costs, paces)[rank]:
            batch.micro_batch(number)
        return batch


def phases_of(run_spec: RunSpec, task: Task, shards: Shards | None) -> list[PhaseData]:
    """Return the data of each phase of a run. `shards` are the training examples, or None for a run on a corpus."""
    job, train = run_spec.job, run_spec.job.train
    all_steps = range(1, total_steps(job, run_spec.data) + 1)
    micro_batch = train.micro_batch or train.batch_size
    if shards is not None:
        return [PhaseData(all_steps, shards, sampler_of(job, run_spec.data), micro_batch)]
    assert isinstance(task, CorpusTask)
    tokens = run_spec.data.tokens()
    tokens.copy_in_background()
    weights = [each.weight for each in job.data.mix.values()]

    def corpus_phase(steps: range, max_length: int | None, batch_size: int, micro_batch: int) -> PhaseData:
        blocks = Blocks(tokens, *task.window(max_length))
        seed = derive_seed(train.seed, steps.start)
        if weights:
            return PhaseData(steps, blocks, MixtureSampler(blocks.sizes, weights, batch_size, seed), micro_batch)
        return PhaseData(steps, blocks, ShuffleSampler(len(blocks), batch_size, seed), micro_batch)

    if not train.phases:
        return [corpus_phase(all_steps, None, train.batch_size, micro_batch)]
    return [
        corpus_phase(steps, phase.max_length, phase.batch_size or train.batch_size, phase.micro_batch or micro_batch)
        for phase, steps in zip(train.phases, train.phase_steps(), strict=True)
    ]
