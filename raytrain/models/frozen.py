"""Frozen weights in 16 bits.

Only the matrices of linear layers are kept so. Autocast rounds those in every pass anyway, so no result changes, and
they are nearly all of a large model. Embeddings and norms keep the stream between the layers in float32.
"""

from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from transformers.pytorch_utils import Conv1D

PRECISIONS = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


def matrices_of(model: Any) -> dict[str, torch.Tensor]:
    """Return the weights of the linear layers by name, except for one that is also an embedding table."""
    tables = {id(each.weight) for each in model.modules() if isinstance(each, torch.nn.Embedding)}
    layers = ((name, each) for name, each in model.named_modules() if isinstance(each, torch.nn.Linear | Conv1D))
    return {f"{name}.weight": each.weight for name, each in layers if id(each.weight) not in tables}


def round_frozen_matrices(model: Any, dtype: torch.dtype) -> None:
    """Round the frozen matrices of a model that will run under autocast to this type."""
    for weight in matrices_of(model).values():
        if not weight.requires_grad:
            weight.data = weight.data.to(dtype)


def stored_dtype(folder: Path) -> torch.dtype:
    """Return the type of the largest tensor in a model's files."""
    sizes_and_types = []
    for file in folder.glob("model*.safetensors"):
        with safe_open(file, "pt") as stored:
            slices = map(stored.get_slice, stored.keys())
            sizes_and_types += [(torch.Size(each.get_shape()).numel(), each.get_dtype()) for each in slices]
    _, dtype = max(sizes_and_types)
    return {"BF16": torch.bfloat16, "F16": torch.float16}.get(dtype, torch.float32)
