"""Buffers that change as a model trains, such as BatchNorm's running statistics, are refused.

They would depend on which worker computed which micro-batch, so no copy of them is the right one to save.
"""

from typing import Any

import torch

from raytrain.errors import InputError


class BufferGuard:
    """A guard notices when a pass changes one of the buffers that are saved with a model."""

    def __init__(self, model: Any) -> None:
        stored = set(model.state_dict())
        self._model = model
        self._versions = {name: _version(buffer) for name, buffer in model.named_buffers() if name in stored}

    def raise_if_changed(self) -> None:
        for name, version in self._versions.items():
            if _version(self._model.get_buffer(name)) != version:
                raise InputError(_refusal(name))


def refuse_running_statistics(model: Any) -> None:
    """Find the usual case, BatchNorm, before any worker starts. The model may be a meta one."""
    for name, module in model.named_modules():
        if getattr(module, "track_running_stats", False):
            raise InputError(_refusal(f"{name}.running_mean"))


def _version(buffer: torch.Tensor) -> tuple[int, int]:
    """Identify a buffer's value by torch's count of its changes in place, so that nothing is read from a GPU."""
    return id(buffer), buffer._version


def _refusal(name: str) -> str:
    return (
        f"The model's buffer {name} changes as it trains, so its value would depend on which worker saw which "
        "examples. Use LayerNorm or GroupNorm in place of BatchNorm, or set track_running_stats=False."
    )
