"""Attention masks that are made without reading a value back from the GPU.

In each pass transformers looks at the padding mask, to see whether it can be dropped, or at the positions, to see
whether texts were packed into one row. Either makes the host wait for the card. The host made the batch and knows
both, so it passes a mask that hides nothing as one value with strides of 0, which can be told without reading it.
"""

from typing import Any

import torch
import transformers

from raytrain.kernels import attention, compat, sequences
from raytrain.kernels.switch import kernels_are_on

MODEL_TYPES = (*attention.MODEL_TYPES, "llama", "mistral", "qwen2")

_NAME = "raytrain_sdpa"
_ALL_ONES_AT = "all_ones_at_version"
_KEYS_THAT_SET_POSITIONS = ("position_ids", "cache", "past_key_values")
_SDPA_MASK_PARAMETERS = {"attention_mask", "allow_is_causal_skip", "allow_is_bidirectional_skip"}


def note_no_padding(mask: torch.Tensor) -> None:
    """Mark a mask that the host knows to be all ones. The mark lapses if the mask is written to."""
    if not mask.is_inference():
        setattr(mask, _ALL_ONES_AT, mask._version)


def make_masks_without_waiting(model: torch.nn.Module) -> None:
    """Make the submodels of the `MODEL_TYPES` build their masks without reading from the GPU."""
    if not kernels_are_on():
        return
    if not _SDPA_MASK_PARAMETERS.issubset(compat.parameters_of(_sdpa_mask())):
        compat.warn_of_fallback("attention mask", "transformers' own takes other arguments")
        return
    transformers.AttentionInterface.register(_NAME, sequences.attend)
    transformers.AttentionMaskInterface.register(_NAME, _make_mask)
    for part in compat.replace_sdpa(model, _NAME, MODEL_TYPES):
        if compat.submodels(part) != [part]:  # the innermost models make the masks
            continue
        parameters = compat.parameters_of(part.forward)
        if parameters[0] == "input_ids" and "attention_mask" in parameters:
            part.register_forward_pre_hook(_mark_full_masks, with_kwargs=True)
        else:
            compat.warn_of_fallback("attention mask", f"{type(part).__name__} takes other arguments")


def _sdpa_mask() -> Any:
    return transformers.AttentionMaskInterface()["sdpa"]


def _mark_full_masks(stack: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    ids = args[0] if args else kwargs.get("input_ids")
    if ids is None or len(args) > 1 or any(kwargs.get(key) is not None for key in _KEYS_THAT_SET_POSITIONS):
        return
    if kwargs.get("attention_mask") is None:
        kwargs["attention_mask"] = _all_ones(ids)
    for key in ("attention_mask", "encoder_attention_mask"):
        mask: Any = kwargs.get(key)
        if hasattr(mask, _ALL_ONES_AT) and getattr(mask, _ALL_ONES_AT) == mask._version:
            kwargs[key] = _all_ones(mask)


def _all_ones(like: torch.Tensor) -> torch.Tensor:
    return torch.ones((), dtype=torch.bool, device=like.device).expand(like.shape)


def _make_mask(attention_mask: torch.Tensor | None = None, **settings: Any) -> torch.Tensor | None:
    if attention_mask is not None and not any(attention_mask.stride()):
        attention_mask = None  # with no mask, attention takes its fastest kernel
    if attention_mask is not None:
        settings |= {"allow_is_causal_skip": False, "allow_is_bidirectional_skip": False}
    mask: torch.Tensor | None = _sdpa_mask()(attention_mask=attention_mask, **settings)
    return mask
