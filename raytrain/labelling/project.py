"""A labelling project, which is the folder `STORAGE/labels/NAME`.

project.json          its settings; it is written last, and is what makes the folder a project
items.jsonl           the texts to label
vectors.safetensors   their frozen vectors, and those of their words
train/, test/         the answers, which a job reads as they are
"""

import functools
import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np
from pydantic import ValidationError
from safetensors.numpy import load_file

from raytrain.config.section import Section
from raytrain.errors import InputError
from raytrain.labelling.strategies import Strategy
from raytrain.storage import Location

FORMAT_VERSION = 1
SETTINGS = "project.json"
ITEMS = "items.jsonl"
VECTORS = "vectors.safetensors"

Kind = Literal["classification", "multi_label", "ner", "spans", "question_answering"]
ANSWER = "answer"
"""The one label of a span in a question's context."""

Value = Any
"""An answer: a label, a sorted list of labels, or a sorted list of [start, end, label] in code points.

A question's answer is one such span, and none if the pair is rejected.
"""


class Settings(Section):
    """The content of `project.json`."""

    format_version: int = FORMAT_VERSION
    task: Kind
    labels: tuple[str, ...]
    guidelines: str = ""
    strategy: Strategy = "clusters"
    overlap: float = 0.1
    """The share of texts that a second annotator is asked about."""
    test: int = 0
    """The first this many items are the test set. The items are stored in a random order."""
    has_pairs: bool = False
    """Whether a label is for two texts."""
    is_review: bool = False
    """Whether the items are an audit's findings, which stay in their order."""
    seed: int = 0
    source: str = ""
    """A hash of the texts that it was made from."""

    @property
    def has_spans(self) -> bool:
        return self.task in ("ner", "spans", "question_answering")


@dataclass(frozen=True)
class Item:
    """One text to label, or one pair to judge."""

    text: str
    pair: str | None = None
    """A second text or, if `text` is a question, its context."""
    given: Value = None
    """The answer that the file had, in a review or for a pair."""
    suggestion: Value = None
    """What the project's model or the audit's judge answers."""
    uncertainty: float = 0.0
    likeliest: list[str] = field(default_factory=list)
    """The labels that the project's model ranks highest."""
    cells: dict[str, Any] = field(default_factory=dict)
    """Columns of the pool that are carried into the answers."""


class Project:
    """The files of a project that never change once it is made."""

    def __init__(self, folder: Location) -> None:
        self.folder = folder
        settings = read_settings(folder)
        if settings is None:
            raise InputError(f"There is no labelling project at {folder}.")
        self.settings = settings
        try:
            self.items = [Item(**json.loads(line)) for line in ((folder / ITEMS).read() or b"{}").splitlines()]
        except (ValueError, TypeError):
            raise InputError(f"{folder / ITEMS} is damaged or gone. The answers in {folder} still train.") from None

    @functools.cached_property
    def vectors(self) -> dict[str, np.ndarray]:
        """`texts` has a row for each item. For entities, `words` and `spans` have one for each word, and `firsts` has
        the row at which each item's words begin, and then their total."""
        return load_file((self.folder / VECTORS).fetch())

    def split_of(self, item: int) -> str:
        return "test" if item < self.settings.test else "train"

    def marked_text(self, item: int) -> str:
        """Return the text in which an item's spans lie."""
        own = self.items[item]
        return (own.pair or "") if self.settings.task == "question_answering" else own.text


def read_settings(folder: Location) -> Settings | None:
    content = (folder / SETTINGS).read()
    try:
        settings = None if content is None else Settings.model_validate_json(content)
    except ValidationError:
        raise InputError(f"{folder / SETTINGS} is damaged, or was written by a newer raytrain.") from None
    if settings and settings.format_version != FORMAT_VERSION:
        raise InputError(f"{folder} was written by a newer raytrain. Upgrade to open it.")
    return settings


def likeliest_of(probabilities: Mapping[str, float]) -> list[str]:
    """Return as many of the likeliest labels as there are number keys."""
    return sorted(probabilities, key=lambda label: -probabilities[label])[:9]


def as_set(value: Value) -> frozenset[Any]:
    """Return an answer as the set of its labels or spans, by which answers are compared."""
    if isinstance(value, str):
        return frozenset([value])
    return frozenset(each if isinstance(each, str) else tuple(each) for each in value)
