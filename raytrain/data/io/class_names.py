"""The names that `datasets` keeps in a Parquet file for the numbers of a `ClassLabel`."""

import json
from collections.abc import Mapping
from typing import Any


def class_names(metadata: Mapping[bytes, bytes] | None) -> dict[str, Any]:
    """Map each column that has classes to a tuple of their names or, if it holds objects, to a mapping like this."""
    try:
        found = _names_in(json.loads((metadata or {})[b"huggingface"])["info"]["features"])
    except (KeyError, TypeError, ValueError, RecursionError):  # another program wrote the file
        return {}
    return found if isinstance(found, dict) else {}


def _names_in(feature: Any) -> Any:
    """Return the class names in one of `datasets`' features. A list has the names of its items."""
    if isinstance(feature, list):
        return _names_in(feature[0]) if feature else None
    if not isinstance(feature, dict):
        return None
    if feature.get("_type") == "ClassLabel":
        return tuple(map(str, feature["names"]))
    if isinstance(feature.get("_type"), str):
        return _names_in(feature.get("feature"))
    return {key: names for key, inner in feature.items() if (names := _names_in(inner))}


def with_class_names(value: Any, names: Any) -> Any:
    """Replace the class numbers in a value by their names. -1, which marks a hidden label, becomes None."""
    if not names:
        return value
    if isinstance(value, list):
        return [with_class_names(item, names) for item in value]
    if isinstance(value, dict) and isinstance(names, dict):
        return {key: with_class_names(item, names.get(key)) for key, item in value.items()}
    if type(value) is int and isinstance(names, tuple) and value < len(names):
        return names[value] if value >= 0 else None
    return value
