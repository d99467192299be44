"""Linear layers for a CPU in float32. They use the faster library, and add their gradient straight to the step's sum.

Autograd would make each micro-batch's gradient as a new tensor, and then go through the memory again to add it.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import torch
from transformers.activations import NewGELUActivation
from transformers.pytorch_utils import Conv1D

from raytrain.kernels import compat, onednn
from raytrain.kernels.switch import kernels_are_on

_MIN_WEIGHTS = 1 << 16
"""With a smaller matrix, Python's part in the backward pass costs more than is saved."""
_in_place = ContextVar("in_place", default=False)


@contextmanager
def adding_in_place() -> Iterator[None]:
    """Let the backward passes in the block add to a weight's `grad` themselves, and not through autograd."""
    token = _in_place.set(True)
    try:
        yield
    finally:
        _in_place.reset(token)


def sum_of(weight: torch.Tensor) -> torch.Tensor | None:
    """Return the tensor to which a backward pass may add this weight's gradient, if there is one."""
    has_hooks = bool(weight._backward_hooks)  # a user's task may change the gradient in one
    return weight.grad if _in_place.get() and weight.is_leaf and not has_hooks else None


def fuse_activations(model: torch.nn.Module) -> None:
    """Unlike the rest of this module, this serves in any precision."""
    if kernels_are_on():
        compat.swap_class(model, NewGELUActivation, _FusedGelu)


def use_fast_linear(model: torch.nn.Module) -> None:
    if not kernels_are_on():
        return
    compat.swap_class(model, torch.nn.Linear, _Linear)
    conv1d = next((layer for layer in model.modules() if type(layer) is Conv1D), None)
    if conv1d is not None and _is_transposed_linear(conv1d):
        compat.swap_class(model, Conv1D, _Conv1D)


@torch.no_grad()
def _is_transposed_linear(layer: Any) -> bool:
    """Check on one input that transformers' `Conv1D` computes what `_Conv1D` does."""
    inputs = torch.linspace(-1, 1, len(layer.weight), dtype=layer.weight.dtype)[None]
    try:
        agrees = torch.allclose(layer.forward(inputs), inputs @ layer.weight + layer.bias, rtol=1e-3, atol=1e-3)
    except RuntimeError:
        agrees = False
    if not agrees:
        compat.warn_of_fallback("linear layer", "transformers' Conv1D has changed")
    return agrees


class _FusedGelu(NewGELUActivation):
    """GPT-2's activation, which transformers spells out in eight operations."""

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        return torch.nn.functional.gelu(input, approximate="tanh")


class _Linear(torch.nn.Linear):
    def forward(self, input: torch.Tensor) -> Any:
        if self.weight.numel() < _MIN_WEIGHTS:
            return super().forward(input)
        return _Product.apply(input, self.weight, self.bias, False)


class _Conv1D(Conv1D):
    """This is GPT-2's linear layer, whose weight is stored transposed."""

    def forward(self, x: torch.Tensor) -> Any:
        if self.weight.numel() < _MIN_WEIGHTS:
            return super().forward(x)
        return _Product.apply(x, self.weight, self.bias, True)


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(
        context: Any, inputs: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None, transposed: bool
    ) -> torch.Tensor:
        context.save_for_backward(inputs, weight)
        context.transposed = transposed
        return onednn.linear(inputs, weight.t() if transposed else weight, bias).detach()

    @staticmethod
    def backward(context: Any, *gradients: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        inputs, weight = context.saved_tensors
        errors, rows = gradients[0].reshape(-1, gradients[0].shape[-1]), inputs.reshape(-1, inputs.shape[-1])
        left, right = (rows, errors) if context.transposed else (errors, rows)
        needs_inputs, needs_weight, needs_bias, _ = context.needs_input_grad
        of_weight = None
        if needs_weight and (total := sum_of(weight)) is not None and not onednn.is_faster_here():
            total.addmm_(left.t(), right)
        elif needs_weight:
            of_weight = onednn.linear(left.t(), right.t())
        return (
            onednn.linear(gradients[0], weight if context.transposed else weight.t()) if needs_inputs else None,
            of_weight,
            errors.sum(dim=0) if needs_bias else None,
            None,
        )
