"""Logits over a vocabulary, which are so large that they are made only where they are needed."""

from collections.abc import Mapping
from typing import Any

import torch

from raytrain.kernels.cross_entropy import summed_loss
from raytrain.tasks.core.batch import Batch
from raytrain.tasks.core.overrides import must_call
from raytrain.tasks.core.task import Task


def token_loss(task: Task, model: Any, batch: Batch) -> torch.Tensor:
    """Return the summed loss of a task that predicts tokens.

    The fast kernel never holds all the logits, so it is passed over if a user's `logits` or `row_losses` needs them.
    """
    if must_call(task, "logits") or must_call(task, "row_losses"):
        return task.row_losses(task.logits(model, batch), batch).sum()
    return summed_loss(model, lambda: task.logits(model, batch), batch.answers["labels"])


def logits_at(model: Any, inputs: Mapping[str, torch.Tensor], positions: torch.Tensor) -> torch.Tensor:
    """Return the logits at these flat positions only. The others would cost as much as the rest of a step."""
    head = model.get_output_embeddings()
    with head.register_forward_pre_hook(lambda _, states: (states[0].flatten(0, 1)[positions][None],)):
        logits: torch.Tensor = model(**inputs, use_cache=False).logits.squeeze(0).float()
    return logits
