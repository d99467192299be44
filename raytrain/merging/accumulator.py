"""The arithmetic of a merge. Models are added one at a time, so that only one is ever in memory."""

from collections.abc import Mapping
from typing import Any

import torch

from raytrain.config.stage_sections import Merge
from raytrain.models.lora import linear_layers

FISHER_FLOOR = 1e-6
_RIDGE = 1e-9


class MergeAccumulator:
    """Each method is a weighted mean: with no weights, with a number for each parameter, or a matrix for each layer."""

    def __init__(self, settings: Merge) -> None:
        self._settings, self._count = settings, 0
        self._plain: dict[str, torch.Tensor] = {}
        self._weights: dict[str, torch.Tensor] = {}
        self._weighted: dict[str, torch.Tensor] = {}

    def add(self, model: Any, statistics: Mapping[str, torch.Tensor]) -> None:
        self._count, transposed = self._count + 1, _transposed(model)
        for name, value in _inputs_first(model).items():
            self._plain[name] = self._plain.get(name, 0) + value.double()
            if name not in statistics:
                continue
            if self._settings.method == "fisher":
                weight = statistics[name].double().clamp(min=FISHER_FLOOR)
                weight = weight.T if name in transposed else weight
                weighted = weight * value.double()
            else:
                gram, alpha = statistics[name].double(), self._settings.alpha
                weight = alpha * gram + (1 - alpha) * gram.diag().diag()
                weighted = weight @ value.double()
            self._weights[name] = self._weights.get(name, 0) + weight
            self._weighted[name] = self._weighted.get(name, 0) + weighted

    def write_into(self, model: Any) -> None:
        for name, value in _inputs_first(model).items():
            mean, weight = self._plain[name] / self._count, self._weights.get(name)
            if weight is None:
                value.copy_(mean)
            elif self._settings.method == "fisher":
                value.copy_(self._weighted[name] / weight)
            else:  # the ridge leaves the mean in any direction that no input took
                ridge = _RIDGE * float(weight.diag().mean()) or 1.0
                value.copy_(
                    torch.linalg.solve(weight + ridge * torch.eye(len(weight)), self._weighted[name] + ridge * mean)
                )


def _transposed(model: Any) -> set[str]:
    return {f"{name}.weight" for name, layer in linear_layers(model).items() if isinstance(layer, torch.nn.Linear)}


def _inputs_first(model: Any) -> dict[str, torch.Tensor]:
    """Views of the parameters, in which a linear layer has a row for each input."""
    transposed = _transposed(model)
    return {name: each.detach().T if name in transposed else each.detach() for name, each in model.named_parameters()}
