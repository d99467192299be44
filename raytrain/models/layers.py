"""A model made of another's layers: some of them, or all of them as its encoder."""

import copy
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file

from raytrain.errors import InputError
from raytrain.models import hf


def find_stack(model: Any, layers: Sequence[int]) -> str:
    """The name, within the base model, of the list that holds the layers."""
    config = model.config
    depth = getattr(config, "num_hidden_layers", None)
    modules = model.base_model.named_modules()
    stacks = [name for name, module in modules if isinstance(module, torch.nn.ModuleList) and len(module) == depth]
    if not stacks or getattr(config, "is_encoder_decoder", False) or hasattr(config, "num_hidden_groups"):
        raise InputError(f"layers: a {config.model_type} model has no single stack of layers to choose from.")
    if max(layers) >= (depth or 0) or len(set(layers)) < len(layers):
        raise InputError(f"layers: name each at most once, from 0 to {(depth or 0) - 1}.")
    return str(stacks[0])


def config_changes(config: Any, layers: Sequence[int]) -> dict[str, Any]:
    changes: dict[str, Any] = {config.attribute_map.get("num_hidden_layers", "num_hidden_layers"): len(layers)}
    for key in ("layer_types", "attention_window"):
        if isinstance(each_layers := getattr(config, key, None), list | tuple):
            changes[key] = [each_layers[layer] for layer in layers]
    return changes


def copy_layers(files: Sequence[Path], stack: str, layers: Sequence[int], folder: Path) -> None:
    """Write the weights with only these layers, numbered in the order given."""
    numbered, kept = re.compile(rf"((?:^|\.){re.escape(stack)}\.)(\d+)\."), {}
    for file in files:
        for name, tensor in load_file(file).items() if file.suffix == ".safetensors" else ():
            if not (match := numbered.search(name)):
                kept[name] = tensor
            elif int(match[2]) in layers:
                kept[numbered.sub(rf"\g<1>{layers.index(int(match[2]))}.", name, count=1)] = tensor
    save_file(kept, folder / "model.safetensors", {"format": "pt"})


def copy_as_encoder(source: Path, config: Any, folder: Path) -> None:
    """The decoder gets a copy of the word embeddings, and nothing else."""
    encoder, fresh = hf.load_weights("AutoModel", source, copy.deepcopy(config.encoder))
    kept = {f"encoder.{name}": tensor for name, tensor in encoder.state_dict().items() if name not in fresh}
    decoder = hf.meta_model("AutoModelForCausalLM", copy.deepcopy(config.decoder))
    table = next(name for name, module in decoder.named_modules() if module is decoder.get_input_embeddings())
    kept[f"decoder.{table}.weight"] = encoder.get_input_embeddings().weight.detach().clone()
    save_file(kept, folder / "model.safetensors", {"format": "pt"})
