"""What a merge needs to know of a model's training data, in a file that holds none of its text."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file, save

from raytrain.data.records import Example
from raytrain.errors import InputError
from raytrain.inference.saved_model import SavedModel
from raytrain.models.lora import linear_layers
from raytrain.tasks.core import capabilities
from raytrain.tasks.core.batch import Batch
from raytrain.tasks.core.grad_cache import GradCacheObjective
from raytrain.tasks.core.task import Task

FORMAT_VERSION = 1
Tensors = dict[str, torch.Tensor]


def grams(task: Task, model: Any, batches: Iterable[Batch]) -> Tensors:
    """For each linear layer's weight, the mean outer product of the rows that go in, padding apart."""
    sums: Tensors = {}
    counts: Counter[str] = Counter()
    mask = None

    def note_the_mask(_: Any, _arguments: Any, named: dict[str, Any]) -> None:
        nonlocal mask
        mask = None if named.get("attention_mask") is None else named["attention_mask"].flatten(0, -2).bool()

    def add(name: str, _: Any, arguments: tuple[torch.Tensor, ...]) -> None:
        padded = mask is not None and arguments[0].shape[:-1] == mask.shape
        rows = arguments[0][mask] if padded else arguments[0].reshape(-1, arguments[0].shape[-1])
        sums[name] = sums[name].addmm_(rows.T, rows) if name in sums else rows.T @ rows
        counts[name] += len(rows)

    with ExitStack() as hooks, torch.no_grad():
        hooks.enter_context(model.register_forward_pre_hook(note_the_mask, with_kwargs=True))
        for name, layer in linear_layers(model).items():
            hooks.enter_context(layer.register_forward_pre_hook(partial(add, f"{name}.weight")))
        for batch in batches:
            task.loss(model, batch)
    return {name: total / max(counts[name], 1) for name, total in sums.items()}


def fisher(task: Task, model: Any, batches: Iterable[Batch]) -> Tensors:
    """The diagonal of the Fisher information. Each batch is one example."""
    parameters, count = dict(model.named_parameters()), 0
    sums = {name: torch.zeros_like(parameter) for name, parameter in parameters.items()}
    for module in model.modules():
        if type(module) is torch.nn.Embedding:
            module.sparse = True  # or most of the time goes on squaring a vocabulary's zeros
    for batch in batches:
        count += 1
        for chance, log in capabilities.likelihoods(task, model, batch):
            gradients = torch.autograd.grad(log, list(parameters.values()), retain_graph=True, allow_unused=True)
            for total, gradient in zip(sums.values(), gradients, strict=True):
                if gradient is not None:
                    total.add_((gradient.coalesce() if gradient.is_sparse else gradient).square(), alpha=chance)
    return {name: total / count for name, total in sums.items()}


METHODS: dict[str, Callable[[Task, Any, Iterable[Batch]], Tensors]] = {"regmean": grams, "fisher": fisher}


def refuse_unsuitable(method: str, task: Task) -> None:
    if method == "fisher" and isinstance(task, GradCacheObjective):
        raise InputError("Fisher's method needs a loss for each example, and this task's spans a batch. Use regmean.")


def measure(
    method: str, task: Task, model: Any, examples: Iterable[Example], between: Callable[[], None] = lambda: None
) -> Tensors:
    def batches() -> Iterator[Batch]:
        for number, example in enumerate(examples):
            between()
            yield task.collate([example], np.random.default_rng(number)).to(model.device)

    return {name: tensor.cpu() for name, tensor in METHODS[method](task, model, batches()).items()}


def as_file(tensors: Tensors, method: str, model: SavedModel) -> bytes:
    return save(tensors, {"format_version": str(FORMAT_VERSION), "method": method, "weights": model.weights_digest()})


def from_file(file: Path, name: str, method: str, model: SavedModel) -> Tensors:
    try:
        with safe_open(file, "pt") as stored:
            about = stored.metadata() or {}
    except (OSError, SafetensorError):
        about = {}
    if "method" not in about:
        raise InputError(f"{name} is not a file from `raytrain statistics`.")
    if about.get("format_version") != str(FORMAT_VERSION):
        raise InputError(f"{name} was written by a newer raytrain. Upgrade to read it.")
    if about["method"] != method:
        raise InputError(f"{name} is for the {about['method']} method. Compute it again with --method {method}.")
    if about.get("weights") != model.weights_digest():
        raise InputError(f"{name} was not computed for {model.name}. Are the files in the order of merge.models?")
    return load_file(file)
