"""Attention masks that are made without reading a value back from the GPU.

In each pass transformers looks at the padding mask, to see whether it can be dropped, or at the positions, to see
whether texts were packed into one row. Either makes the host wait for the card. The host made the batch and knows
both, so it passes a mask that hides nothing as one value with strides of 0, which can be told without reading it.
"""

from typing import Any

import torch
import transformers
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask

from raytrain.kernels import attention

MODEL_TYPES = (*attention.MODEL_TYPES, "llama", "mistral", "qwen2")

_NAME = "raytrain_sdpa"
_NOTE = "all_ones_at_version"
_OWN_POSITIONS = ("position_ids", "cache", "past_key_values")


def note_no_padding(mask: torch.Tensor) -> None:
    """For a mask that the host knows to be all ones. The note lapses if the mask is written to."""
    if not mask.is_inference():
        setattr(mask, _NOTE, mask._version)


def make_masks_without_waiting(model: torch.nn.Module) -> None:
    """Parts of the model that are of other types, or that were told to attend in another way, stay as they are."""
    transformers.AttentionInterface.register(_NAME, sdpa_attention_forward)
    transformers.AttentionMaskInterface.register(_NAME, _mask)
    for part in _models_in(model):
        if part.config.model_type in MODEL_TYPES and part.config._attn_implementation in ("sdpa", _NAME):
            part.config._attn_implementation = _NAME
            if _models_in(part) == [part]:
                part.register_forward_pre_hook(_mark_full_masks, with_kwargs=True)


def _models_in(module: torch.nn.Module) -> list[Any]:
    return [part for part in module.modules() if isinstance(part, transformers.PreTrainedModel)]


def _mark_full_masks(stack: Any, arguments: tuple[Any, ...], named: dict[str, Any]) -> None:
    ids = arguments[0] if arguments else named.get("input_ids")
    if ids is None or len(arguments) > 1 or any(named.get(key) is not None for key in _OWN_POSITIONS):
        return
    if named.get("attention_mask") is None:
        named["attention_mask"] = _full(ids)
    for key in ("attention_mask", "encoder_attention_mask"):
        mask: Any = named.get(key)
        if hasattr(mask, _NOTE) and getattr(mask, _NOTE) == mask._version:
            named[key] = _full(mask)


def _full(like: torch.Tensor) -> torch.Tensor:
    return torch.ones((), dtype=torch.bool, device=like.device).expand(like.shape)


def _mask(attention_mask: torch.Tensor | None = None, **settings: Any) -> torch.Tensor | None:
    if attention_mask is not None and not any(attention_mask.stride()):
        attention_mask = None  # with no mask, attention takes its fastest kernel
    if attention_mask is not None:
        settings |= {"allow_is_causal_skip": False, "allow_is_bidirectional_skip": False}
    mask: torch.Tensor | None = sdpa_mask(attention_mask=attention_mask, **settings)
    return mask
