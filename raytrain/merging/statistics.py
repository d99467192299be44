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
from raytrain.tasks.core.knowledge import KnowledgeTask
from raytrain.tasks.core.task import Task, is_exportable

FORMAT_VERSION = 1
Tensors = dict[str, torch.Tensor]


def gram_matrices(task: Task, model: Any, batches: Iterable[Batch]) -> Tensors:
    """Return, for each linear layer's weight, the mean outer product of the layer's input rows. Padding is left out."""
    sums: Tensors = {}
    counts: Counter[str] = Counter()
    mask = None

    def note_the_mask(_: Any, _args: Any, kwargs: dict[str, Any]) -> None:
        nonlocal mask
        mask = None if kwargs.get("attention_mask") is None else kwargs["attention_mask"].flatten(0, -2).bool()

    def add(name: str, _: Any, args: tuple[torch.Tensor, ...]) -> None:
        padded = mask is not None and args[0].shape[:-1] == mask.shape
        rows = args[0][mask] if padded else args[0].reshape(-1, args[0].shape[-1])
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
    """Return the diagonal of the Fisher information. Each batch must be one example."""
    parameters = dict(model.named_parameters())
    count = 0
    sums = {name: torch.zeros_like(parameter) for name, parameter in parameters.items()}
    for module in model.modules():
        if type(module) is torch.nn.Embedding:
            module.sparse = True  # or most of the time goes on squaring a vocabulary's zeros
    for batch in batches:
        count += 1
        for probability, log_likelihood in capabilities.likelihoods(task, model, batch):
            gradients = torch.autograd.grad(
                log_likelihood, list(parameters.values()), retain_graph=True, allow_unused=True
            )
            for total, gradient in zip(sums.values(), gradients, strict=True):
                if gradient is not None:
                    total.add_((gradient.coalesce() if gradient.is_sparse else gradient).square(), alpha=probability)
    return {name: total / count for name, total in sums.items()}


METHODS: dict[str, Callable[[Task, Any, Iterable[Batch]], Tensors]] = {"regmean": gram_matrices, "fisher": fisher}


def refuse_unsuitable(method: str, task: Task) -> None:
    """Raise `InputError` if this method cannot merge models of this task."""
    if isinstance(task, KnowledgeTask):
        raise InputError("Models that have a dictionary or a graph cannot be merged.")
    if method == "ensemble" and (not is_exportable(task) or isinstance(task, GradCacheObjective)):
        raise InputError("An ensemble takes the mean of logits, and this task does not answer from one pass of those.")
    if method == "fisher" and isinstance(task, GradCacheObjective):
        raise InputError("Fisher's method needs a loss for each example, and this task's spans a batch. Use regmean.")


def measure(
    method: str, task: Task, model: Any, examples: Iterable[Example], before_batch: Callable[[], None] = lambda: None
) -> Tensors:
    """Return the statistics that this method needs, from one pass of the model for each example."""

    def batches() -> Iterator[Batch]:
        for number, example in enumerate(examples):
            before_batch()
            yield task.collate([example], np.random.default_rng(number)).to(model.device)

    return {name: tensor.cpu() for name, tensor in METHODS[method](task, model, batches()).items()}


def as_file(tensors: Tensors, method: str, model: SavedModel) -> bytes:
    """Return the content of a statistics file, which names its method and the weights that it is for."""
    return save(tensors, {"format_version": str(FORMAT_VERSION), "method": method, "weights": model.weights_digest()})


def from_file(file: Path, name: str, method: str, model: SavedModel) -> Tensors:
    """Read a statistics file, and refuse one for another method or model. `name` is what errors call it."""
    try:
        with safe_open(file, "pt") as stored:
            header = stored.metadata() or {}
    except (OSError, SafetensorError):
        header = {}
    if "method" not in header:
        raise InputError(f"{name} is not a file from `raytrain statistics`.")
    if header.get("format_version") != str(FORMAT_VERSION):
        raise InputError(f"{name} was written by a newer raytrain. Upgrade to read it.")
    if header["method"] != method:
        raise InputError(f"{name} is for the {header['method']} method. Compute it again with --method {method}.")
    if header.get("weights") != model.weights_digest():
        raise InputError(f"{name} was not computed for {model.name}. Are the files in the order of merge.models?")
    return load_file(file)
