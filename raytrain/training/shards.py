"""Checkpoints of whole tensors, written and read by a replica whose workers each hold some rows of them.

The workers of a replica share a node. So they write into the same files, each at its own rows, and map the same files.
"""

import json
import math
import struct
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from raytrain.errors import StorageError
from raytrain.storage.local import as_storage_error

Tensors = Mapping[str, torch.Tensor]

_DTYPES = {
    torch.float64: "F64",
    torch.float32: "F32",
    torch.float16: "F16",
    torch.bfloat16: "BF16",
    torch.int64: "I64",
    torch.int32: "I32",
    torch.uint8: "U8",
    torch.bool: "BOOL",
}


def rows_of(length: int, shard: int, shards: int) -> range:
    """Return the rows that a shard has, as FSDP deals them out."""
    size = math.ceil(length / shards)
    return range(min(shard * size, length), min((shard + 1) * size, length))


def patient_group() -> Any:
    """Return a new gloo group of the replica, in which workers may wait while one of them moves a whole checkpoint."""
    return dist.new_group(backend="gloo", timeout=timedelta(days=7))


class ReplicaFiles:
    """The workers of one replica at work on its files. All must make the same calls, from one thread at a time.

    It has a process group of its own, so that a checkpoint can be written while training goes on.
    """

    def __init__(self, whole: Tensors) -> None:
        """`whole` has a tensor of each weight's full shape."""
        self._whole = whole
        self._group = patient_group()
        self._rank = dist.get_rank()
        self.is_first = self._rank == 0

    @contextmanager
    def sharing(self, opened: Callable[[], AbstractContextManager[Any]]) -> Iterator[Any]:
        """Enter a context on the first worker, and give its value to all. It is left once all have finished with it."""
        with ExitStack() as stack:
            values = self._together(lambda: stack.enter_context(opened()) if self.is_first else None)
            yield values[0]
            dist.barrier(self._group)

    def write(self, file: Path, shards: Tensors) -> None:
        """Write one safetensors file of whole tensors, given this worker's rows of each."""
        entries: dict[str, dict[str, Any]] = {}
        end = 0
        for name in sorted(shards, key=lambda name: (-shards[name].element_size(), name)):
            shape = self._whole[name].shape
            start, end = end, end + shape.numel() * shards[name].element_size()
            entries[name] = {"dtype": _DTYPES[shards[name].dtype], "shape": list(shape), "data_offsets": [start, end]}
        header = json.dumps(entries, separators=(",", ":")).encode()
        header += b" " * (-len(header) % 8)
        header = struct.pack("<Q", len(header)) + header

        def create() -> None:
            if self.is_first:
                with as_storage_error("write", file):
                    file.write_bytes(header)

        def fill() -> None:
            with as_storage_error("write", file), file.open("r+b") as stream:
                for name, entry in entries.items():
                    (start, end), length = entry["data_offsets"], len(self._whole[name])
                    first_row = rows_of(length, self._rank, dist.get_world_size()).start
                    stream.seek(len(header) + start + first_row * (end - start) // max(length, 1))
                    stream.write(shards[name].cpu().reshape(-1).view(torch.uint8).numpy().data)

        self._together(create)
        self._together(fill)

    def _together(self, work: Callable[[], Any]) -> list[Any]:
        """Return what `work` gives on each worker. If the storage fails one of them, all raise its error."""
        own: tuple[Any, str | None]
        try:
            own = work(), None
        except StorageError as error:
            own = None, str(error)
        found: list[Any] = [None] * dist.get_world_size()
        dist.all_gather_object(found, own, group=self._group)
        if failure := next((message for _, message in found if message), None):
            raise StorageError(failure)
        return [value for value, _ in found]
