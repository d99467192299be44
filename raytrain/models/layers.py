"""Making a model from another's layers: from some of them, or from all of them as its encoder."""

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
    """Check the chosen layers, and return the name within the base model of the list that holds them."""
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
    """Return the changes to a config that leave only these layers."""
    changes: dict[str, Any] = {config.attribute_map.get("num_hidden_layers", "num_hidden_layers"): len(layers)}
    for key in ("layer_types", "attention_window"):
        per_layer = getattr(config, key, None)
        if isinstance(per_layer, list | tuple):
            changes[key] = [per_layer[layer] for layer in layers]
    return changes


def copy_layers(files: Sequence[Path], stack: str, layers: Sequence[int], folder: Path) -> None:
    """Write the weights with only these layers, numbered in the order given."""
    numbered = re.compile(rf"((?:^|\.){re.escape(stack)}\.)(\d+)\.")
    kept = {}
    for file in files:
        if file.suffix != ".safetensors":
            continue
        for name, tensor in load_file(file).items():
            match = numbered.search(name)
            if not match:
                kept[name] = tensor
            elif int(match[2]) in layers:
                kept[numbered.sub(rf"\g<1>{layers.index(int(match[2]))}.", name, count=1)] = tensor
    save_file(kept, folder / "model.safetensors", {"format": "pt"})


def copy_as_encoder(source: Path, config: Any, folder: Path) -> None:
    """Write the weights as those of an encoder-decoder's encoder. The decoder gets only the word embeddings."""
    encoder, fresh = hf.load_weights("AutoModel", source, copy.deepcopy(config.encoder))
    kept = {f"encoder.{name}": tensor for name, tensor in encoder.state_dict().items() if name not in fresh}
    decoder = hf.meta_model("AutoModelForCausalLM", copy.deepcopy(config.decoder))
    table = next(name for name, module in decoder.named_modules() if module is decoder.get_input_embeddings())
    kept[f"decoder.{table}.weight"] = encoder.get_input_embeddings().weight.detach().clone()
    save_file(kept, folder / "model.safetensors", {"format": "pt"})
