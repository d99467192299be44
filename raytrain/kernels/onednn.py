"""Matrix products through oneDNN, which on AMD processors can be twice as fast as PyTorch's MKL."""

import functools

import torch

from raytrain.kernels import compat

_MIN_MULTIPLICATIONS = 1 << 24
"""In a smaller product, oneDNN's set-up costs more than it saves."""
_WIDE = 1 << 14
"""With this many outputs, as in a language model's head, oneDNN is faster on any AMD processor."""


@functools.cache
def _is_on_amd() -> bool:
    return bool(torch.backends.mkldnn.is_available() and "AMD" in torch.cpu.get_capabilities()["cpu_name"])


@functools.cache
def is_faster_here() -> bool:
    """Return whether this is a processor on which oneDNN beats MKL at every width."""
    return _is_on_amd() and bool(torch.cpu.get_capabilities().get("avx512_f"))


def linear(inputs: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None = None) -> torch.Tensor:
    """Return a linear layer's output by whichever library is faster. The caller must work out the gradient itself."""
    suits = inputs.is_cpu and inputs.dtype == torch.float32 and inputs.numel() * len(weight) >= _MIN_MULTIPLICATIONS
    if suits and (is_faster_here() or (len(weight) >= _WIDE and _is_on_amd())) and _operator_works():
        return _onednn_linear(inputs, weight, bias)
    return torch.nn.functional.linear(inputs, weight, bias)


@functools.cache
def _operator_works() -> bool:
    """Try torch's oneDNN operator, which is private, on a product whose result is known."""
    inputs = torch.tensor([[1.0, 2.0, 3.0]])
    weight = torch.tensor([[1.0, 0.0, 2.0], [0.0, 1.0, 1.0]])
    try:
        works = _onednn_linear(inputs, weight, torch.tensor([1.0, 2.0])).tolist() == [[8.0, 7.0]]
    except (AttributeError, RuntimeError):
        works = False
    if not works:
        compat.warn_of_fallback("oneDNN layer", "torch's operator is missing or has changed")
    return works


def _onednn_linear(inputs: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None = None) -> torch.Tensor:
    output: torch.Tensor = torch.ops.mkldnn._linear_pointwise(inputs, weight, bias, "none", [], "")
    return output
