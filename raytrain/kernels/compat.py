"""The ways in which the kernels reach into a model, and what they do when transformers is not as they expect.

A kernel checks its assumptions before it changes a model, and leaves the model alone with a warning if one does not
hold. An assumption that can be checked only in the middle of a pass raises an error instead.
"""

import functools
import inspect
import logging
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from typing import Any

import torch
import transformers

from raytrain.errors import TrainingError
from raytrain.kernels.switch import VARIABLE


def submodels(module: torch.nn.Module) -> list[Any]:
    """Return the transformers models within a module, outermost first. The module itself counts."""
    return [part for part in module.modules() if isinstance(part, transformers.PreTrainedModel)]


def attention_of(model: Any) -> str | None:
    """Return the name of a model's attention function. transformers has a public way to set it, but none to read it."""
    return getattr(model.config, "_attn_implementation", None)


def replace_sdpa(model: torch.nn.Module, name: str, model_types: Collection[str]) -> list[Any]:
    """Give the attention registered as `name` to the submodels of these types, and return those that now have it.

    A submodel of another type, or one that was told to use something other than SDPA, stays as it is.
    """

    def is_suitable(part: Any) -> bool:
        return part.config.model_type in model_types and attention_of(part) in ("sdpa", name)

    # transformers passes the choice on to every model inside the one that it is given.
    parts = [part for part in submodels(model) if all(map(is_suitable, submodels(part)))]
    for part in parts:
        part.set_attn_implementation(name)
    return [part for part in parts if attention_of(part) == name]


def parameters_of(function: Callable[..., Any]) -> list[str]:
    """Return the names of a function's parameters in order, with `**` for one that takes any keyword."""
    parameters = inspect.signature(function).parameters.values()
    return ["**" if each.kind is each.VAR_KEYWORD else each.name for each in parameters]


def swap_class(model: torch.nn.Module, plain: type[torch.nn.Module], fast: type[torch.nn.Module]) -> None:
    """Make each layer of exactly the class `plain` an instance of its subclass `fast`, which has no state of its own.

    Unlike a new layer in its place, it keeps its hooks, its tied weights and every reference to it. A layer of a
    subclass of `plain` may compute something else, and is left alone.
    """
    for layer in model.modules():
        if type(layer) is plain:
            layer.__class__ = fast


def has_plain_linear_forward(layer: Any) -> bool:
    """Return whether this is a linear layer whose `forward` nobody else has replaced."""
    return isinstance(layer, torch.nn.Linear) and "forward" not in vars(layer)


@contextmanager
def replaced_forward(layer: torch.nn.Module, forward: Callable[..., Any]) -> Iterator[None]:
    """Make one layer compute `forward` within this block. Its hooks still run, which is when ZeRO gathers weights."""
    layer.forward = forward
    try:
        yield
    finally:
        del layer.forward


@functools.cache
def warn_of_fallback(kernel: str, reason: str) -> None:
    """Say, once in each process, that a kernel is left out."""
    logging.getLogger("raytrain").warning(
        "raytrain's %s is not used, because %s. Training may be slower (transformers %s, torch %s).",
        kernel,
        reason,
        transformers.__version__,
        torch.__version__,
    )


def broken_assumption(kernel: str, reason: str) -> TrainingError:
    """Return the error for a kernel that finds, in the middle of a pass, that its result would be wrong."""
    return TrainingError(
        f"raytrain's {kernel} does not fit this model under transformers {transformers.__version__}: {reason}. "
        f"Set {VARIABLE}=off to train without raytrain's kernels."
    )
