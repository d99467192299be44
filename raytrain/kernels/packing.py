"""A micro-batch's texts in one row with no padding, for an encoder's layers. Attention alone sees them apart."""

from dataclasses import dataclass
from typing import Any

import torch

ENCODERS = {
    "distilbert": "transformer",
    **dict.fromkeys(("albert", "bert", "electra", "roberta", "xlm-roberta"), "encoder"),
}
"""Model types whose layers, but for attention, treat each token by itself; and what they call those layers."""

_WORTH_IT = 0.05
"""The share of padding below which moving the tokens costs more than it saves."""


@dataclass(frozen=True)
class Packing:
    places: torch.Tensor
    """Of the real tokens, in the flattened batch."""
    shape: torch.Size

    def pack(self, padded: torch.Tensor) -> torch.Tensor:
        return padded.flatten(0, 1).index_select(0, self.places)[None]

    def unpack(self, row: torch.Tensor) -> torch.Tensor:
        padded = row.new_zeros(self.shape.numel(), *row.shape[2:]).index_copy_(0, self.places, row.squeeze(0))
        return padded.unflatten(0, self.shape)


def pack_while_training(encoder: Any) -> None:
    """For a bare model of one of the `ENCODERS`, whose attention takes a `packing`. Padding comes out as zeros."""
    layers = getattr(encoder, ENCODERS[encoder.config.model_type])
    encoder.register_forward_pre_hook(_plan, with_kwargs=True)
    layers.register_forward_pre_hook(_pack, with_kwargs=True)
    layers.register_forward_hook(_unpack, with_kwargs=True)


def _plan(encoder: Any, arguments: tuple[Any, ...], named: dict[str, Any]) -> None:
    mask = named.get("attention_mask")
    looks_inside = any(
        named.get(key, getattr(encoder.config, key)) for key in ("output_hidden_states", "output_attentions")
    )
    if encoder.training and mask is not None and mask.ndim == 2 and not looks_inside:
        places = mask.flatten().nonzero()[:, 0]
        if len(places) < (1 - _WORTH_IT) * mask.numel():
            named["packing"] = Packing(places, mask.shape)


def _pack(layers: Any, arguments: tuple[Any, ...], named: dict[str, Any]) -> Any:
    if not (packing := named.get("packing")):
        return None
    if arguments:
        return (packing.pack(arguments[0]), *arguments[1:]), named
    return arguments, named | {"hidden_states": packing.pack(named["hidden_states"])}


def _unpack(layers: Any, arguments: tuple[Any, ...], named: dict[str, Any], output: Any) -> None:
    if packing := named.get("packing"):
        output.last_hidden_state = packing.unpack(output.last_hidden_state)
