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
"""The makers' figures for dense 16-bit products. A card gets the first entry whose words are all in its name."""


def peak_flops(card: str) -> float | None:
    """Return the peak FLOP/s of the card with this name, or None if it is not known."""
    words = set(card.replace("-", " ").split())
    return next((peak * 1e12 for name, peak in PEAK_TERAFLOPS.items() if words >= set(name.split())), None)


@dataclass(frozen=True)
class FlopCounter:
    """An estimate of a step's FLOPs, after Chowdhery et al. (2022).

    It counts matrix products only, forward and backward, with no padding and nothing recomputed.
    """

    per_token: float
    per_target: float
    per_pair_of_tokens: float

    @classmethod
    def of(cls, model: Any) -> "FlopCounter":
        """Return the counter for a model. Its heads and its decoder work only where there is a target."""
        config = getattr(model.config, "encoder", model.config)
        depth = getattr(config, "num_hidden_layers", 0)
        width = getattr(config, "hidden_size", 0)
        repeats = depth / getattr(config, "num_hidden_groups", depth or 1)  # ALBERT goes through one layer many times
        head = model.get_output_embeddings()
        body = set(model.base_model.modules())
        layers = dict(linear_layers(model))
        if isinstance(head, torch.nn.Linear):
            layers[""] = head
        per_token = per_target = 0.0
        for name, layer in layers.items():
            flops = layer.weight.numel() * (6 if layer.weight.requires_grad else 4)
            if "layer_groups" in name:
                flops *= repeats
            if layer is head or layer not in body or "decoder." in name or "pooler" in name:
                per_target += flops
            else:
                per_token += flops
        return cls(per_token, per_target, 12 * depth * width)

    def flops(self, examples: int, tokens: int, targets: float) -> float:
        return (self.per_token + self.per_pair_of_tokens * tokens / examples) * tokens + self.per_target * targets


def peak_of(device: torch.device, share: float | str) -> float | None:
    """Return the peak FLOP/s of a worker that has this share of its card, or None if that is not known."""
    peak = peak_flops(torch.cuda.get_device_name(device)) if device.type == "cuda" else None
    if peak is None or isinstance(share, str):  # `auto` means a whole card
        return peak
    return peak * share
