"""A classifier reads only the first token of its last layer, so that layer's products can leave the others out.

Their rows come out as zeros. Every tensor keeps its shape, and dropout draws what it would have drawn.
"""

from typing import Any

import torch

from raytrain.kernels.switch import kernels_are_on

CLASSIFIERS = tuple(f"{name}ForSequenceClassification" for name in ("Bert", "Electra", "Roberta", "XLMRoberta"))


def skip_unread_tokens(model: Any) -> None:
    """Do so while one of the `CLASSIFIERS` trains, in the passes of the whole model that return no inner states.

    It is not for a model with activation checkpointing, whose layers run again outside such a pass.
    """
    if kernels_are_on() and type(model).__name__ in CLASSIFIERS and not model.config.chunk_size_feed_forward:
        _FirstTokens(model)


class _FirstTokens:
    def __init__(self, model: Any) -> None:
        self._skips = False
        self._rows: torch.Tensor | None = None
        """In a pass that skips, the places of the first tokens among all of the layer's."""
        self._shape = torch.Size()
        layer = model.base_model.encoder.layer[-1]
        self._outputs = layer, layer.output, model.base_model.encoder, model.base_model
        self._hooks = self._hook_count()
        model.register_forward_pre_hook(self._begin, with_kwargs=True)
        model.register_forward_hook(self._end, always_call=True)
        layer.register_forward_pre_hook(self._find_rows, with_kwargs=True)
        projection = layer.attention.output.dense
        for first, last in ((projection, projection), (layer.intermediate, layer.output.dense)):
            first.register_forward_pre_hook(self._select)
            last.register_forward_hook(self._put_back)

    def _hook_count(self) -> int:
        """A task that adds a hook to one of these may well read the other tokens."""
        return sum(len(module._forward_hooks) for module in self._outputs)

    def _begin(self, model: Any, args: Any, kwargs: dict[str, Any]) -> None:
        is_read = kwargs.get("output_hidden_states", model.config.output_hidden_states)
        is_read = is_read or self._hook_count() != self._hooks
        self._skips = model.training and not is_read

    def _end(self, *_: Any) -> None:
        self._skips = False
        self._rows = None

    def _find_rows(self, layer: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if not self._skips:
            return
        self._shape = args[0].shape[:2]
        packing = kwargs.get("packing")
        positions, width = (
            (packing.positions, packing.shape[1]) if packing else (torch.arange(self._shape.numel()), self._shape[1])
        )
        self._rows = (positions % width == 0).nonzero()[:, 0]

    def _select(self, module: Any, args: tuple[torch.Tensor]) -> torch.Tensor | None:
        return None if self._rows is None else args[0].flatten(0, 1)[self._rows]

    def _put_back(self, module: Any, args: Any, output: torch.Tensor) -> torch.Tensor | None:
        if self._rows is None:
            return None
        whole = output.new_zeros(self._shape.numel(), output.shape[1]).index_copy_(0, self._rows, output)
        return whole.view(*self._shape, -1)
