"""The first pass of GradCache (Gao et al., 2021), for a loss that spans the whole batch, as a contrastive one does.

`raytrain.tasks.core.grad_cache` has the objective's side of it.
"""

import dataclasses
from collections.abc import Mapping, Sequence

import torch

from raytrain.tasks.core.grad_cache import GradCacheObjective
from raytrain.training.data_loader import StepBatch
from raytrain.training.engines.base import Engine
from raytrain.training.group import Group, WorkerControl


def with_embedding_grads(
    step: StepBatch,
    share: Sequence[tuple[int, float]],
    seeds: Mapping[int, int],
    objective: GradCacheObjective,
    engine: Engine,
    group: Group,
    worker: WorkerControl,
) -> StepBatch:
    """Return the step's batch, with the gradient of the whole loss with respect to each micro-batch's embeddings.

    This worker embeds its `share` with no gradient, under the dropout `seeds` that the second pass will use too.
    """
    batches = [step.micro_batch(number) for number in range(len(step.costs))]
    sizes = [len(batch.answers["keys"]) for batch in batches]
    vectors = torch.zeros(sum(sizes), engine.model.config.hidden_size, device=engine.device)
    for number, weight in share:
        worker.check()
        with engine.dropout_seeded(seeds[number]), torch.no_grad(), engine.autocast():
            found = objective.vectors(engine.model, batches[number].to(engine.device))
            vectors.split(sizes)[number].add_(found, alpha=weight)
    # One worker fills each row and the others leave it 0, so the sum gathers the rows without rounding.
    group.all_reduce(vectors)
    ready = objective.with_embedding_grads(vectors, batches)
    return dataclasses.replace(step, micro_batch=ready.__getitem__)
