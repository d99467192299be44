"""LoRA through peft. Adapters are put into the model itself, and folded into its weights when it is exported."""

import warnings
from collections.abc import Collection
from typing import Any

import torch
from transformers.pytorch_utils import Conv1D

from raytrain.config.job import Job, Lora
from raytrain.config.validation import suggest
from raytrain.errors import InputError


def linear_layers(model: Any) -> dict[str, Any]:
    """By name, but for an output layer that may share the embeddings. GPT-2's `Conv1D` is a transposed linear one."""
    found = {name: each for name, each in model.named_modules() if isinstance(each, torch.nn.Linear | Conv1D)}
    return {name: each for name, each in found.items() if each is not model.get_output_embeddings()}


def is_in_body(model: Any, name: str) -> bool:
    """Whether LoRA freezes this weight, if it is pretrained. A head that is a vocabulary's counts as body."""
    if name.startswith("own_head."):
        return False
    has_a_head = model.base_model is not model and model.get_output_embeddings() is None
    return not has_a_head or name.startswith(f"{model.base_model_prefix}.")


def add_adapters(model: Any, lora: Lora, fresh: Collection[str]) -> None:
    """Pretrained weights are frozen. New ones, and a head that is not a vocabulary's, learn in full."""
    from peft import LoraConfig, inject_adapter_in_model

    whole = {name: value for name, value in model.named_parameters() if name in fresh or not is_in_body(model, name)}
    names = [name for name in linear_layers(model) if f"{name}.weight" not in whole and _is_target(name, lora)]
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
    for parameter in whole.values():
        parameter.requires_grad_(True)


def fold_adapters(model: Any, dtype: torch.dtype = torch.float32) -> None:
    """`dtype` is that of the pretrained weights in their files, to which they go back. New ones stay in float32."""
    from peft.tuners.lora import LoraLayer

    for name, layer in list(model.named_modules()):
        if isinstance(layer, LoraLayer):
            layer.merge()
            model.set_submodule(name, layer.get_base_layer())
    del model.peft_config
    for parameter in model.parameters():
        if not parameter.requires_grad:
            parameter.data = parameter.data.to(dtype)


def refuse_unknown_parts(model: Any, job: Job) -> None:
    """Before any worker starts. `model` may have no weights."""
    paths = [name.split(".") for name, _ in model.named_parameters()]  # a tied weight has only its first name
    parts = list({".".join(path[:depth]): None for path in paths for depth in range(1, len(path))})
    for name in job.train.parts:
        if name not in parts:
            tops = ", ".join(part for part in parts if "." not in part)
            raise InputError(f"train.parts: the model has no {name}.{suggest(name, parts)} At its top it has {tops}.")
    for target in job.lora.targets if job.lora else ():
        if not any(_is_target(name, Lora(targets=(target,))) for name in linear_layers(model)):
            ends = dict.fromkeys(name.rpartition(".")[2] for name in linear_layers(model))
            raise InputError(f"lora.targets: no linear layer is called {target}. Choose from {', '.join(ends)}.")


def _is_target(name: str, lora: Lora) -> bool:
    return not lora.targets or any(f".{name}".endswith(f".{target}") for target in lora.targets)
