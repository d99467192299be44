"""A language model's summed loss, computed without ever holding all its logits.

The logits are made a few rows at a time and turned into their gradient on the spot, so nothing is computed twice.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch.nn.functional import cross_entropy, pad

from raytrain.kernels import compat, onednn
from raytrain.kernels.linear import sum_of
from raytrain.kernels.switch import kernels_are_on

PLAIN_HEADS = frozenset(
    {
        "albert",
        "awd_lstm",
        "bert",
        "distilbert",
        "elmo",
        "encoder-decoder",
        "gpt2",
        "llama",
        "mistral",
        "modernbert",
        "phi3",
        "qwen2",
        "qwen3",
        "roberta",
        "t5",
        "xlm-roberta",
    }
)
"""These model types return their output layer's logits as they are. Others may scale them, cap them or add to them."""
LOGITS_AT_A_TIME = {"cpu": 1 << 25, "cuda": 1 << 28}
ALIGNMENT = {"cpu": 1, "cuda": 64}
"""Tensor cores want the vocabulary's size to be a multiple of this. It is padded only for the product."""


def summed_loss(model: Any, logits: Callable[[], torch.Tensor], labels: torch.Tensor) -> torch.Tensor:
    """Return the summed cross-entropy of `logits()`, which runs the model and gives one row for each label."""
    head = model.get_output_embeddings()
    has_a_plain_head = model.config.model_type in PLAIN_HEADS and compat.has_plain_linear_forward(head)
    if has_a_plain_head and torch.is_grad_enabled() and len(labels) and kernels_are_on():
        return _loss_in_place_of_logits(head, logits, labels)
    return cross_entropy(logits(), labels, reduction="sum")


def _loss_in_place_of_logits(head: Any, logits: Callable[[], torch.Tensor], labels: torch.Tensor) -> torch.Tensor:
    """Run the model with an output layer that returns the loss as its only logit.

    The loss has to come out of the layer's own call, because ZeRO 3 gathers the weight only for that call and for the
    backward pass through its output. This is right only if the model calls the layer once and leaves its output alone,
    so both are checked. The check compares addresses, and so never waits for a GPU.
    """
    losses: list[torch.Tensor] = []

    def forward(states: torch.Tensor) -> torch.Tensor:
        rows = states.flatten(0, -2)
        if len(rows) != len(labels):
            raise compat.broken_assumption("loss", "the output layer is not given one row for each label")
        losses.append(_ChunkedLoss.apply(rows, head.weight, head.bias, labels).view(1, 1, 1))
        return losses[-1]

    with compat.replaced_forward(head, forward):
        output = logits()
    # An operation in place would raise the tensor's version, and any other would make a new tensor.
    if len(losses) != 1 or output.data_ptr() != losses[0].data_ptr() or losses[0]._version != 0:
        raise compat.broken_assumption("loss", "the model's logits are not those of its output layer")
    return output.sum()


class _ChunkedLoss(torch.autograd.Function):
    """The forward pass computes the gradients too, chunk by chunk, and the backward pass only scales them."""

    @staticmethod
    def forward(
        context: Any, states: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None, labels: torch.Tensor
    ) -> torch.Tensor:
        device = states.device.type
        vocabulary_size = len(weight)
        dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else weight.dtype
        states = states.to(dtype)
        context.weight = weight
        weight, bias = _pad_vocabulary(weight, bias, dtype, ALIGNMENT[device])
        _, needs_weight, needs_bias, _ = context.needs_input_grad
        loss = torch.zeros((), device=states.device)
        state_gradients = []
        weight_gradient = None
        bias_gradient = None
        chunks = math.ceil(len(states) * vocabulary_size / LOGITS_AT_A_TIME[device])
        # One chunk's errors can wait for the backward pass, which then needs no new tensor of the weight's size.
        waits = chunks == 1 and dtype == torch.float32 and device == "cpu" and len(weight) == vocabulary_size
        context.factors = None
        for rows, targets in zip(states.chunk(chunks), labels[:, None].chunk(chunks), strict=True):
            logs = onednn.linear(rows, weight, bias).float()
            torch.log_softmax(logs, 1, out=logs)
            loss = loss - logs.gather(1, targets).sum()
            errors = logs.exp_().scatter_add_(1, targets, logs.new_full(targets.shape, -1)).to(dtype)
            state_gradients.append(onednn.linear(errors, weight.t()))
            if needs_weight and waits:
                context.factors = errors.t(), rows.detach()
            elif needs_weight:
                weight_gradient = _accumulate(weight_gradient, errors.t() @ rows)  # oneDNN would copy the errors
            if needs_bias:
                bias_gradient = _accumulate(bias_gradient, errors.sum(dim=0))
        context.gradients = [
            torch.cat(state_gradients).float(),
            _without_padding(weight_gradient, vocabulary_size),
            _without_padding(bias_gradient, vocabulary_size),
        ]
        return loss

    @staticmethod
    def backward(context: Any, *loss_gradients: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        gradients = vars(context).pop("gradients")  # autograd would copy a tensor that something else still holds
        factors = vars(context).pop("factors")
        total = sum_of(context.weight)
        if factors and total is not None:
            total.addmm_(factors[0], factors[1] * loss_gradients[0])
        elif factors:
            gradients[1] = factors[0] @ factors[1]
        elif gradients[1] is not None and total is not None:
            total.addcmul_(gradients[1], loss_gradients[0])
            gradients[1] = None
        scaled = [None if each is None else each.mul_(loss_gradients[0]) for each in gradients]
        return *scaled, None


def _pad_vocabulary(
    weight: torch.Tensor, bias: torch.Tensor | None, dtype: torch.dtype, multiple: int
) -> tuple[torch.Tensor, torch.Tensor | None]:
    if extra := -len(weight) % multiple:
        bias = pad(weight.new_zeros(len(weight)) if bias is None else bias, (0, extra), value=-math.inf)
        weight = pad(weight.to(dtype), (0, 0, 0, extra))
    return weight.to(dtype), None if bias is None else bias.to(dtype)


def _without_padding(gradient: torch.Tensor | None, vocabulary_size: int) -> torch.Tensor | None:
    if gradient is None or len(gradient) == vocabulary_size:
        return gradient
    return gradient[:vocabulary_size]


def _accumulate(total: torch.Tensor | None, part: torch.Tensor) -> torch.Tensor:
    return part.float() if total is None else total.add_(part)
