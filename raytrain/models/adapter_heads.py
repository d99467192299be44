"""A small residual layer for each domain and each language, between an encoder and its one output layer."""

from collections.abc import Mapping, Sequence
from urllib.parse import quote

import torch
from torch import nn

_NARROWING = 2


class AdapterHeads(nn.Module):
    """After Kulkarni et al. (2023). With a gate, each token mixes the domains' layers for itself."""

    def __init__(self, width: int, domains: Sequence[str], languages: Sequence[str], gated: bool) -> None:
        super().__init__()
        self.domains, self.languages = _adapters(width, domains), _adapters(width, languages)
        self.gate = nn.Linear(width, len(domains)) if gated and domains else None

    def take_over(self, stored: Mapping[str, torch.Tensor]) -> None:
        """Keep the adapters that a starting model had for the same domains and languages."""
        self.load_state_dict(
            {name: each for name, each in stored.items() if not name.startswith("gate.")}, strict=False
        )

    def forward(self, states: torch.Tensor, domains: torch.Tensor, languages: torch.Tensor) -> torch.Tensor:
        """`domains` and `languages` number each token's own from 1. With 0, a token has the shared head alone."""
        shares = self.gate(states).softmax(dim=2) if self.gate else None
        changed = states
        for number, adapter in enumerate(self.domains.values()):
            weights = domains == number + 1 if shares is None else shares[:, :, number]
            changed = changed + weights[:, :, None].to(states.dtype) * adapter(states)
        for number, adapter in enumerate(self.languages.values(), 1):
            changed = changed + (languages == number)[:, :, None].to(states.dtype) * adapter(states)
        return changed


def _adapters(width: int, names: Sequence[str]) -> nn.ModuleDict:
    """Each is stored under its own name, so that a later job with other domains never takes it for another's."""
    adapters = nn.ModuleDict()
    for name in names:
        up = nn.Linear(width // _NARROWING, width)
        nn.init.zeros_(up.weight)
        nn.init.zeros_(up.bias)
        key = "of_" + quote(name, safe="").replace(".", "%2E")
        adapters[key] = nn.Sequential(nn.Linear(width, width // _NARROWING), nn.GELU(), up)
    return adapters
