"""Giving a pretrained model another vocabulary."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file
from torch.nn.functional import embedding_bag

_NOT_BY_TOKEN = re.compile(r"\.\d+\.|position|wpe")


def copy_with_rows(files: Sequence[Path], size: int, origins: Sequence[Sequence[int]], folder: Path) -> None:
    """Write the weights to `folder` for a new vocabulary.

    In each tensor that has a row for each of the `size` old tokens, a new token's row is the mean of those of its
    `origins`.
    """
    old_ids = torch.tensor([old_id for origin in origins for old_id in origin])
    starts = torch.tensor([0, *map(len, origins)]).cumsum(0)[:-1]
    tensors = {name: each for file in files if file.suffix == ".safetensors" for name, each in load_file(file).items()}
    for name, tensor in tensors.items():
        if size in tensor.shape and not _NOT_BY_TOKEN.search(name):
            axis = tensor.shape.index(size)
            rows = tensor.movedim(axis, 0)
            means = embedding_bag(old_ids, rows.reshape(size, -1).float(), starts) if rows.numel() else rows
            tensors[name] = means.reshape(len(origins), *rows.shape[1:]).movedim(0, axis).to(tensor.dtype).contiguous()
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})


def fit_config(config: Any, general: Any, new: Any) -> None:
    """Change a config's vocabulary size and token ids from those of the `general` tokenizer to those of the `new`."""
    config.vocab_size = len(new)
    for part in config.sub_configs:
        fit_config(getattr(config, part), general, new)
    for name, number in config.to_dict().items():
        if name.endswith("_token_id") and isinstance(number, int) and number < len(general):
            setattr(config, name, new.convert_tokens_to_ids(general.convert_ids_to_tokens(number)))
