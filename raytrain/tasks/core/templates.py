"""A record's texts, put into a template and cut to fit without losing any of the template's own words.

The special tokens of a template are tokens, and those in a record are plain text. A prompt that a causal model answers
is tokenized as the start of a longer text, so that it and its answer have the tokens of their joined text.
"""

import dataclasses
import re
from collections.abc import Mapping, Sequence
from typing import Annotated, NamedTuple

import numpy as np
from pydantic import AfterValidator

from raytrain.data.records import Example, Record
from raytrain.data.tokenizer import PLACEHOLDER_MARK, Tokenizer
from raytrain.errors import InputError

_FIELD = re.compile(r"(\{text(?:_pair)?\})")
_JOINT_CHARACTERS = 200
"""How much of a prompt's end is enough to settle the tokens of its answer."""


def _has_the_text(template: str) -> str:
    if "{text}" not in template:
        raise ValueError("put {text} where the text goes")
    return template


Template = Annotated[str, AfterValidator(_has_the_text)]


class Part(NamedTuple):
    """A stretch of a prompt. A record's text may be cut, and the template's own words may not."""

    text: str
    may_be_cut: bool


def filled(template: str, record: Record) -> list[Part]:
    """Return the parts of a template, with the record's texts in place of its fields."""
    fields: Mapping[str, str] = {"{text}": record.text, "{text_pair}": record.pair or ""}
    return [Part(fields.get(text, text), text in fields) for text in _FIELD.split(template)]


def joined(parts: Sequence[Part]) -> str:
    return "".join(part.text for part in parts)


def spaced(prompt: str, text: str) -> str:
    """Return the text as it follows the prompt: after a space, unless either has one or a special token precedes."""
    if not text or text[0].isspace() or prompt[-1:].isspace() or prompt.endswith(PLACEHOLDER_MARK):
        return text
    return f" {text}"


@dataclasses.dataclass(frozen=True)
class Prompter:
    """Tokenizes prompts that are made from one template, and the answers that follow them."""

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
        """Return each prompt's example, and how many tokens it lost.

        The longest texts lose their ends. With `keep_the_end`, a text that ends the prompt loses its start instead.
        """
        abridged = [self._abridged(parts, room) for parts in prompts]
        found = []
        tokens = self._tokenize([joined(parts) for parts, _ in abridged])
        for (parts, left_out), (ids, spans) in zip(abridged, tokens, strict=True):
            owners = np.cumsum([len(part.text) for part in parts]).searchsorted(spans[:, 1])
            cuttable = np.flatnonzero(np.array([part.may_be_cut for part in parts])[owners])
            if len(ids) - len(cuttable) >= room:
                raise InputError("The template leaves no room for a text. Shorten it, or raise data.max_length.")
            depths = cuttable - owners.searchsorted(owners[cuttable])
            if keep_the_end:
                depths = np.where(owners[cuttable] == owners[-1:], len(ids) - 1 - cuttable, depths)
            kept = np.delete(ids, cuttable[np.argsort(-depths, kind="stable")[: max(len(ids) - room, 0)]])
            if self.rules > 1:
                example = self.tokenizer.add_prompt_special_tokens(kept, self.answered)
            else:
                example = self.tokenizer.add_special_tokens(kept)
            found.append((example, len(ids) - len(kept) + left_out))
        return found

    def answer(self, prompt: str, text: str, most: int) -> np.ndarray:
        """Return the first `most` tokens with which a text follows a prompt."""
        text = spaced(prompt, self.tokenizer.drop_middle(text, most)[0])
        if self.rules > 1 and text:
            end = prompt[-_JOINT_CHARACTERS:]
            own, _ = self._tokenize([end])[0]
            whole, _ = self.tokenizer.encode_with_offsets([end + text])[0]
            if np.array_equal(whole[: len(own)], own):
                return whole[len(own) :][:most]
            # One token spans the joint, such as a line break with the answer's indent. The prompt keeps its own
            # tokens, since those are what the model will be given when it has to answer.
            text = f" {text}" if prompt.endswith(" ") else text
        return self.tokenizer.encode([text])[0][:most]

    def faults_of_the_first_rules(self) -> list[str]:
        if self.tokenizer.contains_special_token(self.template):
            return ["It reads the special tokens of options.template as plain text."]
        if self.answered and self._sample_tokens() != dataclasses.replace(self, rules=2)._sample_tokens():
            return ["It tokenizes a prompt and its answer apart, which gives other tokens than their joined text has."]
        return []

    def _sample_tokens(self) -> list[int]:
        parts = self.parts(Record("a", "a"))
        most = 1 << 20
        ((example, _),) = self.examples([parts], most)
        return [*example["input_ids"].tolist(), *self.answer(joined(parts), "a", most).tolist()]

    def _abridged(self, parts: list[Part], room: int) -> tuple[list[Part], int]:
        """Shorten very long texts before they are tokenized, and count the tokens that this leaves out."""
        shorter = []
        total = 0
        for part in parts:
            text, left_out = self.tokenizer.drop_middle(part.text, room) if part.may_be_cut else (part.text, 0)
            shorter.append(part._replace(text=text))
            total += left_out
        return shorter, total

    def _tokenize(self, prompts: Sequence[str]) -> list[tuple[np.ndarray, np.ndarray]]:
        """Tokenize prompts as if a word followed, if an answer is to come. A last space belongs to that word."""
        if not self.answered or self.rules == 1:
            return self.tokenizer.encode_with_offsets(prompts)
        tokens = self.tokenizer.encode_with_offsets([prompt + spaced(prompt, "a") for prompt in prompts])
        found = []
        for prompt, (ids, spans) in zip(prompts, tokens, strict=True):
            own = spans[:, 1] <= len(prompt.removesuffix(" "))
            found.append((ids[own], spans[own]))
        return found


def check_pair_is_used(template: str, column: str | None) -> None:
    """Raise `InputError` if the job names a second column of text that the template leaves out."""
    if column and "{text_pair}" not in template:
        raise InputError("data.text_pair is set, but options.template has no {text_pair} to put it in.")
