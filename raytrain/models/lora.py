"""LoRA through peft. Adapters are put into the model itself, and folded into its weights when it is exported."""

import dataclasses
import warnings
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from transformers.pytorch_utils import Conv1D

from raytrain.config.job import Job, Lora
from raytrain.config.validation import suggest
from raytrain.errors import InputError


def linear_layers(model: Any) -> dict[str, Any]:
    """Return the linear layers by name, except for an output layer that may share the embeddings.

    GPT-2's `Conv1D` counts, since it is a transposed linear layer.
    """
    found = {name: each for name, each in model.named_modules() if isinstance(each, torch.nn.Linear | Conv1D)}
    return {name: each for name, each in found.items() if each is not model.get_output_embeddings()}


def is_in_body(model: Any, name: str) -> bool:
    """Return whether LoRA freezes this weight when it is pretrained. A language model's head counts as body."""
    if name.startswith("own_head."):
        return False
    has_a_head = model.base_model is not model and model.get_output_embeddings() is None
    return not has_a_head or name.startswith(f"{model.base_model_prefix}.")


def add_adapters(model: Any, lora: Lora, fresh: Collection[str]) -> None:
    """Add adapters and freeze the pretrained weights. The `fresh` weights and a task's head are trained in full."""
    from peft import LoraConfig, inject_adapter_in_model

    fully_trained = {
        name: value for name, value in model.named_parameters() if name in fresh or not is_in_body(model, name)
    }
    names = [name for name in linear_layers(model) if f"{name}.weight" not in fully_trained and _is_target(name, lora)]
    if not names:
        raise InputError("lora.targets names only layers that are new, and those learn in full.")
    settings = LoraConfig(
        r=lora.rank, lora_alpha=lora.alpha or 2 * lora.rank, lora_dropout=lora.dropout, target_modules=names
    )
    # peft rounds an adapter to its layer's type, so each layer is shown to it with a float32 stand-in for its weight.
    weights = [(layer.weight, layer.weight.data) for layer in map(model.get_submodule, names)]
    for weight, values in weights:
        weight.data = torch.zeros(()).expand(values.shape)
    with warnings.catch_warnings(action="ignore"):  # that it has transposed GPT-2's layers
        inject_adapter_in_model(settings, model)
    for weight, values in weights:
        weight.data = values
    for parameter in fully_trained.values():
        parameter.requires_grad_(True)


def save_adapter(model: Any, base: str, folder: Path) -> None:
    """Write what was trained, as peft loads it. `base` names the model that it belongs to."""
    trained = {name: each.detach() for name, each in model.named_parameters() if each.requires_grad}
    in_full = {name.rpartition(".")[0] for name in trained if ".lora_" not in name}
    settings = dataclasses.replace(
        model.peft_config["default"],
        base_model_name_or_path=base,
        modules_to_save=sorted(in_full) or None,
        task_type="CAUSAL_LM" if type(model).__name__.endswith(("ForCausalLM", "LMHeadModel")) else None,
        inference_mode=True,
    )
    settings.target_modules = sorted(settings.target_modules)
    settings.save_pretrained(folder)
    tensors = {f"base_model.model.{name.replace('.default.', '.')}": each for name, each in trained.items()}
    save_file(tensors, folder / "adapter_model.safetensors", {"format": "pt"})


def fold_adapters(
    model: Any, dtype: torch.dtype = torch.float32, kept: Callable[[torch.Tensor], torch.Tensor] = torch.Tensor.detach
) -> None:
    """Merge the adapters into their layers. `kept` says where each merged matrix is to be held.

    The pretrained weights go back to `dtype`, the type that they had in their files. New ones stay in float32.
    """
    from peft.tuners.lora import LoraLayer

    for name, layer in list(model.named_modules()):
        if isinstance(layer, LoraLayer):
            base = layer.get_base_layer()
            # The sum is a new tensor, so that a matrix which is mapped from its file is not drawn into memory.
            base.weight.data = kept((base.weight.data + layer.get_delta_weight("default").detach()).to(dtype))
            model.set_submodule(name, base)
    del model.peft_config
    for parameter in model.parameters():
        if not parameter.requires_grad:
            parameter.data = parameter.data.to(dtype)


def refuse_unknown_parts(model: Any, job: Job) -> None:
    """Raise `InputError` if `train.parts` or `lora.targets` names no part of the model, which may be a meta one."""
    paths = [name.split(".") for name, _ in model.named_parameters()]  # a tied weight has only its first name
    parts = list({".".join(path[:depth]): None for path in paths for depth in range(1, len(path))})
    for name in job.train.parts:
        if name not in parts:
            top_level = ", ".join(part for part in parts if "." not in part)
            raise InputError(
                f"train.parts: the model has no {name}.{suggest(name, parts)} At its top it has {top_level}."
            )
    if not job.lora:
        return
    for target in job.lora.targets:
        if not any(_is_target(name, Lora(targets=(target,))) for name in linear_layers(model)):
            layer_names = dict.fromkeys(name.rpartition(".")[2] for name in linear_layers(model))
            raise InputError(f"lora.targets: no linear layer is called {target}. Choose from {', '.join(layer_names)}.")


def _is_target(name: str, lora: Lora) -> bool:
    return not lora.targets or any(f".{name}".endswith(f".{target}") for target in lora.targets)
