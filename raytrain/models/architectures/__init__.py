"""Model types that transformers lacks. Importing a type's module registers it with transformers' auto classes."""

import importlib

import transformers

OWN_TYPES = ("bilstm", "awd_lstm", "elmo", "transe")


def is_a_model_type(name: str) -> bool:
    """Return whether transformers knows this type, once it has been told of it if it is one of raytrain's."""
    if name in OWN_TYPES:
        importlib.import_module(f"{__name__}.{name}")
    return name in transformers.CONFIG_MAPPING
