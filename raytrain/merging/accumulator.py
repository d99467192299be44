"""The arithmetic of a merge. Models are added one at a time, so that only one is ever in memory."""

from collections import Counter
from collections.abc import Mapping
from typing import Any

import torch

from raytrain.config.stage_sections import Merge
from raytrain.models.lora import linear_layers

FISHER_FLOOR = 1e-6
_RIDGE = 1e-9


class MergeAccumulator:
    """An accumulator sums models towards a weighted mean.

    The plain average has no weights, Fisher's method has a number for each parameter, and RegMean has a matrix for each
    linear layer.
    """

    def __init__(self, settings: Merge) -> None:
        self._settings = settings
        self._counts: Counter[str] = Counter()
        self._sums: dict[str, torch.Tensor] = {}
        self._weight_sums: dict[str, torch.Tensor] = {}
        self._weighted_sums: dict[str, torch.Tensor] = {}

    def add(self, model: Any, statistics: Mapping[str, torch.Tensor]) -> None:
        """Add a model. A parameter that has no entry in `statistics` is simply averaged."""
        if self._settings.heads == "keep":
            prefix = "" if model.base_model is model else f"{model.base_model_prefix}."
            statistics = {name.removeprefix(prefix): each for name, each in statistics.items()}
        model = self._merged_part(model)
        transposed = _transposed(model)
        for name, value in self._parameters(model).items():
            self._counts[name] += 1
            self._sums[name] = self._sums.get(name, 0) + value.double()
            if name not in statistics:
                continue
            if self._settings.method == "fisher":
                weight = statistics[name].double().clamp(min=FISHER_FLOOR)
                weight = weight.T if name in transposed else weight
                weighted = weight * value.double()
            else:
                gram = statistics[name].double()
                alpha = self._settings.alpha
                weight = alpha * gram + (1 - alpha) * gram.diag().diag()
                weighted = weight @ value.double()
            self._weight_sums[name] = self._weight_sums.get(name, 0) + weight
            self._weighted_sums[name] = self._weighted_sums.get(name, 0) + weighted

    def write_into(self, model: Any) -> None:
        """Overwrite a model's parameters with the merge of all those that were added."""
        for name, value in self._parameters(self._merged_part(model)).items():
            mean = self._sums[name] / self._counts[name]
            weight = self._weight_sums.get(name)
            if weight is None:
                value.copy_(mean)
            elif self._settings.method == "fisher":
                value.copy_(self._weighted_sums[name] / weight)
            else:  # the ridge leaves the mean in any direction that no input took
                ridge = _RIDGE * float(weight.diag().mean()) or 1.0
                value.copy_(
                    torch.linalg.solve(
                        weight + ridge * torch.eye(len(weight)), self._weighted_sums[name] + ridge * mean
                    )
                )

    def _merged_part(self, model: Any) -> Any:
        return model.base_model if self._settings.heads == "keep" else model

    def _parameters(self, model: Any) -> dict[str, torch.Tensor]:
        """A pooler serves one task's head, so it is kept with the heads."""
        kept = ("own_head.", "pooler.") if self._settings.heads == "keep" else ()
        return {name: each for name, each in _inputs_first(model).items() if not name.startswith(kept)}


def _transposed(model: Any) -> set[str]:
    return {f"{name}.weight" for name, layer in linear_layers(model).items() if isinstance(layer, torch.nn.Linear)}


def _inputs_first(model: Any) -> dict[str, torch.Tensor]:
    """Return views of the parameters, in which each linear layer has a row for each input."""
    transposed = _transposed(model)
    return {name: each.detach().T if name in transposed else each.detach() for name, each in model.named_parameters()}
