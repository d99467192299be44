"""Setting a process and a model up for the hardware at hand."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from raytrain.config.job import Job
from raytrain.config.train import Train
from raytrain.errors import InputError
from raytrain.kernels import onednn
from raytrain.kernels.attention import use_fast_attention
from raytrain.kernels.dropout import use_fast_dropout


def set_up_process(job: Job, device: torch.device) -> None:
    torch.set_num_threads(job.cluster.threads or 1)
    if device.type == "cuda":
        torch.cuda.set_device(device)
        if job.train.exact:
            os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
            torch.use_deterministic_algorithms(True)


def compute_dtype(train: Train, device: torch.device) -> torch.dtype:
    if train.precision != "auto":
        return {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}[train.precision]
    if device.type != "cuda":
        return torch.float32
    return torch.bfloat16 if torch.cuda.is_bf16_supported(including_emulation=False) else torch.float16


@contextmanager
def dropout_seeded(seed: int, device: torch.device) -> Iterator[None]:
    # torch.manual_seed would visit every kind of device, and takes longer than a small forward pass.
    torch.default_generator.manual_seed(seed)
    if device.type == "cuda":
        torch.cuda.default_generators[device.index or 0].manual_seed(seed)
    yield


def speed_up_on_cpu(model: Any) -> None:
    if model.device.type == "cpu" and onednn.is_faster_here():
        onednn.route_through_onednn(model)


def place_model(model: Any, train: Train, device: torch.device) -> None:
    """Move a whole model to the device on which it will train."""
    model.to(device)


def tune_model(model: Any, train: Train, device: torch.device) -> None:
    if device.type == "cpu" and not train.compile:
        use_fast_dropout(model)
        use_fast_attention(model)
    if train.activation_checkpointing:
        if not model.supports_gradient_checkpointing:
            raise InputError(f"{type(model).__name__} does not support train.activation_checkpointing.")
        model.gradient_checkpointing_enable({"use_reentrant": False})
    if train.compile:
        # The blocks are alike, so one compilation serves them all, and the heads stay free to be hooked.
        stacks = [module for module in model.modules() if isinstance(module, torch.nn.ModuleList)]
        for block in max(stacks, key=lambda stack: sum(parameter.numel() for parameter in stack.parameters())):
            # A graph is recorded for each shape, and shapes that do not vary need only one.
            block.compile(mode="reduce-overhead") if train.compile == "graphs" else block.compile(dynamic=True)
