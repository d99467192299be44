"""What a user's task gets by overriding a documented method, without naming any capability.

The first release promised that defining `logits`, `row_losses` or `infer` is enough to take effect. This is the only
module that looks at which class defines a method. Everything else is found with `isinstance`.
"""

import copy
from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any, Protocol

import torch
from pydantic import create_model

from raytrain.tasks.core.batch import NoAnswer

_NEWER_OPTIONS = ("units", "overlapping", "list_targets")


class _HasRules(Protocol):
    @property
    def data_rules(self) -> int: ...


class PredictsThroughLogits(ABC):
    """A built-in task whose predictions can be made from `logits`, so that a user's `logits` decides them."""

    @abstractmethod
    def forward_by_logits(self, model: Any, inputs: Mapping[str, torch.Tensor]) -> torch.Tensor:
        """Return what `forward` returns, by way of `logits`."""


def forward_by_user_logits(task: _HasRules, model: Any, inputs: Mapping[str, torch.Tensor]) -> torch.Tensor | None:
    """Run a user's `logits` in place of `forward`. Return None if there is none, or it reads gold answers."""
    if not (isinstance(task, PredictsThroughLogits) and must_call(task, "logits")):
        return None
    try:
        return task.forward_by_logits(model, inputs)
    except NoAnswer:  # a margin, for example, which counts in training alone
        return None


def must_call(task: _HasRules, method: str) -> bool:
    """Return whether no shortcut may go around this method. Under the first release's rules, shortcuts did."""
    return task.data_rules != 1 and is_overridden(task, method)


def is_overridden(task: object, member: str) -> bool:
    """Return whether the task has this member from a user's class."""
    owners = _owners(task, member)
    return bool(owners) and not _is_built_in(owners[0])


def inherits(task: object, method: str, base: type) -> bool:
    """Return whether the task has this method as `base` defines it."""
    return _owners(task, method)[0] is base


def has_built_in_logits(task: object) -> bool:
    """Return whether one of raytrain's classes implements `logits` for this task."""
    return any(map(_is_built_in, _owners(task, "logits")[:-1]))  # the last is `Task`, which only declares it


def adds_logits(task: object) -> bool:
    """Return whether a user gave `logits` to a task that had none, which lets it be distilled."""
    return is_overridden(task, "logits") and not has_built_in_logits(task)


def add_newer_options(task_class: type[Any]) -> None:
    """Give a user's `Options` the keys that the built-in task beneath it has gained since the first release.

    That release let a subclass replace `Options` with a section of its own, which cannot know of those keys.
    """
    built_in: type[Any] = next(cls for cls in task_class.__mro__ if _is_built_in(cls))
    missing: dict[str, Any] = {}
    for name, field in built_in.Options.model_fields.items():
        if name in _NEWER_OPTIONS and name not in task_class.Options.model_fields:
            missing[name] = (field.annotation, copy.copy(field))
    if missing:
        task_class.Options = create_model(task_class.Options.__name__, __base__=task_class.Options, **missing)


def _owners(task: object, member: str) -> list[type]:
    return [cls for cls in type(task).__mro__ if member in vars(cls)]


def _is_built_in(cls: type) -> bool:
    return cls.__module__.startswith("raytrain.")
