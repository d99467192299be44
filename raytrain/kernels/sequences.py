"""Several sequences in one row of a decoder, with no padding and no attention across them.

transformers hands a `sequences` keyword down to the attention function, which then attends within each by itself.
Training uses this for a micro-batch of conversations, and serving for the next tokens of many requests.
"""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
import transformers
from torch.nn.utils.rnn import pad_sequence

from raytrain.kernels import compat
from raytrain.kernels.switch import kernels_are_on

DECODERS = ("gemma", "granite", "llama", "mistral", "olmo2", "phi3", "qwen2", "qwen3", "smollm3")
"""These model types treat each token by itself outside attention, and take its place from `position_ids` alone."""

_NAME = "raytrain_sequences"


class Sequences:
    """The lengths of the sequences in a row."""

    def __init__(self, lengths: Sequence[int]) -> None:
        self.lengths = list(lengths)
        self.reached_attention = False

    def with_earlier(self, number: int, layer: int, key: torch.Tensor, value: torch.Tensor) -> Sequence[torch.Tensor]:
        """Return all the keys and values of one sequence, given those that it has in this row."""
        return key, value

    @contextmanager
    def keywords(self, device: torch.device) -> Iterator[dict[str, Any]]:
        """Yield what a model's `forward` needs. A mask that has four axes keeps transformers from making its own."""
        yield {"sequences": self, "attention_mask": torch.ones((1, 1, 1, 1), dtype=torch.bool, device=device)}
        if not self.reached_attention:
            raise compat.broken_assumption("packing", "attention saw the sequences of a row as one")


def allow_sequences(model: Any) -> None:
    """Give `attend` to a model of one of the `DECODERS`. It changes nothing for a pass that has no `sequences`."""
    if kernels_are_on() and model.config.model_type in DECODERS:
        transformers.AttentionInterface.register(_NAME, attend)
        transformers.AttentionMaskInterface.register(_NAME, transformers.AttentionMaskInterface()["sdpa"])
        compat.replace_sdpa(model, _NAME, DECODERS)


def takes_sequences(model: Any, longest: int) -> bool:
    """Return whether the model can keep sequences of this length apart.

    It cannot beyond a sliding window, nor where its rotary frequencies would follow the row's longest sequence.
    """
    config = model.config
    limit = min(getattr(config, "sliding_window", None) or longest, rotary_limit(config) or longest)
    attention = transformers.AttentionInterface().get(compat.attention_of(model))
    return attention is attend and config.model_type in DECODERS and longest <= limit


def rotary_limit(config: Any) -> int | None:
    """Return the length beyond which a model gives all its positions other frequencies, if it has one."""
    rope = getattr(config, "rope_parameters", None) or {}
    if rope.get("rope_type") not in ("longrope", "dynamic"):
        return None
    return int(rope.get("original_max_position_embeddings", config.max_position_embeddings))


def attend(
    module: Any,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    mask: torch.Tensor | None,
    sequences: Sequences | None = None,
    **settings: Any,
) -> tuple[torch.Tensor, None]:
    """Compute attention from [row, head, token, width] to [row, token, head, width], as transformers expects."""
    sdpa = transformers.AttentionInterface()["sdpa"]
    if sequences is None:
        return sdpa(module, query, key, value, mask, **settings)
    sequences.reached_attention = True
    outputs = []
    parts = zip(*(each.split(sequences.lengths, dim=2) for each in (query, key, value)), strict=True)
    for number, (queries, *own) in enumerate(parts):
        keys, values = sequences.with_earlier(number, module.layer_idx, *own)
        new, total = queries.shape[2], keys.shape[2]
        causal = None
        if 1 < new < total:
            causal = torch.ones((1, 1, new, total), dtype=torch.bool, device=query.device).tril_(total - new)
        outputs.append(sdpa(module, queries, keys, values, causal, **settings)[0])
    return torch.cat(outputs, dim=1), None


@contextmanager
def kept_apart(
    model: Any, inputs: Mapping[str, torch.Tensor], lengths: Sequence[int], positions: torch.Tensor
) -> Iterator[tuple[dict[str, Any], torch.Tensor]]:
    """Yield the inputs for a packed row, and where its `positions` are in them. Any other model gets padded rows."""
    ids = inputs["input_ids"]
    if takes_sequences(model, max(lengths)):
        with Sequences(lengths).keywords(ids.device) as keywords:
            yield dict(inputs) | keywords, positions
        return
    places = inputs["position_ids"][0]
    rows = (places == 0).cumsum(dim=0) - 1
    # Padding follows each sequence, where a causal model never looks, so it needs no mask.
    padded = pad_sequence(list(ids[0].split(list(lengths))), batch_first=True)
    yield {"input_ids": padded}, (rows * max(lengths) + places)[positions]
