"""Overrides: dotted keys, given as `key=value` or in a mapping, that change a job's keys."""

import copy
import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from ruamel.yaml import YAMLError

from raytrain.config.validation import suggest
from raytrain.config.yaml import yaml_codec
from raytrain.errors import InputError

Overrides = Iterable[str] | Mapping[str, Any]
# Setting one of these on the command line means "instead of" the other.
_ALTERNATIVES = {"train.steps": "epochs", "train.epochs": "steps"}
# Taken as typed: `data.separator=@` and `name=007` are not meant as YAML.
_TEXT_KEYS = {
    "name",
    "data.separator",
    "data.text",
    "data.text_pair",
    "data.label",
    "data.target",
    "data.domain",
    "options.template",
}


def change(tree: dict[str, Any], changes: Mapping[str, Any]) -> None:
    """Set each dotted key of `changes` in `tree`."""
    for key, value in changes.items():
        if key.startswith("stages.") and key.count(".") > 1:
            stage = key.split(".")[1]
            stages = [str(name) for name in tree.get("stages") or ()]
            if stage and stage not in stages:
                raise InputError(f"Cannot set {key}: there is no stage {stage}.{suggest(stage, stages)}")
        set_key(tree, key, copy.deepcopy(value))  # or a later key would change the caller's own mapping


def parse_overrides(overrides: Overrides) -> dict[str, Any]:
    """Return the value of each dotted key. Text after `=` is read as YAML where it can be."""
    if isinstance(overrides, Mapping):
        return {key: os.fspath(value) if isinstance(value, Path) else value for key, value in overrides.items()}
    changes = {}
    for override in overrides:
        key, equals, text = override.partition("=")
        if not equals or not key:
            raise InputError(f"{override!r} is not an override. Write key=value, for example train.lr=1e-4.")
        try:
            changes[key] = text if within_stage(key) in _TEXT_KEYS and text != "null" else yaml_codec().load(text)
        except YAMLError:
            changes[key] = text  # a glob, for example
    return changes


def set_key(tree: dict[str, Any], key: str, value: Any) -> None:
    """Set a dotted key in nested mappings."""
    *parents, last = key.split(".")
    for parent in parents:
        if tree.get(parent) is None:
            tree[parent] = {}
        tree = tree[parent]
        if not isinstance(tree, dict):
            raise InputError(f"Cannot set {key}: {parent} holds a value, not keys.")
    tree[last] = value
    if within_stage(key) in _ALTERNATIVES and value is not None:
        tree.pop(_ALTERNATIVES[within_stage(key)], None)


def within_stage(key: str) -> str:
    """Return a dotted key without its `stages.NAME.`, if it has one."""
    return key.split(".", 2)[-1] if key.startswith("stages.") else key
