"""YAML 1.2, with no tags that make objects."""

from typing import Any

from ruamel.yaml import YAML
from ruamel.yaml.composer import Composer, ComposerError
from ruamel.yaml.constructor import ConstructorError, SafeConstructor
from ruamel.yaml.events import AliasEvent

MAX_DEPTH = 50
MAX_VALUES = 200_000


class _Composer(Composer):
    """A composer that refuses too deep or too large a document, with each alias counted as what it stands for."""

    def compose_document(self) -> Any:
        self._level = 0
        self._deepest = 0
        self._values = 0
        self._extents: dict[int, tuple[int, int]] = {}  # each finished node's count of values, and its height
        return super().compose_document()

    def compose_node(self, parent: Any, index: Any) -> Any:
        event = self.parser.peek_event()
        values_before = self._values
        deepest_before = self._deepest
        self._level += 1
        if isinstance(event, AliasEvent):
            node = super().compose_node(parent, index)
            size, height = self._extents.get(id(node), (0, MAX_DEPTH))  # one that is unfinished contains itself
            self._count(size, self._level + height, event)
        else:
            self._deepest = 0
            self._count(1, self._level, event)
            node = super().compose_node(parent, index)
            self._extents[id(node)] = self._values - values_before, self._deepest - self._level
        self._level -= 1
        self._deepest = max(deepest_before, self._deepest)
        return node

    def _count(self, values: int, level: int, event: Any) -> None:
        self._values += values
        self._deepest = max(self._deepest, level)
        if level > MAX_DEPTH:
            raise ComposerError(None, None, f"it is nested past the limit of {MAX_DEPTH} levels", event.start_mark)
        if self._values > MAX_VALUES:
            raise ComposerError(None, None, f"it is over the limit of {MAX_VALUES:,} values", event.start_mark)


class _Constructor(SafeConstructor):
    """A constructor that leaves dates as text, since `name: 2026-01-31` is a name."""

    def construct_object(self, node: Any, deep: bool = False) -> Any:
        try:
            return super().construct_object(node, deep)
        except (ValueError, KeyError):  # a number of thousands of digits, or a tag that does not fit
            raise ConstructorError(None, None, "a value cannot be read as its type", node.start_mark) from None


_Constructor.add_constructor("tag:yaml.org,2002:timestamp", SafeConstructor.construct_yaml_str)


def yaml_codec() -> YAML:
    """Return a reader and writer of YAML that limits a document's size and keeps the order of its keys."""
    yaml = YAML(typ="safe", pure=True)
    yaml.Composer = _Composer
    yaml.Constructor = _Constructor
    yaml.default_flow_style = False
    yaml.width = 4096
    yaml.representer.sort_base_mapping_type_on_output = False
    return yaml
