"""Model types that transformers lacks. Importing a type's module registers it with transformers' auto classes."""

import importlib
from typing import Any

import transformers

OWN_TYPES = ("bilstm", "awd_lstm", "elmo", "transe")


def is_a_model_type(name: str) -> bool:
    """Return whether transformers knows this type, once it has been told of it if it is one of raytrain's."""
    if name in OWN_TYPES:
        importlib.import_module(f"{__name__}.{name}")
    return name in transformers.CONFIG_MAPPING


def built_in_tokenizer(name: str) -> Any:
    """Return the tokenizer of an architecture that reads no text, and so needs none to be named. Others have None."""
    module = importlib.import_module(f"{__name__}.{name}") if name in OWN_TYPES else None
    make = getattr(module, "make_tokenizer", None)
    return make() if make else None
