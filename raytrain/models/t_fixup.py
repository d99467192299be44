"""T-Fixup (Huang et al., 2020): an encoder with no LayerNorm, whose weights start so small that it needs no warm-up.

BERT's config cannot leave its norms out. MobileBERT's can, and with its bottlenecks turned off it is BERT, so the
result is still a plain transformers model. Each norm becomes a gain and a bias.
"""

from typing import Any

import torch

from raytrain.errors import InputError
from raytrain.models.hf import make_config

_CARRIED_OVER = (
    *("vocab_size", "hidden_size", "num_hidden_layers", "num_attention_heads", "intermediate_size", "hidden_act"),
    *("hidden_dropout_prob", "attention_probs_dropout_prob", "max_position_embeddings", "type_vocab_size"),
    *("pad_token_id", "initializer_range"),
)
_AS_BERT = {
    "trigram_input": False,
    "use_bottleneck": False,
    "key_query_shared_bottleneck": False,
    "num_feedforward_networks": 1,
}


def without_norms(config: Any) -> Any:
    """Return the MobileBERT config that is this BERT config without its LayerNorms."""
    if config.model_type not in ("bert", "roberta", "xlm-roberta"):
        raise InputError(f"init: t-fixup is for the architecture of BERT and RoBERTa, and this is {config.model_type}.")
    sizes = {name: getattr(config, name) for name in _CARRIED_OVER} | {"embedding_size": config.hidden_size}
    return make_config("mobilebert", normalization_type="no_norm", **_AS_BERT, **sizes)


@torch.no_grad()
def initialise(encoder: Any) -> None:
    """Draw the encoder's weights as the paper does.

    The paper multiplies embeddings by the square root of the width. Here their gain starts at that value.
    """
    depth = encoder.config.num_hidden_layers
    width = encoder.config.hidden_size
    embeddings = encoder.embeddings
    for table in (embeddings.word_embeddings, embeddings.position_embeddings):
        table.weight.normal_(std=width**-0.5 * (9 * depth) ** -0.25)
    embeddings.token_type_embeddings.weight.zero_()
    embeddings.LayerNorm.weight.fill_(width**0.5)
    for name, layer in encoder.encoder.named_modules():
        if isinstance(layer, torch.nn.Linear):
            gain = 1 if name.endswith(("query", "key")) else 0.67 * depth**-0.25
            torch.nn.init.xavier_uniform_(layer.weight, gain)
