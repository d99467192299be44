"""Packing a micro-batch's texts into one row with no padding for an encoder's layers. Only attention sees them apart.

Three hooks do it. The first adds a `packing` keyword to the encoder's call, which transformers hands down to the stack
of layers and from there to the attention function. The other two pack the stack's input and unpack its output.
"""

from dataclasses import dataclass
from typing import Any

import torch

from raytrain.kernels import compat

ENCODERS = {
    "distilbert": "transformer",
    "albert": "encoder",
    "bert": "encoder",
    "electra": "encoder",
    "roberta": "encoder",
    "xlm-roberta": "encoder",
}
"""These model types treat each token by itself outside attention. Each maps to the name of its stack of layers."""

_MIN_PADDING = 0.05
"""Below this share of padding, moving the tokens costs more than it saves."""


@dataclass
class Packing:
    """A packing says where the real tokens of one padded batch are."""

    positions: torch.Tensor
    """These index the flattened batch."""
    shape: torch.Size
    reached_attention: bool = False
    """The attention function sets this when it takes the texts apart."""

    def pack(self, padded: torch.Tensor) -> torch.Tensor:
        return padded.flatten(0, 1).index_select(0, self.positions)[None]

    def unpack(self, row: torch.Tensor) -> torch.Tensor:
        padded = row.new_zeros(self.shape.numel(), *row.shape[2:]).index_copy_(0, self.positions, row.squeeze(0))
        return padded.unflatten(0, self.shape)


def pack_while_training(encoder: Any) -> None:
    """Make a base model of one of the `ENCODERS` pack its texts in training mode. Its output for padding is zero.

    Its attention function must take a `packing`.
    """
    stack = getattr(encoder, ENCODERS[encoder.config.model_type], None)
    if stack is None or not _passes_packing_on(encoder, stack):
        compat.warn_of_fallback("packing", f"the layers of {encoder.config.model_type} are called in another way")
        return
    encoder.register_forward_pre_hook(_plan, with_kwargs=True)
    stack.register_forward_pre_hook(_pack, with_kwargs=True)
    stack.register_forward_hook(_unpack, with_kwargs=True)


def pack_t5_while_training(encoder: Any) -> None:
    """Do the same for T5's encoder, whose layers are in a plain list, and whose positions come as a bias."""
    try:
        first = encoder.block[0]
        attention = first.layer[0].SelfAttention
        takes_a_bias = "position_bias" in compat.parameters_of(attention.forward) and callable(attention.compute_bias)
    except AttributeError:
        takes_a_bias = False
    if not (takes_a_bias and _passes_packing_on(encoder, first)):
        compat.warn_of_fallback("packing", "the layers of t5 are called in another way")
        return
    encoder.register_forward_pre_hook(_plan, with_kwargs=True)
    first.register_forward_pre_hook(_pack, with_kwargs=True)
    attention.register_forward_pre_hook(_give_padded_bias, with_kwargs=True)
    encoder.register_forward_hook(_unpack, with_kwargs=True)


def _give_padded_bias(attention: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    """The first layer would make the bias for one long row. The other layers take theirs from it."""
    if packing := kwargs.get("packing"):
        kwargs["position_bias"] = attention.compute_bias(packing.shape[1], packing.shape[1], device=args[0].device)


def _passes_packing_on(encoder: Any, stack: Any) -> bool:
    of_stack = compat.parameters_of(stack.forward)
    return "**" in compat.parameters_of(encoder.forward) and "**" in of_stack and of_stack[0] == "hidden_states"


def _plan(encoder: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    mask = kwargs.get("attention_mask")
    returns_inner_states = any(
        kwargs.get(key, getattr(encoder.config, key)) for key in ("output_hidden_states", "output_attentions")
    )
    if encoder.training and mask is not None and mask.ndim == 2 and not returns_inner_states:
        positions = mask.flatten().nonzero()[:, 0]
        if len(positions) < (1 - _MIN_PADDING) * mask.numel():
            kwargs["packing"] = Packing(positions, mask.shape)


def _pack(stack: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    packing = kwargs.get("packing")
    if packing is None:
        return None
    if args:
        return (packing.pack(args[0]), *args[1:]), kwargs
    return args, kwargs | {"hidden_states": packing.pack(kwargs["hidden_states"])}


def _unpack(stack: Any, args: tuple[Any, ...], kwargs: dict[str, Any], output: Any) -> None:
    packing = kwargs.get("packing")
    if packing is None:
        return
    if not packing.reached_attention:
        raise compat.broken_assumption("packing", "attention saw the texts of a batch as one")
    output.last_hidden_state = packing.unpack(output.last_hidden_state)
