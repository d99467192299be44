"""A model that is too large for one worker's memory. Its weights stay in files, which the kernel pages in and out."""

import os
import tempfile
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from raytrain.storage.local import as_storage_error
from raytrain.storage.location import node_cache

_SMALL_BYTES = 1 << 16


def empty_on_disk(like: torch.Tensor) -> torch.Tensor:
    """Return a tensor of this shape and type, in a nameless file of the node's cache."""
    folder = node_cache()
    with as_storage_error("write", folder):
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile(dir=folder, prefix="state-") as file:  # the mapping outlives its name
            if hasattr(os, "posix_fallocate"):  # or a full disk would kill the process when a page is written
                os.posix_fallocate(file.fileno(), 0, like.nbytes)
            return torch.from_file(file.name, True, like.numel(), dtype=like.dtype).view(like.shape)


def on_disk(tensor: torch.Tensor) -> torch.Tensor:
    """Return the tensor's values in a file, unless they are few."""
    return tensor if tensor.nbytes < _SMALL_BYTES else empty_on_disk(tensor).copy_(tensor)


@contextmanager
def new_weights_on_disk() -> Iterator[None]:
    """Put each weight that this thread makes into a file. It is drawn there from the same random numbers."""
    thread = threading.get_ident()

    def move(_module: Any, _name: str, parameter: torch.Tensor) -> None:
        if threading.get_ident() == thread and parameter.is_cpu:
            parameter.data = on_disk(parameter.data)

    with torch.nn.modules.module.register_module_parameter_registration_hook(move):
        yield


def blocks_of(model: Any) -> list[torch.nn.Module]:
    """Return the model's repeated layers: the members of each list of modules that no other list holds."""
    lists = [name for name, module in model.named_modules() if isinstance(module, torch.nn.ModuleList)]
    outermost = [name for name in lists if not name.startswith(("own_head", *(f"{other}." for other in lists)))]
    return [block for name in outermost for block in model.get_submodule(name)]


def run_from_files(model: Any, device: torch.device, dtype: torch.dtype) -> None:
    """Have a mapped model bring each of its blocks to the device, in this type, only while that block is at work."""
    mapped = {parameter: parameter.data for block in blocks_of(model) for parameter in block.parameters()}

    def fetch(block: torch.nn.Module, *_: Any) -> None:
        for parameter in block.parameters():
            parameter.data = mapped[parameter].to(device, dtype)

    def drop(block: torch.nn.Module, *_: Any) -> None:
        for parameter in block.parameters():
            parameter.data = mapped[parameter]

    for block in blocks_of(model):
        block.register_forward_pre_hook(fetch)
        block.register_forward_hook(drop)
    for parameter in model.parameters():
        if parameter not in mapped:
            parameter.data = parameter.data.to(device, dtype)
    for buffer in model.buffers():
        buffer.data = buffer.data.to(device)
