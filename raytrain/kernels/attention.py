"""Which attention runs. On a CPU torch's fused kernel cannot drop weights out, and its fallback is slow."""

from typing import Any

import torch
import transformers
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask

from raytrain.kernels.dropout import dropout as drop
from raytrain.kernels.packing import ENCODERS, Packing, pack_while_training

MODEL_TYPES = (*ENCODERS, "bart", "gpt2", "t5")

_NAME = "raytrain"


def avoid_cudnn_attention() -> None:
    """Recent GPUs prefer it, but it takes about a second to plan for each new shape, and batches have many."""
    torch.backends.cuda.enable_cudnn_sdp(False)


def use_fast_attention(model: torch.nn.Module) -> None:
    """Parts of the model that are of other types, or that were told to attend in another way, stay as they are."""
    transformers.AttentionInterface.register(_NAME, attend)
    transformers.AttentionMaskInterface.register(_NAME, sdpa_mask)
    parts: list[Any] = [part for part in model.modules() if isinstance(part, transformers.PreTrainedModel)]
    for part in parts:
        config = part.config
        if config.model_type in MODEL_TYPES and config._attn_implementation in ("sdpa", _NAME):
            config._attn_implementation = _NAME
            if config.model_type in ENCODERS and part.base_model is part and not getattr(config, "is_decoder", False):
                pack_while_training(part)


def attend(
    module: Any,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    mask: torch.Tensor | None,
    dropout: float = 0.0,
    packing: Packing | None = None,
    **settings: Any,
) -> tuple[torch.Tensor, None]:
    """It takes [row, head, token, width] and gives [row, token, head, width], as transformers has it."""
    if packing:
        query, key, value = (packing.unpack(each.transpose(1, 2)).transpose(1, 2) for each in (query, key, value))
    if dropout:
        output = (drop(_weights(module, query, key, mask, **settings), dropout) @ value).transpose(1, 2).contiguous()
    else:
        output, _ = sdpa_attention_forward(module, query, key, value, mask, **settings)
    return packing.pack(output) if packing else output, None


def _weights(
    module: Any,
    query: torch.Tensor,
    key: torch.Tensor,
    mask: torch.Tensor | None,
    scaling: float | None = None,
    is_causal: bool | None = None,
    position_bias: torch.Tensor | None = None,
    **_: Any,
) -> torch.Tensor:
    scores = (query * (scaling or query.shape[-1] ** -0.5)) @ key.mT
    if mask is None and query.shape[2] > 1 and (module.is_causal if is_causal is None else is_causal):
        mask = torch.ones(scores.shape[2:], dtype=torch.bool).tril_()
    if position_bias is not None:
        scores += position_bias
    if mask is not None:
        scores += torch.where(mask, 0, -torch.inf) if mask.dtype == torch.bool else mask
    return scores.softmax(dim=-1)
