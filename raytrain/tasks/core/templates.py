"""A record's texts, put into a template and cut to fit without losing any of the template's own words.

The special tokens of a template are tokens, and those in a record are plain text. A prompt that a causal model answers
is tokenized as the start of a longer text, so that it and its answer have the pieces of their joined text.
"""

import dataclasses
import re
from collections.abc import Mapping, Sequence
from typing import Annotated

import numpy as np
from pydantic import AfterValidator

from raytrain.data.records import Example, Record
from raytrain.data.tokenizer import MARK, Tokenizer
from raytrain.errors import InputError

_FIELD = re.compile(r"(\{text(?:_pair)?\})")
_JOINT_CHARACTERS = 200
"""How much of a prompt's end is enough to settle the pieces of its answer."""


def _has_the_text(template: str) -> str:
    if "{text}" not in template:
        raise ValueError("put {text} where the text goes")
    return template


Template = Annotated[str, AfterValidator(_has_the_text)]
Part = tuple[str, bool]
"""Some of a prompt, and whether it may be cut."""


def filled(template: str, record: Record) -> list[Part]:
    fields: Mapping[str, str] = {"{text}": record.text, "{text_pair}": record.pair or ""}
    return [(fields.get(piece, piece), piece in fields) for piece in _FIELD.split(template)]


def joined(parts: Sequence[Part]) -> str:
    return "".join(text for text, _ in parts)


def spaced(prompt: str, text: str) -> str:
    """The text as it follows the prompt: after a space, unless either has its own or a special token comes before."""
    return text if prompt[-1:].isspace() or prompt.endswith(MARK) or text[:1].isspace() or not text else f" {text}"


@dataclasses.dataclass(frozen=True)
class Prompter:
    tokenizer: Tokenizer
    template: str
    answered: bool
    """Whether the answer follows in the same row, as it does for a causal model."""
    rules: int

    def parts(self, record: Record) -> list[Part]:
        return filled(self.tokenizer.marked(self.template) if self.rules > 1 else self.template, record)

    def examples(
        self, prompts: Sequence[list[Part]], room: int, keep_the_end: bool = False
    ) -> list[tuple[Example, int]]:
        """Each prompt's example, and how many pieces it lost.

        The longest texts lose their ends. With `keep_the_end`, a text that ends the prompt loses its start instead.
        """
        abridged, found = [self._abridged(parts, room) for parts in prompts], []
        pieces = self._pieces([joined(parts) for parts, _ in abridged])
        for (parts, left_out), (ids, spans) in zip(abridged, pieces, strict=True):
            owners = np.cumsum([len(text) for text, _ in parts]).searchsorted(spans[:, 1])
            loose = np.flatnonzero(np.array([may_be_cut for _, may_be_cut in parts])[owners])
            if len(ids) - len(loose) >= room:
                raise InputError("The template leaves no room for a text. Shorten it, or raise data.max_length.")
            depths = loose - owners.searchsorted(owners[loose])
            if keep_the_end:
                depths = np.where(owners[loose] == owners[-1:], len(ids) - 1 - loose, depths)
            kept = np.delete(ids, loose[np.argsort(-depths, kind="stable")[: max(len(ids) - room, 0)]])
            example = (
                self.tokenizer.frame_prompt(kept, self.answered)
                if self.rules > 1
                else self.tokenizer.add_special_tokens(kept)
            )
            found.append((example, len(ids) - len(kept) + left_out))
        return found

    def answer(self, prompt: str, text: str, most: int) -> np.ndarray:
        """The first `most` pieces with which a text follows a prompt."""
        text = spaced(prompt, self.tokenizer.abridged(text, most)[0])
        if self.rules > 1 and text:
            end = prompt[-_JOINT_CHARACTERS:]
            ((own, _),), ((whole, _),) = self._pieces([end]), self.tokenizer.ids_and_spans([end + text])
            if np.array_equal(whole[: len(own)], own):
                return whole[len(own) :][:most]
            # One piece spans the joint, such as a line break with the answer's indent. The prompt keeps its own
            # pieces, since those are what the model will be given when it has to answer.
            text = f" {text}" if prompt.endswith(" ") else text
        return self.tokenizer.encode([text])[0][:most]

    def faults_of_the_first_rules(self) -> list[str]:
        if self.tokenizer.spells_a_special_token(self.template):
            return ["It reads the special tokens of options.template as plain text."]
        if self.answered and self._tried() != dataclasses.replace(self, rules=2)._tried():
            return ["It tokenizes a prompt and its answer apart, which gives other tokens than their joined text has."]
        return []

    def _tried(self) -> list[int]:
        parts, most = self.parts(Record("a", "a")), 1 << 20
        ((example, _),) = self.examples([parts], most)
        return [*example["input_ids"].tolist(), *self.answer(joined(parts), "a", most).tolist()]

    def _abridged(self, parts: list[Part], room: int) -> tuple[list[Part], int]:
        found = [self.tokenizer.abridged(text, room) if may_be_cut else (text, 0) for text, may_be_cut in parts]
        shorter = [(text, may_be_cut) for (text, _), (_, may_be_cut) in zip(found, parts, strict=True)]
        return shorter, sum(left_out for _, left_out in found)

    def _pieces(self, prompts: Sequence[str]) -> list[tuple[np.ndarray, np.ndarray]]:
        """With an answer to come, they are the pieces before any word. A last space belongs to that word."""
        if not self.answered or self.rules == 1:
            return self.tokenizer.ids_and_spans(prompts)
        pieces, found = self.tokenizer.ids_and_spans([prompt + spaced(prompt, "a") for prompt in prompts]), []
        for prompt, (ids, spans) in zip(prompts, pieces, strict=True):
            own = spans[:, 1] <= len(prompt.removesuffix(" "))
            found.append((ids[own], spans[own]))
        return found


def refuse_a_stray_pair(template: str, column: str | None) -> None:
    if column and "{text_pair}" not in template:
        raise InputError("data.text_pair is set, but options.template has no {text_pair} to put it in.")
