"""The arithmetic that a step needs, and what a card could do: together they give model FLOPs utilisation."""

from dataclasses import dataclass
from typing import Any

import torch

from raytrain.models.lora import linear_layers

PEAK_TERAFLOPS = {
    "H100 PCIe": 756,
    "H100 NVL": 835,
    "H200 NVL": 835,
    "H100": 989,
    "H200": 989,
    "B200": 2250,
    "A100": 312,
    "A10G": 70,
    "A10": 125,
    "L40S": 362,
    "L4": 121,
    "V100": 125,
    "T4": 65,
}
"""The makers' figures for dense 16-bit products. The first whose words are all in a card's name counts."""


def peak_flops(card: str) -> float | None:
    words = set(card.replace("-", " ").split())
    return next((peak * 1e12 for name, peak in PEAK_TERAFLOPS.items() if words >= set(name.split())), None)


@dataclass(frozen=True)
class FlopCounter:
    """Products only, forward and backward, with no padding and nothing recomputed (Chowdhery et al., 2022)."""

    per_token: float
    per_target: float
    per_pair_of_tokens: float

    @classmethod
    def of(cls, model: Any) -> "FlopCounter":
        """Heads and a decoder work only where there is a target."""
        config = getattr(model.config, "encoder", model.config)
        depth, width = getattr(config, "num_hidden_layers", 0), getattr(config, "hidden_size", 0)
        shared = depth / getattr(config, "num_hidden_groups", depth or 1)  # ALBERT goes through one layer many times
        head, body, totals = model.get_output_embeddings(), set(model.base_model.modules()), [0.0, 0.0]
        for name, layer in (linear_layers(model) | ({"": head} if isinstance(head, torch.nn.Linear) else {})).items():
            flops = layer.weight.numel() * (6 if layer.weight.requires_grad else 4)
            at_targets = layer is head or layer not in body or "decoder." in name or "pooler" in name
            totals[at_targets] += flops * (shared if "layer_groups" in name else 1)
        return cls(totals[0], totals[1], 12 * depth * width)

    def flops(self, examples: int, tokens: int, targets: float) -> float:
        return (self.per_token + self.per_pair_of_tokens * tokens / examples) * tokens + self.per_target * targets


def peak_of(device: torch.device, share: float | str) -> float | None:
    """Of a worker that has this share of its card."""
    peak = peak_flops(torch.cuda.get_device_name(device)) if device.type == "cuda" else None
    return peak and peak * (1 if isinstance(share, str) else share)
