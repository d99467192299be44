"""What an instruction model is asked about a text, and the label or the entities in its answer."""

import re
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import regex

from raytrain.data.conversations import Message
from raytrain.data.records import fold

_NONE = "none"
_DECORATION = " \t\"'`*."
_BULLET = re.compile(r"\A\s*-\s+")
_IN_A_WORD = r"[\w--[\p{Han}\p{Hiragana}\p{Katakana}\p{Hangul}\p{Thai}]]"
"""These scripts have no spaces, or join particles to a name."""


class Unusable(Exception):
    """An answer cannot be used. The reason never quotes it."""


class Refused(Unusable):
    """The server would not answer. That may be the text's fault, or the account's."""


class Prompt(ABC):
    """The conversation for one kind of label."""

    def __init__(self, labels: Mapping[str, str], instruction: str, shots: Sequence[tuple[str, str]]) -> None:
        """`labels` has a description of each, which may be empty. A shot is a text with its answer."""
        self._labels = {fold(label): label for label in labels}
        listed = "\n".join(f"- {label}: {meaning}" if meaning else f"- {label}" for label, meaning in labels.items())
        self._opening = [{"role": "system", "content": f"{instruction}\n{self.task(listed)}".strip()}]
        for text, answer in shots:
            self._opening += [{"role": "user", "content": text}, {"role": "assistant", "content": answer}]

    def messages(self, text: str) -> list[Message]:
        return [*self._opening, {"role": "user", "content": text}]

    @property
    def choices(self) -> list[str]:
        """Every answer that there can be, if they can be listed."""
        return []

    @abstractmethod
    def task(self, listed: str) -> str:
        """Return what the model is to do, given the labels as a list."""

    @abstractmethod
    def cells(self, text: str, answer: str) -> dict[str, Any]:
        """Return the cells that an answer gives to a text's row, or raise `Unusable`."""

    @abstractmethod
    def counted(self, cells: Mapping[str, Any]) -> Counter[str]:
        """Return how often a row has each label."""

    def _label(self, written: str) -> str:
        label = self._labels.get(fold(written)) or self._labels.get(fold(_BULLET.sub("", written).strip(_DECORATION)))
        if label is None:
            raise Unusable("it gives something that is none of the labels")
        return label


class ClassPrompt(Prompt):
    """Asks for one label."""

    @property
    def choices(self) -> list[str]:
        return list(self._labels.values())

    def task(self, listed: str) -> str:
        return f"Give each text one of these labels:\n{listed}\nReply with the label and nothing else."

    def cells(self, text: str, answer: str) -> dict[str, Any]:
        return {"label": self._label(_after_its_reasoning(answer))}

    def counted(self, cells: Mapping[str, Any]) -> Counter[str]:
        return Counter([cells["label"]])


class EntityPrompt(Prompt):
    """Asks for a line for each entity. One wrong line spoils the answer, or a student would learn to miss that one."""

    def task(self, listed: str) -> str:
        return (
            f"Find the entities of these types in each text:\n{listed}\nReply with one line for each, as TYPE: WORDS, "
            f"with the words exactly as the text has them. If there is no entity, reply {_NONE}."
        )

    def cells(self, text: str, answer: str) -> dict[str, Any]:
        """Every occurrence of the words is an entity. Where two overlap, the longer stays."""
        lines = [line for line in _after_its_reasoning(answer).splitlines() if line.strip()]
        if not lines:
            raise Unusable("it is empty")
        found: list[dict[str, Any]] = []
        for line in [] if [fold(each.strip(_DECORATION)) for each in lines] == [_NONE] else lines:
            written, _, words = line.partition(":")
            label = self._label(written)
            spans = _occurrences(words.strip(), text) or _occurrences(words.strip(_DECORATION), text)
            if not spans:
                raise Unusable("it names words that are not in the text")
            found += [{"start": start, "end": end, "label": label} for start, end in spans]
        kept: list[dict[str, Any]] = []
        for entity in sorted(found, key=lambda each: each["start"] - each["end"]):
            if all(entity["end"] <= other["start"] or other["end"] <= entity["start"] for other in kept):
                kept.append(entity)
        return {"entities": sorted(kept, key=lambda each: each["start"])}

    def counted(self, cells: Mapping[str, Any]) -> Counter[str]:
        return Counter(entity["label"] for entity in cells["entities"])


def _after_its_reasoning(answer: str) -> str:
    return answer.rpartition("</think>")[2].strip()


def _occurrences(words: str, text: str) -> list[tuple[int, int]]:
    """Letter case is ignored only if nothing matches with it. A match never starts or ends inside a word."""
    edge = rf"(?:(?<!{_IN_A_WORD})|(?!{_IN_A_WORD}))"
    pattern = f"(?V1){edge}{regex.escape(words)}{edge}"
    matches = list(regex.finditer(pattern, text)) or list(regex.finditer(pattern, text, regex.IGNORECASE))
    return [match.span() for match in matches] if words else []
