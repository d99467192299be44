"""Layers that mix the vectors of a graph's entities into an encoder's states. They sit on top of its last layer."""

import math
from typing import NamedTuple

import torch
from torch import nn
from torch.nn.functional import gelu

_MASKED = -1e4
_KNOWBERT_WIDTH = 300


class Entities(NamedTuple):
    """The mentions in a batch of texts. A mention or a candidate that is only padding has a prior of 0."""

    vectors: torch.Tensor
    """[text, mention, candidate, width]"""
    priors: torch.Tensor
    """[text, mention, candidate]"""
    spans: torch.Tensor
    """[text, mention, token], which is 1 at the mention's tokens."""


class Attention(nn.Module):
    """Multi-head attention with a residual and a norm. Queries that may see no key get nothing from it."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self._heads = math.gcd(width, max(width // 32, 1))
        self.query, self.key, self.value, self.output = (nn.Linear(width, width) for _ in range(4))
        self.norm = nn.LayerNorm(width)

    def forward(self, states: torch.Tensor, others: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
        query, key, value = (
            each.unflatten(2, (self._heads, -1)).transpose(1, 2)
            for each in (self.query(states), self.key(others), self.value(others))
        )
        hidden = ~mask[:, None, None].bool()
        weights = (query @ key.mT / query.shape[3] ** 0.5).masked_fill(hidden, _MASKED).softmax(dim=3)
        read = weights.masked_fill(hidden, 0) @ value
        return self.norm(states + self.output(read.transpose(1, 2).flatten(2)))


class ErnieLayer(nn.Module):
    """One layer of two streams. Each attends to itself, and then a feed-forward step joins them."""

    def __init__(self, width: int, entity_width: int, is_last: bool) -> None:
        super().__init__()
        self.token_attention, self.entity_attention = Attention(width), Attention(entity_width)
        self.from_tokens, self.from_entities = nn.Linear(width, 4 * width), nn.Linear(entity_width, 4 * width, False)
        self.to_tokens, self.token_norm = nn.Linear(4 * width, width), nn.LayerNorm(width)
        self.to_entities = None if is_last else nn.Linear(4 * width, entity_width)

    def forward(
        self, tokens: torch.Tensor, mask: torch.Tensor, entities: torch.Tensor, firsts: torch.Tensor
    ) -> tuple[torch.Tensor, torch.Tensor]:
        tokens = self.token_attention(tokens, tokens, mask)
        entities = self.entity_attention(entities, entities, firsts.sum(dim=2))
        joined = gelu(self.from_tokens(tokens) + firsts.mT @ self.from_entities(entities))
        if self.to_entities:
            entities = entities + self.to_entities(firsts @ joined)
        return self.token_norm(tokens + self.to_tokens(joined)), entities


class Ernie(nn.Module):
    """ERNIE's second stream (Zhang et al., 2019): each mention's likeliest entity, placed at its first token."""

    def __init__(self, width: int, entity_width: int) -> None:
        super().__init__()
        self.first, self.last = ErnieLayer(width, entity_width, False), ErnieLayer(width, entity_width, True)

    def forward(self, tokens: torch.Tensor, mask: torch.Tensor, entities: Entities) -> torch.Tensor:
        firsts = entities.spans * (entities.spans.cumsum(dim=2) == 1)
        tokens, stream = self.first(tokens, mask, entities.vectors[:, :, 0], firsts)
        return self.last(tokens, mask, stream, firsts)[0]


class KnowBert(nn.Module):
    """KnowBert's attention (Peters et al., 2019): a mention weighs its candidates, and tokens attend to mentions."""

    def __init__(self, width: int, entity_width: int) -> None:
        super().__init__()
        inner = min(width, _KNOWBERT_WIDTH)
        self.down, self.from_entities = nn.Linear(width, inner), nn.Linear(entity_width, inner)
        self.linker = nn.Sequential(nn.Linear(2, 100), nn.ReLU(), nn.Linear(100, 1, bias=False))
        self.attention = Attention(inner)
        self.up = nn.Sequential(nn.Linear(inner, 4 * inner), nn.GELU(), nn.Linear(4 * inner, width))

    def forward(self, tokens: torch.Tensor, mask: torch.Tensor, entities: Entities) -> torch.Tensor:
        projected = self.down(tokens)
        lengths = entities.spans.sum(dim=2, keepdim=True)
        mentions = entities.spans @ projected / lengths.clamp(min=1)
        candidates = self.from_entities(entities.vectors)
        products = (candidates * mentions[:, :, None]).mean(dim=3)
        scores = self.linker(torch.stack([products, entities.priors.to(products.dtype)], dim=3))[..., 0]
        weights = scores.masked_fill(entities.priors == 0, _MASKED).softmax(dim=2)
        mentions = mentions + (weights[..., None] * candidates).sum(dim=2)
        return tokens + self.up(self.attention(projected, mentions, lengths[:, :, 0]))
