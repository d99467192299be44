"""One vector for a text, from the states of its tokens."""

import torch


def mean_pooled(states: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
    """Return the mean of each row's states, over the tokens that the mask keeps."""
    return (states * mask[:, :, None]).sum(dim=1) / mask.sum(dim=1, keepdim=True)
