"""Every use of a private part of transformers in loading and saving a model.

Each one only saves time or memory, or sets a key of a stored file. If the private name is gone, it does nothing.
"""

import inspect
import re
import sys
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
import transformers

_IMPLEMENTATION_KEY = re.compile(r"_?(attn|experts)_implementation(_internal)?")
_replacing = threading.RLock()


def reading_weights_as(dtypes: Mapping[str, torch.dtype]) -> AbstractContextManager[None]:
    """Within this block, make `from_pretrained` read the named weights straight into these types.

    The model then never needs the memory for all of them in float32. transformers converts each tensor as it reads it,
    but by a plan that it takes only from the model's class. The caller must check the types that it gets.
    """
    if not dtypes:
        return nullcontext()
    plan = {f"^{name}$": dtype for name, dtype in dtypes.items()}
    return _replaced(transformers.PreTrainedModel, "_get_dtype_plan", lambda *_, **__: plan)


def saving_without_deepspeed() -> AbstractContextManager[None]:
    """Within this block, keep `save_pretrained` from importing DeepSpeed, which takes seconds and prints.

    It would do so to find out whether the model is a wrapper around another, and a transformers model never is.
    """
    return _replaced(sys.modules[transformers.PreTrainedModel.__module__], "unwrap_model", lambda model, **_: model)


def mark_as_chosen(generation_config: Any) -> None:
    """Record in a generation config that its settings were chosen, and not merely derived from the model's config."""
    generation_config.update(_from_model_config=False)


def without_hub_kernels(config: dict[str, Any]) -> dict[str, Any]:
    """Return a stored config without the keys that would make transformers fetch code from the hub and run it."""
    kept = {}
    for key, value in config.items():
        if _IMPLEMENTATION_KEY.fullmatch(key) and value not in ("eager", "sdpa"):
            continue
        is_a_config = isinstance(value, dict) and "model_type" in value
        kept[key] = without_hub_kernels(value) if is_a_config else value
    return kept


@contextmanager
def _replaced(owner: Any, name: str, replacement: Callable[..., Any]) -> Iterator[None]:
    """Replace a function of a class or a module within this block, for the calling thread alone."""
    thread = threading.get_ident()
    with _replacing:
        original = vars(owner).get(name)
        if not inspect.isfunction(original):
            yield
            return

        def dispatch(*args: Any, **kwargs: Any) -> Any:
            function = replacement if threading.get_ident() == thread else original
            return function(*args, **kwargs)

        setattr(owner, name, dispatch)
        try:
            yield
        finally:
            setattr(owner, name, original)
