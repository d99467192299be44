"""Checking whether models can be merged, and saying why not."""

from collections.abc import Sequence
from typing import Any

import torch

from raytrain.config.validation import some
from raytrain.errors import InputError
from raytrain.inference.saved_model import SavedModel

_MIN_CORRELATION = 0.5


def check_compatible(models: Sequence[SavedModel], keep_heads: bool = False) -> None:
    """Raise `InputError` if the models differ in task, architecture, labels or vocabulary.

    With `keep_heads`, only the encoders need to be alike.
    This reads no weights, so that a stage can be checked before its models are trained.
    """
    for other in models[1:]:
        if reason := _difference(models[0], other, keep_heads):
            raise InputError(f"{models[0].name} and {other.name} cannot be merged: {reason}.")


def check_same_base(names: tuple[str, str], first: torch.Tensor, other: torch.Tensor) -> None:
    """Raise `InputError` if two models' word embeddings are unrelated. Fine-tuning barely changes them."""
    correlation = torch.cosine_similarity(
        (first - first.mean(dim=0)).flatten(), (other - other.mean(dim=0)).flatten(), 0
    )
    if not correlation >= _MIN_CORRELATION:
        raise InputError(
            f"{' and '.join(names)} cannot be merged: they were not fine-tuned from one base "
            f"(their word embeddings have a correlation of {correlation:.2f})."
        )


def _difference(first: SavedModel, other: SavedModel, keep_heads: bool) -> str | None:
    advice = " (to merge their encoders alone, set merge.heads: keep)"
    if type(first.task) is not type(other.task) and not keep_heads:
        return f"one is for {first.metadata.task} and the other for {other.metadata.task}{advice}"
    if first.config.model_type != other.config.model_type:
        return f"one is a {first.config.model_type} model and the other a {other.config.model_type}"
    if (apart := sorted({*first.outputs} ^ {*other.outputs})) and not keep_heads:
        return f"only one has the labels {some(apart)}{advice}"
    if first.outputs != other.outputs and not keep_heads:
        return "their labels are in different orders"
    if first.task.tokenizer.pretrained.get_vocab() != other.task.tokenizer.pretrained.get_vocab():
        return "their vocabularies differ"
    ours, theirs = _shapes(first, keep_heads), _shapes(other, keep_heads)
    for name in ours | theirs:
        if ours.get(name) != theirs.get(name):
            return f"{name} is {ours.get(name, 'absent')} in one and {theirs.get(name, 'absent')} in the other"
    return None


def _shapes(model: SavedModel, keep_heads: bool) -> dict[str, Any]:
    module = model.meta_model()
    if keep_heads:
        parameters = [each for each in module.base_model.named_parameters() if not each[0].startswith("pooler.")]
    else:
        module.own_head = model.task.own_head(model.config)
        parameters = list(module.named_parameters())
    shapes = {name: " by ".join(map(str, each.shape)) for name, each in parameters}
    return shapes | {"the number of attention heads": getattr(model.config, "num_attention_heads", None)}
