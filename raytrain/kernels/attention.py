"""Attention with dropout for a CPU, where torch's fused kernel cannot drop weights out and its fallback is slow."""

from typing import Any

import torch
import transformers

from raytrain.kernels import compat
from raytrain.kernels.dropout import dropout as fast_dropout
from raytrain.kernels.packing import ENCODERS, Packing, pack_t5_while_training, pack_while_training
from raytrain.kernels.switch import kernels_are_on

MODEL_TYPES = (*ENCODERS, "bart", "gpt2", "t5")

_NAME = "raytrain"
_SDPA_PARAMETERS = "module query key value attention_mask dropout scaling is_causal position_bias **"
"""The parameters of transformers' own SDPA function. `attend` honours these, and would pass over any other."""


def avoid_cudnn_attention() -> None:
    """Turn cuDNN's attention off. Recent GPUs prefer it, but it takes about a second to plan each new batch shape."""
    torch.backends.cuda.enable_cudnn_sdp(False)


def use_fast_attention(model: torch.nn.Module) -> None:
    """Give `attend` to the submodels of the `MODEL_TYPES`, and make the encoders among them pack their texts."""
    if not kernels_are_on():
        return
    if compat.parameters_of(_sdpa()) != _SDPA_PARAMETERS.split():
        compat.warn_of_fallback("attention", "transformers' own takes other arguments")
        return
    transformers.AttentionInterface.register(_NAME, attend)
    transformers.AttentionMaskInterface.register(_NAME, transformers.AttentionMaskInterface()["sdpa"])
    for part in compat.replace_sdpa(model, _NAME, MODEL_TYPES):
        config = part.config
        if config.model_type in ENCODERS and part.base_model is part and not getattr(config, "is_decoder", False):
            pack_while_training(part)
        elif type(part).__name__ == "T5Stack" and not part.is_decoder:
            pack_t5_while_training(part)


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
    """Compute attention from [row, head, token, width] to [row, token, head, width], as transformers expects."""
    if packing:
        packing.reached_attention = True
        query, key, value = (packing.unpack(each.transpose(1, 2)).transpose(1, 2) for each in (query, key, value))
    if mask is not None and mask.shape[-1] not in (1, key.shape[2]):
        raise compat.broken_assumption("attention", "the mask does not have the length of the texts")
    if dropout:
        weights = fast_dropout(_attention_weights(module, query, key, mask, **settings), dropout)
        output = (weights @ value).transpose(1, 2).contiguous()
    else:
        output, _ = _sdpa()(module, query, key, value, mask, **settings)
    if packing:
        output = packing.pack(output)
    return output, None


def _sdpa() -> Any:
    return transformers.AttentionInterface()["sdpa"]


def _attention_weights(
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
