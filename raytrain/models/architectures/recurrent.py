"""What the recurrent models share. Each text starts from a state of zeros, so no step depends on an earlier one."""

from typing import Any

import torch
import transformers
from torch import nn
from transformers import initialization as init


class RecurrentModel(transformers.PreTrainedModel):
    """The base of every class of the recurrent models."""

    def _init_weights(self, module: nn.Module) -> None:
        if isinstance(module, nn.LSTM):
            for name, weight in module.named_parameters():
                if name.startswith("bias"):
                    # Random biases, which are torch's default, drown small embeddings: all texts then look alike.
                    init.zeros_(weight)
                else:
                    init.uniform_(weight, -(module.hidden_size**-0.5), module.hidden_size**-0.5)
        elif isinstance(module, nn.Embedding):
            init.uniform_(module.weight, -0.1, 0.1)
        elif isinstance(module, nn.Linear | nn.Conv1d):
            init.xavier_uniform_(module.weight)
            if module.bias is not None:
                init.zeros_(module.bias)


class BidirectionalLstm(nn.Module):
    """One layer that reads each text forwards, and backwards from its last token. Padding is never read first."""

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.forwards = nn.LSTM(inputs, outputs // 2, batch_first=True)
        self.backwards = nn.LSTM(inputs, outputs - outputs // 2, batch_first=True)

    def forward(self, states: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
        backwards = reversed_texts(run_lstm(self.backwards, reversed_texts(states, mask)), mask)
        return torch.cat([run_lstm(self.forwards, states), backwards], dim=2)


def run_lstm(lstm: nn.LSTM, states: torch.Tensor, **weights: torch.Tensor) -> torch.Tensor:
    """Return an LSTM's outputs, with any `weights` in place of its own. Autocast is off, as rounding would build up."""
    with torch.autocast(states.device.type, enabled=False):
        states = states.to(lstm.weight_ih_l0.dtype)  # type: ignore[arg-type]
        outputs: Any = torch.func.functional_call(lstm, weights, (states,)) if weights else lstm(states)
    return outputs[0]


def mask_of(input_ids: torch.Tensor, attention_mask: torch.Tensor | None) -> torch.Tensor:
    return torch.ones_like(input_ids) if attention_mask is None else attention_mask


def reversed_texts(states: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
    """Reverse each row's tokens, and leave its padding on the right. Packing would need the lengths on the host."""
    places = torch.ones_like(mask).cumsum(dim=1) - 1
    lengths = mask.sum(dim=1, keepdim=True)
    return taken_from(states, torch.where(places < lengths, lengths - 1 - places, places))


def taken_from(states: torch.Tensor, places: torch.Tensor) -> torch.Tensor:
    return states.gather(1, places[:, :, None].expand(-1, -1, states.shape[2]))


def max_pooled(states: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
    return states.masked_fill(mask[:, :, None] == 0, -1e4).amax(dim=1)


def locked_dropout(states: torch.Tensor, rate: float, training: bool) -> torch.Tensor:
    """Drop the same units at every position of a text."""
    if not (training and rate):
        return states
    return states * nn.functional.dropout(torch.ones_like(states[:, :1]), rate)
