"""Room on the host for a copy of the state. A GPU node often has less memory than its card."""

import math
import os
import tempfile
from contextlib import suppress
from pathlib import Path

import psutil
import torch

from raytrain.storage.local import as_storage_error
from raytrain.storage.location import node_cache

_SHARE_OF_FREE_MEMORY = 0.25
_CONTAINER_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


class HostMemory:
    """An allocator of host tensors: in memory if the whole copy fits there with ease, and otherwise in mapped files.

    The tensors are never pinned: torch rounds pinned memory up to a power of two, and never gives it back.
    """

    def __init__(self, state_bytes: int) -> None:
        self._in_memory = state_bytes <= _SHARE_OF_FREE_MEMORY * free_memory()

    def empty_like(self, tensor: torch.Tensor) -> torch.Tensor:
        if self._in_memory or not tensor.numel():
            return torch.empty(tensor.shape, dtype=tensor.dtype)
        folder = node_cache()
        with as_storage_error("write", folder):
            folder.mkdir(parents=True, exist_ok=True)
            with tempfile.NamedTemporaryFile(dir=folder, prefix="state-") as file:  # the mapping outlives its name
                if hasattr(os, "posix_fallocate"):  # or a full disk would kill the process when a page is written
                    os.posix_fallocate(file.fileno(), 0, tensor.nbytes)
                return torch.from_file(file.name, True, tensor.numel(), dtype=tensor.dtype).view(tensor.shape)

    def copy_of(self, tensor: torch.Tensor) -> torch.Tensor:
        return self.empty_like(tensor).copy_(tensor)


def free_memory() -> float:
    """Return the bytes of memory that are free, within a container's limit if there is one."""
    limit = math.inf
    for file in _CONTAINER_LIMITS:
        with suppress(OSError, ValueError):  # with no limit, the file is missing or says "max"
            limit = int(Path(file).read_text()) - psutil.Process().memory_info().rss
    return float(min(psutil.virtual_memory().available, limit))
