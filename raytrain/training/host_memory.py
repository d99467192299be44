"""Room on the host for a copy of the state. A GPU node often has less memory than its card."""

import math
from contextlib import suppress
from pathlib import Path

import psutil
import torch

from raytrain.models.mapped import empty_on_disk

_SHARE_OF_FREE_MEMORY = 0.25
_CONTAINER_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


class HostMemory:
    """An allocator of host tensors: in memory if the whole copy fits there with ease, and otherwise in mapped files.

    The tensors are never pinned: torch rounds pinned memory up to a power of two, and never gives it back.
    """

    def __init__(self, state_bytes: int, on_disk: bool = False) -> None:
        """`on_disk` is for a worker that is one of several on its node, which would all count on the same free room."""
        self._in_memory = not on_disk and state_bytes <= _SHARE_OF_FREE_MEMORY * free_memory()

    def empty_like(self, tensor: torch.Tensor) -> torch.Tensor:
        if self._in_memory or not tensor.numel():
            return torch.empty(tensor.shape, dtype=tensor.dtype)
        return empty_on_disk(tensor)

    def copy_of(self, tensor: torch.Tensor) -> torch.Tensor:
        return self.empty_like(tensor).copy_(tensor)


def free_memory() -> float:
    """Return the bytes of memory that are free, within a container's limit if there is one."""
    limit = math.inf
    for file in _CONTAINER_LIMITS:
        with suppress(OSError, ValueError):  # with no limit, the file is missing or says "max"
            limit = int(Path(file).read_text()) - psutil.Process().memory_info().rss
    return float(min(psutil.virtual_memory().available, limit))
