"""Setting a process and a model up for the hardware at hand."""

import os
from typing import Any

import torch
import transformers

from raytrain.config.job import Job
from raytrain.config.train import Train
from raytrain.errors import InputError
from raytrain.kernels.attention import avoid_cudnn_attention, use_fast_attention
from raytrain.kernels.dropout import use_fast_dropout
from raytrain.kernels.first_token import skip_unread_tokens
from raytrain.kernels.linear import fuse_activations, use_fast_linear
from raytrain.kernels.masks import make_masks_without_waiting
from raytrain.kernels.sequences import allow_sequences
from raytrain.models.compact import compact_frozen_layers
from raytrain.models.frozen import PRECISIONS, round_frozen_matrices


def set_up_process(job: Job, device: torch.device) -> None:
    """Set the process's threads and its card, and make CUDA deterministic for an exact run."""
    torch.set_num_threads(job.cluster.threads or 1)
    if device.type == "cuda":
        torch.cuda.set_device(device)
        avoid_cudnn_attention()
        if job.train.exact:
            os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
            torch.use_deterministic_algorithms(True)


def compute_dtype(train: Train, device: torch.device) -> torch.dtype:
    """Return the type in which passes are computed on this device."""
    if train.precision != "auto":
        return PRECISIONS[train.precision]
    if device.type != "cuda":
        return torch.float32
    return torch.bfloat16 if torch.cuda.is_bf16_supported(including_emulation=False) else torch.float16


def speed_up_on_cpu(model: Any) -> None:
    """Give a float32 model its faster linear layers, if it is on the CPU."""
    if model.device.type == "cpu":
        use_fast_linear(model)


def place_model(model: Any, train: Train, device: torch.device) -> None:
    """Move a whole model to the device on which it will train, under autocast."""
    round_frozen_matrices(model, compute_dtype(train, device))
    model.to(device)


def compact_if_asked(model: Any, job: Job, device: torch.device) -> None:
    if job.lora and job.lora.bits:
        compact_frozen_layers(model, job.lora.bits, device)


def tune_passes(model: Any, device: torch.device) -> None:
    """Remove needless work from the forward pass of a model that runs at each step, whether student or teacher."""
    # A decoder would keep every layer's keys for a next token, and be compiled again for each layer. `generate` goes by
    # the generation config, and still has its cache.
    for part in model.modules():
        if isinstance(part, transformers.PreTrainedModel) and getattr(part.config, "use_cache", False):
            part.config.use_cache = False
    if device.type == "cuda":
        make_masks_without_waiting(model)


def tune_model(model: Any, train: Train, device: torch.device) -> None:
    """Give the model that trains its faster kernels, and the activation checkpointing and compiling of the job."""
    tune_passes(model, device)
    if not train.compile:
        allow_sequences(model)
    if device.type == "cpu" and not train.compile:
        use_fast_dropout(model)
        use_fast_attention(model)
        fuse_activations(model)
        if not train.activation_checkpointing:
            skip_unread_tokens(model)
    if train.activation_checkpointing:
        if not model.supports_gradient_checkpointing:
            raise InputError(f"{type(model).__name__} does not support train.activation_checkpointing.")
        model.activation_checkpointing_enable({"use_reentrant": False})
    if train.compile:
        # The blocks are alike, so one compilation serves them all, and the heads stay free to be hooked.
        stacks = [module for module in model.modules() if isinstance(module, torch.nn.ModuleList)]
        for block in max(stacks, key=lambda stack: sum(parameter.numel() for parameter in stack.parameters())):
            if train.compile == "graphs":
                # A graph is recorded for each shape, and shapes that do not vary need only one.
                block.compile(mode="reduce-overhead")
            else:
                block.compile(dynamic=True)
