"""Linear layers through oneDNN, which on AMD processors with AVX-512 is up to twice as fast as PyTorch's MKL."""

import functools
from typing import Any

import torch
from transformers.pytorch_utils import Conv1D

from raytrain.kernels import compat
from raytrain.kernels.switch import kernels_are_on

_MIN_MULTIPLICATIONS = 1 << 24
"""In a smaller product, oneDNN's set-up costs more than it saves."""


@functools.cache
def is_faster_here() -> bool:
    """Return whether this is a processor on which oneDNN beats MKL."""
    processor = torch.cpu.get_capabilities()
    return bool(torch.backends.mkldnn.is_available() and processor.get("avx512_f") and "AMD" in processor["cpu_name"])


def linear(inputs: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None = None) -> torch.Tensor:
    """Return a linear layer's output by whichever library is faster. The caller must work out the gradient itself."""
    suits = inputs.is_cpu and inputs.dtype == torch.float32 and inputs.numel() * len(weight) >= _MIN_MULTIPLICATIONS
    if suits and is_faster_here() and _operator_works():
        return _onednn_linear(inputs, weight, bias)
    return torch.nn.functional.linear(inputs, weight, bias)


def route_through_onednn(model: torch.nn.Module) -> None:
    """Make the linear layers of a float32 model on the CPU use oneDNN for their large products."""
    if not kernels_are_on() or not _operator_works():
        return
    compat.swap_class(model, torch.nn.Linear, _Linear)
    conv1d = next((layer for layer in model.modules() if type(layer) is Conv1D), None)
    if conv1d is not None and _is_transposed_linear(conv1d):
        compat.swap_class(model, Conv1D, _Conv1D)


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


@torch.no_grad()
def _is_transposed_linear(layer: Any) -> bool:
    """Check on one input that transformers' `Conv1D` computes what `_Conv1D` does."""
    inputs = torch.linspace(-1, 1, len(layer.weight), dtype=layer.weight.dtype)[None]
    try:
        agrees = torch.allclose(layer.forward(inputs), inputs @ layer.weight + layer.bias, rtol=1e-3, atol=1e-3)
    except RuntimeError:
        agrees = False
    if not agrees:
        compat.warn_of_fallback("oneDNN layer", "transformers' Conv1D has changed")
    return agrees


class _Linear(torch.nn.Linear):
    def forward(self, input: torch.Tensor) -> torch.Tensor:
        if input.numel() * self.out_features < _MIN_MULTIPLICATIONS:
            return super().forward(input)
        output: torch.Tensor = _OneDnnLinear.apply(input, self.weight, self.bias)
        return output


class _Conv1D(Conv1D):
    """This is GPT-2's linear layer, whose weight is stored transposed."""

    def forward(self, x: torch.Tensor) -> Any:
        if x.numel() * self.weight.shape[1] < _MIN_MULTIPLICATIONS:
            return super().forward(x)
        return _OneDnnLinear.apply(x, self.weight.t(), self.bias)


class _OneDnnLinear(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, inputs: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
        context.save_for_backward(inputs, weight)
        return _onednn_linear(inputs, weight, bias)

    @staticmethod
    def backward(context: Any, *gradients: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        inputs, weight = context.saved_tensors
        rows = gradients[0].flatten(0, -2)
        needs_inputs, needs_weight, needs_bias = context.needs_input_grad
        return (
            _onednn_linear(gradients[0], weight.t()) if needs_inputs else None,
            _weight_gradient(weight, inputs.flatten(0, -2), rows) if needs_weight else None,
            rows.sum(dim=0) if needs_bias else None,
        )


def _weight_gradient(weight: torch.Tensor, inputs: torch.Tensor, rows: torch.Tensor) -> torch.Tensor:
    """Return the weight's gradient, with the same layout in memory as the weight."""
    if weight.is_contiguous():
        return _onednn_linear(rows.t(), inputs.t())
    return _onednn_linear(inputs.t(), rows.t()).t()


def _onednn_linear(inputs: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None = None) -> torch.Tensor:
    output: torch.Tensor = torch.ops.mkldnn._linear_pointwise(inputs, weight, bias, "none", [], "")
    return output
