"""Linear layers through oneDNN, which on AMD processors with AVX-512 is up to twice as fast as PyTorch's MKL."""

import functools
from typing import Any

import torch
from transformers.pytorch_utils import Conv1D

_WORTH_IT = 1 << 24
"""Multiplications. Below this, oneDNN's set-up costs more than it saves."""


@functools.cache
def is_faster_here() -> bool:
    processor = torch.cpu.get_capabilities()
    return bool(torch.backends.mkldnn.is_available() and processor.get("avx512_f") and "AMD" in processor["cpu_name"])


def product(inputs: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None = None) -> torch.Tensor:
    """A linear layer's output by whichever is faster, for code that works its gradient out by itself."""
    suits = inputs.is_cpu and inputs.dtype == torch.float32 and inputs.numel() * len(weight) >= _WORTH_IT
    return (_linear if suits and is_faster_here() else torch.nn.functional.linear)(inputs, weight, bias)


def route_through_onednn(model: torch.nn.Module) -> None:
    """For a float32 model on the CPU. Its parameters and their names stay as they are."""
    for module in model.modules():
        if type(module) is torch.nn.Linear:
            module.__class__ = _Linear
        elif type(module) is Conv1D:
            module.__class__ = _Conv1D


class _Linear(torch.nn.Linear):
    def forward(self, input: torch.Tensor) -> torch.Tensor:
        if input.numel() * self.out_features < _WORTH_IT:
            return super().forward(input)
        output: torch.Tensor = _Product.apply(input, self.weight, self.bias)
        return output


class _Conv1D(Conv1D):
    """GPT-2's linear layer, whose weight is stored the other way round."""

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        output: torch.Tensor = (
            super().forward(x) if x.numel() * self.nf < _WORTH_IT else _Product.apply(x, self.weight.t(), self.bias)
        )
        return output


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, inputs: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
        context.save_for_backward(inputs, weight)
        return _linear(inputs, weight, bias)

    @staticmethod
    def backward(context: Any, *gradients: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        (inputs, weight), rows = context.saved_tensors, gradients[0].flatten(0, -2)
        for_inputs, for_weight, for_bias = context.needs_input_grad
        return (
            _linear(gradients[0], weight.t()) if for_inputs else None,
            _of_weight(weight, inputs.flatten(0, -2), rows) if for_weight else None,
            rows.sum(dim=0) if for_bias else None,
        )


def _of_weight(weight: torch.Tensor, inputs: torch.Tensor, rows: torch.Tensor) -> torch.Tensor:
    """Laid out as the weight is."""
    return _linear(rows.t(), inputs.t()) if weight.is_contiguous() else _linear(inputs.t(), rows.t()).t()


def _linear(inputs: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None = None) -> torch.Tensor:
    output: torch.Tensor = torch.ops.mkldnn._linear_pointwise(inputs, weight, bias, "none", [], "")
    return output
