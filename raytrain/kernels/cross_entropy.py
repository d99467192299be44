"""A language model's summed loss, from an output layer that never holds all its logits.

They are made a few rows at a time, and turned into their gradient on the spot, so nothing is computed twice.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch.nn.functional import cross_entropy, pad

from raytrain.kernels.onednn import product

PLAIN_HEADS = frozenset(
    {
        "albert",
        "bert",
        "distilbert",
        "encoder-decoder",
        "gpt2",
        "llama",
        "mistral",
        "qwen2",
        "roberta",
        "t5",
        "xlm-roberta",
    }
)
"""Model types whose logits are those of their output layer. Others may scale them, cap them or add to them."""
LOGITS_AT_A_TIME = {"cpu": 1 << 25, "cuda": 1 << 28}
ALIGNMENT = {"cpu": 1, "cuda": 64}
"""Tensor cores want a vocabulary of a multiple of this. It is padded for the product only, never in the model."""


def summed_loss(model: Any, logits: Callable[[], torch.Tensor], labels: torch.Tensor) -> torch.Tensor:
    """The cross-entropy of `logits()`, which runs the model, with one row of its output layer for each label."""
    head = model.get_output_embeddings()
    if model.config.model_type not in PLAIN_HEADS or not torch.is_grad_enabled() or not len(labels):
        return cross_entropy(logits(), labels, reduction="sum")
    # The layer itself is still called, since that is when ZeRO gathers its weight. It gives the loss as a lone logit.
    head.forward = lambda states: _Loss.apply(states.flatten(0, -2), head.weight, head.bias, labels).view(1, 1, 1)
    try:
        return logits().sum()
    finally:
        del head.forward


class _Loss(torch.autograd.Function):
    @staticmethod
    def forward(
        context: Any, states: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None, labels: torch.Tensor
    ) -> torch.Tensor:
        device, words = states.device.type, len(weight)
        dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else weight.dtype
        states, (weight, bias) = states.to(dtype), _aligned(weight, bias, dtype, ALIGNMENT[device])
        _, for_weight, for_bias, _ = context.needs_input_grad
        loss, of_states = torch.zeros((), device=states.device), []
        of_weight = of_bias = None
        pieces = math.ceil(len(states) * words / LOGITS_AT_A_TIME[device])
        for rows, wanted in zip(states.chunk(pieces), labels[:, None].chunk(pieces), strict=True):
            logs = product(rows, weight, bias).float()
            torch.log_softmax(logs, 1, out=logs)
            loss -= logs.gather(1, wanted).sum()
            errors = logs.exp_().scatter_add_(1, wanted, logs.new_full(wanted.shape, -1)).to(dtype)
            of_states.append(product(errors, weight.t()))
            of_weight = _added(of_weight, errors.t() @ rows) if for_weight else None  # oneDNN would copy the errors
            of_bias = _added(of_bias, errors.sum(dim=0)) if for_bias else None
        unpadded = (each if each is None or len(each) == words else each[:words] for each in (of_weight, of_bias))
        context.found = [torch.cat(of_states).float(), *unpadded]
        return loss

    @staticmethod
    def backward(context: Any, *gradients: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        found = vars(context).pop("found")  # autograd would copy a tensor that something else still holds
        return *(each if each is None else each.mul_(gradients[0]) for each in found), None


def _aligned(
    weight: torch.Tensor, bias: torch.Tensor | None, dtype: torch.dtype, multiple: int
) -> tuple[torch.Tensor, torch.Tensor | None]:
    if extra := -len(weight) % multiple:
        bias = pad(weight.new_zeros(len(weight)) if bias is None else bias, (0, extra), value=-math.inf)
        weight = pad(weight.to(dtype), (0, 0, 0, extra))
    return weight.to(dtype), None if bias is None else bias.to(dtype)


def _added(total: torch.Tensor | None, part: torch.Tensor) -> torch.Tensor:
    return part.float() if total is None else total.add_(part)
