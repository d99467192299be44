"""Several models of one task and one tokenizer that answer together, by the mean of their outputs."""

from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any

import torch

from raytrain.tasks.core.task import Task, prediction_forward


class Ensemble:
    """It is called as an export is, with the task's `forward` built in. The mean of logits is a product of experts."""

    def __init__(self, task: Task, members: Sequence[Any]) -> None:
        self._task = task
        self._members = members
        self.device = members[0].device

    def __call__(self, **inputs: torch.Tensor) -> Any:
        outputs = [prediction_forward(self._task, member, inputs).float() for member in self._members]
        return SimpleNamespace(logits=torch.stack(outputs).mean(dim=0))
