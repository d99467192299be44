"""Validation failures, in the words of the job file."""

import difflib
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, TypeVar, get_args

from pydantic import BaseModel, ValidationError

from raytrain.config.section import Section
from raytrain.errors import InputError

Model = TypeVar("Model", bound=BaseModel)

# What other trainers call the same thing.
_KNOWN_AS = {
    "learning_rate": "train.lr",
    "num_train_epochs": "train.epochs",
    "max_steps": "train.steps",
    "warmup_steps": "train.warmup",
    "warmup_ratio": "train.warmup",
    "max_grad_norm": "train.clip",
    "early_stopping": "train.patience",
    "gradient_checkpointing": "train.activation_checkpointing",
    "deepspeed": "train.zero",
    "validation": "data.dev",
    "stages": "stages",
    "unlabelled": "distill.unlabeled",
    "distil": "distill",
    "delimiter": "data.separator",
    "max_seq_length": "data.max_length",
    "num_workers": "cluster.workers",
    "output_dir": "storage",
    "class_weights": "options.class_weights",
    "mlm_probability": "options.mask_rate",
    "doc_stride": "options.overlap",
    "beams": "options.num_beams",
    "source_prefix": "options.template",
    "prefix": "options.template",
    "peft": "lora",
    "r": "lora.rank",
    "target_modules": "lora.targets",
}


def validate(model: type[Model], tree: Any, origin: str, prefix: str = "") -> Model:
    """Parse `tree` as a `model`, or raise an `InputError` that starts with `origin` and puts `prefix` before keys."""
    try:
        return model.model_validate(tree)
    except ValidationError as error:
        problems = [_explain(problem, model, prefix) for problem in error.errors()]
        gap = " " if len(problems) == 1 else "\n  "
        raise InputError(f"{origin}:{gap}{gap.join(problems)}") from None


def suggest(word: str, choices: Iterable[str]) -> str:
    """Return a sentence that offers the nearest choice, after a space, or "" if none is near."""
    nearest = difflib.get_close_matches(word.lower(), list(choices), n=1)
    return f" Did you mean {nearest[0]}?" if nearest else ""


def keys(model: type[BaseModel], prefix: str = "") -> Iterator[str]:
    """Yield every dotted key of a model, sections included."""
    for name, field in model.model_fields.items():
        yield prefix + name
        for kind in (field.annotation, *get_args(field.annotation)):
            if isinstance(kind, type) and issubclass(kind, BaseModel):
                yield from keys(kind, f"{prefix}{name}.")
    if issubclass(model, Section):
        for name, section in model.extra_sections().items():
            yield prefix + name
            yield from keys(section, f"{prefix}{name}.")


def _explain(problem: Mapping[str, Any], model: type[BaseModel], prefix: str) -> str:
    key = prefix + ".".join(str(part) for part in problem["loc"])
    if problem["type"] == "extra_forbidden":
        return f"unknown key {key}.{_suggest_key(key, list(keys(model, prefix)))}"
    if problem["type"] in ("missing", "too_short") and not key[-1].isdigit():
        return f"{key} is required."
    if problem["type"] == "value_error":
        return f"{key}: {problem['ctx']['error']}.".removeprefix(": ")
    if problem["type"] == "model_type":
        return f"{key}: expected keys and values, indented under it."
    return f"{key}: {problem['msg'][0].lower()}{problem['msg'][1:]}, not {problem['input']!r:.60}."


def _suggest_key(key: str, known: list[str]) -> str:
    section, _, word = key.rpartition(".")
    # A key of the same section wins over one of the same name elsewhere, and otherwise the shallowest.
    ordered = sorted(known, key=lambda other: (other.rpartition(".")[0] == section, -other.count(".")))
    by_word = _KNOWN_AS | {other.rpartition(".")[2]: other for other in ordered}
    nearest = difflib.get_close_matches(word.lower(), by_word, n=1)
    return f" Did you mean {by_word[nearest[0]]}?" if nearest else ""


def some(labels: Iterable[str]) -> str:
    """Return the first six labels, quoted for a message, with a count of the rest."""
    names = [f"{label!r:.40}" for label in labels]
    shown = ", ".join(names[:6])
    return f"{shown} and {len(names) - 6:,} more" if len(names) > 6 else shown
