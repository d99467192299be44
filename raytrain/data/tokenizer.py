"""A Hugging Face tokenizer, as tasks use it: plain pieces first, special tokens added by position."""

import functools
import itertools
import json
import re
import secrets
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import regex
import tokenizers

from raytrain.data.records import CorpusEncoding, Example
from raytrain.errors import InputError
from raytrain.storage.location import digest

_ORDINARY_CHARACTERS = 50_000
_END_CHARACTERS = 10_000
_LAST_WORD_BREAK = regex.compile(r"(?r)(?<=\S)\s")
_MARGIN = 256
"""Pieces between those that are kept and a cut in the text, which changes the pieces that lie close to it."""

MARK = secrets.token_hex(8)
"""Opens and closes the stand-in for a special token. Nobody can guess it, so no user's text holds one."""


class Tokenizer:
    def __init__(self, pretrained: Any, max_length: int) -> None:
        if not hasattr(pretrained, "backend_tokenizer"):
            raise InputError(f"{type(pretrained).__name__} has no fast version, which raytrain needs for its offsets.")
        self.pretrained, self.max_length = pretrained, max_length
        self._backend = tokenizers.Tokenizer.from_str(pretrained.backend_tokenizer.to_str())
        self._backend.no_padding()
        self._backend.no_truncation()
        self._templates = {False: self._template("a"), True: self._template("a", "a")}
        self._keep_special_tokens_as_text()
        self.size: int = self._backend.get_vocab_size()
        self.special_ids = np.array(sorted(pretrained.all_special_ids), dtype=np.int64)
        self.mask_id: int | None = pretrained.mask_token_id
        self.end_id: int = _first(pretrained.eos_token_id, pretrained.sep_token_id, 0)
        self.pad_id: int = _first(pretrained.pad_token_id, self.end_id)
        self.unknown_id: int = _first(pretrained.unk_token_id, self.pad_id)
        self.has_segments = "token_type_ids" in pretrained.model_input_names

    @functools.cached_property
    def fingerprint(self) -> str:
        return digest([json.loads(self._backend.to_str()), self.max_length, self.pad_id, self.end_id, self.mask_id])

    def encode(self, texts: Sequence[str]) -> list[np.ndarray]:
        """The pieces of each text, uncut and with no special tokens."""
        encodings = self._backend.encode_batch_fast(list(texts), add_special_tokens=False)
        return [np.array(encoding.ids, dtype=np.int32) for encoding in encodings]

    def first_ids(self, texts: Sequence[str], most: int, from_end: bool = False) -> list[tuple[np.ndarray, int]]:
        """The first `most` pieces of each text, or the last, and how many it has in all.

        A very long text is tokenized only near its ends, so its length is an estimate, though always over `most`.
        """
        abridged, found = [self.abridged(text, most) for text in texts], []
        for ids, (_, left_out) in zip(self.encode([text for text, _ in abridged]), abridged, strict=True):
            found.append((ids[max(len(ids) - most, 0) :] if from_end else ids[:most], len(ids) + left_out))
        return found

    def abridged(self, text: str, most: int) -> tuple[str, int]:
        """A very long text less its middle, and about how many pieces that had. `most` at each end are unchanged."""
        if len(text) <= _ORDINARY_CHARACTERS:
            return text, 0
        size = _END_CHARACTERS
        while 3 * size < len(text):
            # Pieces are found from a word's start, so the text's end is taken from one, if any is near.
            word = _LAST_WORD_BREAK.search(text, max(size, len(text) - 4 * size), len(text) - size)
            start, end = text[:size], text[word.start() if word else -size :]
            counts = [len(ids) for ids in self.encode([start, end])]
            if min(counts) >= most + _MARGIN:
                return start + end, round(sum(counts) * (len(text) / len(start + end) - 1))
            size *= 2
        return text, 0

    def ids_and_spans(self, texts: Sequence[str]) -> list[tuple[np.ndarray, np.ndarray]]:
        """As `ids`, with a row for each piece that has the characters at which it starts and ends.

        The texts may hold what `marked` returns.
        """
        marked = any(MARK in text for text in texts)
        backend, special_of = self._reader_of_marks if marked else (self._backend, {})
        found = []
        for text, encoding in zip(texts, backend.encode_batch(list(texts), add_special_tokens=False), strict=True):
            ids = np.array(encoding.ids, dtype=np.int32)
            spans = np.array(encoding.offsets, dtype=np.int32).reshape(-1, 2)
            for place in np.flatnonzero(ids >= min(special_of)) if marked else ():
                start, end = spans[place]  # some special tokens swallow the spaces after them
                ids[place], spans[place, 1] = special_of[ids[place]], start + len(text[start:end].rstrip())
            found.append((ids, spans))
        return found

    def marked(self, template: str) -> str:
        """A template whose special tokens will be tokens, while those of any text put into it stay plain text."""
        return self._specials_typed.sub(lambda found: _stand_in(self._specials[found[0]][0]), template)

    def spells_a_special_token(self, text: str) -> bool:
        return self._specials_typed.search(text) is not None

    def is_special(self, number: int) -> bool:
        return any(number == own for own, _ in self._specials.values())

    def has_unknowns(self, ids: np.ndarray) -> bool:
        """Whether some of these pieces stand for characters that the vocabulary lacks."""
        return self._lacking_id is not None and self._lacking_id in ids

    def max_content_length(self, pair: bool = False) -> int:
        """How many pieces of text fit in an example."""
        return self.max_length - sum(isinstance(part, np.ndarray) for part, _ in self._templates[pair])

    @property
    def prefix_length(self) -> int:
        return next(index for index, (part, _) in enumerate(self._templates[False]) if isinstance(part, int))

    @property
    def suffix_length(self) -> int:
        """Special tokens after the second text of a pair."""
        return next(index for index, (part, _) in enumerate(reversed(self._templates[True])) if isinstance(part, int))

    @property
    def ends_with_its_summary(self) -> bool:
        """XLNet puts its [CLS] last, and classifies by a row's last position."""
        last = self._templates[False][-1][0]
        return isinstance(last, np.ndarray) and last[0] == self.pretrained.cls_token_id

    def spelling(self, framed: bool) -> CorpusEncoding:
        """Each document is followed by the end token and, if `framed`, has its other special tokens too."""
        marked = self.add_special_tokens(np.array([-1]))["input_ids"].tolist() if framed else [-1]
        before, after = marked[: marked.index(-1)], marked[marked.index(-1) + 1 :]
        return CorpusEncoding(
            self._backend.to_str(), tuple(before), (*after, *[self.end_id] * (after[-1:] != [self.end_id]))
        )

    @functools.cached_property
    def is_ordinary(self) -> np.ndarray:
        """By id."""
        return ~np.isin(np.arange(self.size), self.special_ids)

    @functools.cached_property
    def continues_a_word(self) -> np.ndarray:
        """By id. As in BERT, a sign of punctuation is a word."""
        if isinstance(model := self._backend.model, tokenizers.models.WordPiece):
            return self._tokens_like(rf"{regex.escape(model.continuing_subword_prefix)}.+")
        return ~self._tokens_like(r"[▁ĠĊĉ].*|[!-/:-@\[-`{-~]+") & self.is_ordinary

    @functools.cached_property
    def ends_a_sentence(self) -> np.ndarray:
        """By id."""
        return self._tokens_like(r"[▁Ġ]?[.!?\u3002]+[\"')]*")

    @functools.cached_property
    def sentinels(self) -> np.ndarray:
        """T5's `<extra_id_0>` and those after it."""
        ids = (self._backend.token_to_id(f"<extra_id_{number}>") for number in itertools.count())
        return np.fromiter(itertools.takewhile(lambda found: found is not None, ids), dtype=np.int32)

    def text(self, ids: Sequence[int]) -> str:
        return str(self._backend.decode(list(ids), skip_special_tokens=True))

    def add_special_tokens(self, *texts: np.ndarray) -> Example:
        """One text or a pair, with the special tokens that the model expects around them."""
        template = self._templates[len(texts) == 2]
        parts = [texts[part] if isinstance(part, int) else part for part, _ in template]
        ids = np.concatenate(parts)
        if not len(ids):
            return self.add_special_tokens(np.array([self.unknown_id], dtype=np.int32), *texts[1:])
        example = {"input_ids": ids}
        if len(texts) == 2 and self.has_segments:
            segments = np.array([segment for _, segment in template], dtype=np.int8)
            example["token_type_ids"] = np.repeat(segments, [len(part) for part in parts])
        return example

    def frame_prompt(self, ids: np.ndarray, continued: bool) -> Example:
        """As `frame`, but what the template wrote is not doubled, and nothing closes a prompt that is `continued`."""
        around = self.add_special_tokens(np.array([-1], dtype=np.int32))["input_ids"]
        before, after = around[: self.prefix_length], around[self.prefix_length + 1 :]
        if np.array_equal(ids[: len(before)], before):
            before = before[:0]
        if continued or np.array_equal(ids[len(ids) - len(after) :], after):
            after = after[:0]
        framed = np.concatenate([before, ids, after])
        return {"input_ids": framed} if len(framed) else self.add_special_tokens(ids)

    # Users' tasks that were written for the first release call these methods by their first names.
    ids, frame, room = encode, add_special_tokens, max_content_length

    def save(self, folder: Path) -> None:
        self.pretrained.save_pretrained(folder)

    @functools.cached_property
    def _lacking_id(self) -> int | None:
        found = unknown_id_in(self._backend.to_str())
        return None if found == self.end_id else found

    @functools.cached_property
    def _specials(self) -> dict[str, tuple[int, tokenizers.AddedToken]]:
        """By their text. transformers lists only those that have a role, which many tokens of a chat do not."""
        added = self._backend.get_added_tokens_decoder()
        return {token.content: (number, token) for number, token in added.items() if token.special}

    @functools.cached_property
    def _specials_typed(self) -> re.Pattern[str]:
        return re.compile("|".join(map(re.escape, sorted(self._specials, key=len, reverse=True))) or "(?!)")

    @functools.cached_property
    def _reader_of_marks(self) -> tuple[tokenizers.Tokenizer, dict[int, int]]:
        """A copy that splits a text at the stand-ins just as it would at their special tokens, and the ids of those.

        Tokenizing the stretches between them one by one would give each the leading space of a SentencePiece text.
        """
        backend = tokenizers.Tokenizer.from_str(self._backend.to_str())
        backend.encode_special_tokens = True
        manners = ("single_word", "lstrip", "rstrip", "normalized")
        backend.add_tokens(
            [
                tokenizers.AddedToken(_stand_in(number), **{name: getattr(token, name) for name in manners})
                for number, token in self._specials.values()
            ]
        )
        added = {token.content: number for number, token in backend.get_added_tokens_decoder().items()}
        return backend, {added[_stand_in(number)]: number for number, _ in self._specials.values()}

    def _tokens_like(self, pattern: str) -> np.ndarray:
        found, matches = np.zeros(self.size, dtype=bool), regex.compile(pattern).fullmatch
        found[[number for token, number in self._backend.get_vocab().items() if matches(token)]] = True
        return found

    def _template(self, *probe: str) -> list[tuple[int | np.ndarray, int]]:
        """Each part of an example with its segment: a special token, or the number of the text that goes there."""
        encoding = self._backend.encode(probe[0], probe[1] if probe[1:] else None)
        template: list[tuple[int | np.ndarray, int]] = []
        previous = None
        for token, text, segment in zip(encoding.ids, encoding.sequence_ids, encoding.type_ids, strict=True):
            if text is None:
                template.append((np.array([token], dtype=np.int32), segment))
            elif text != previous:
                template.append((text, segment))
            previous = text
        return template

    def _keep_special_tokens_as_text(self) -> None:
        self._backend.encode_special_tokens = True
        if isinstance(self._backend.model, tokenizers.models.Unigram):
            # These vocabularies also list the special tokens as ordinary pieces, so break each after its first sign.
            signs = [f"{regex.escape(token[0])}(?={regex.escape(token[1:])})" for token in self._typed_specials()]
            if signs:
                breaker = tokenizers.pre_tokenizers.Split(tokenizers.Regex("|".join(signs)), "merged_with_previous")
                steps = [step for step in (self._backend.pre_tokenizer, breaker) if step]
                self._backend.pre_tokenizer = tokenizers.pre_tokenizers.Sequence(steps)

    def _typed_specials(self) -> list[str]:
        return sorted(token for token in self.pretrained.all_special_tokens if len(token) > 1)


def unknown_id_in(written: str) -> int | None:
    """What a tokenizer, as `tokenizers` writes it, makes of a character that it lacks. One over bytes lacks none."""
    model = json.loads(written)["model"]
    found: int | None = model["unk_id"] if "unk_id" in model else model["vocab"].get(model["unk_token"])
    return found


def _stand_in(number: int) -> str:
    return f"{MARK}x{number}x{MARK}"


def _first(*ids: int | None) -> int:
    return next(value for value in ids if value is not None)
