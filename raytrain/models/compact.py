"""LoRA's frozen matrices in 16 bits or in 4, whatever a pass computes in. Four bits are bitsandbytes' NF4."""

import importlib.util
from collections.abc import Iterator
from typing import Any

import torch
from transformers.pytorch_utils import Conv1D

from raytrain.errors import InputError
from raytrain.models.frozen import matrices_of


def require_bitsandbytes() -> None:
    if importlib.util.find_spec("bitsandbytes") is None:
        raise InputError("lora.bits: 4 needs bitsandbytes. Install raytrain[qlora] on every node.")


class CompactLinear(torch.nn.Module):
    """A frozen linear layer that expands its matrix for each product, and keeps no copy for the backward pass."""

    def __init__(self, layer: Any, bits: int, device: torch.device) -> None:
        super().__init__()
        matrix = (layer.weight.T if isinstance(layer, Conv1D) else layer.weight).detach().to(device).contiguous()
        self._quant_state = None
        if bits == 4:
            from bitsandbytes.functional import quantize_4bit

            matrix, self._quant_state = quantize_4bit(matrix, quant_type="nf4", compress_statistics=True)
            matrix = matrix.view(torch.int8)  # T5 casts a layer's input to the type of its weight, unless it is this
        elif matrix.dtype == torch.float32:
            matrix = matrix.bfloat16()
        self.weight = torch.nn.Parameter(matrix, requires_grad=False)
        self.bias = layer.bias

    def matrix(self) -> torch.Tensor:
        if self._quant_state is None:
            return self.weight
        from bitsandbytes.functional import dequantize_4bit

        return dequantize_4bit(self.weight.view(torch.uint8), self._quant_state)

    def forward(self, inputs: torch.Tensor) -> torch.Tensor:
        if not inputs.is_floating_point():
            raise InputError("This model casts its activations to the type of its weights. Use lora.bits: 16.")
        device = inputs.device.type
        dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else inputs.dtype
        outputs: torch.Tensor = _Product.apply(inputs.to(dtype), self)
        return outputs if self.bias is None else outputs + self.bias.to(dtype)


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, inputs: torch.Tensor, layer: CompactLinear) -> torch.Tensor:
        context.layer = layer
        return inputs @ layer.matrix().to(inputs.dtype).T

    @staticmethod
    def backward(context: Any, *gradients: torch.Tensor) -> tuple[torch.Tensor, None]:
        return gradients[0] @ context.layer.matrix().to(gradients[0].dtype), None


def compact_frozen_layers(model: Any, bits: int, device: torch.device) -> None:
    """Move the frozen layers to the device one at a time, so that it never holds them all in 16 bits."""
    for name in _frozen_layers(model):
        model.set_submodule(name, CompactLinear(model.get_submodule(name), bits, device))


def as_they_were_trained(model: Any, bits: int) -> Iterator[torch.nn.Parameter]:
    """Give each frozen matrix the values that its compact form has, so that the adapters fit it. Yield each in turn."""
    device = torch.device("cuda" if bits == 4 and torch.cuda.is_available() else "cpu")
    for layer in map(model.get_submodule, _frozen_layers(model)):
        matrix = CompactLinear(layer, bits, device).matrix().to("cpu", layer.weight.dtype)
        layer.weight.data = (matrix.T if isinstance(layer, Conv1D) else matrix).contiguous()
        yield layer.weight


def _frozen_layers(model: Any) -> list[str]:
    """The output layer is left out, as in QLoRA."""
    head = getattr(model.get_output_embeddings(), "weight", None)
    matrices = matrices_of(model).items()
    return [name.removesuffix(".weight") for name, each in matrices if not each.requires_grad and each is not head]
