"""A Hugging Face tokenizer as tasks use it: text becomes plain tokens first, and special tokens are added after."""

import functools
import itertools
import json
import re
import secrets
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import regex
import tokenizers

from raytrain.data.records import CorpusEncoding, Example
from raytrain.errors import InputError
from raytrain.storage.location import digest

_TEXTS_PER_CALL = 10_000
"""A server's small requests wait for the tokenizer's threads until a call has ended."""
_LONG_TEXT_CHARACTERS = 50_000
_END_CHARACTERS = 10_000
_LAST_WORD_BREAK = regex.compile(r"(?r)(?<=\S)\s")
_MARGIN = 256
"""A cut in a text changes the tokens near it, so this many must lie between the cut and the tokens that are kept."""

PLACEHOLDER_MARK = secrets.token_hex(8)
"""This opens and closes the placeholder for a special token. Nobody can guess it, so no user's text holds one."""
PLACEHOLDER = re.compile(rf"{PLACEHOLDER_MARK}x\d+x{PLACEHOLDER_MARK}")


class _Slot(NamedTuple):
    """One element of the template for an example: a special token, or the place where a text goes."""

    token: int
    text_index: int | None
    """This is 0 or 1 for the first or the second text, and None for a special token."""
    segment: int


class Tokenizer:
    """Wraps a fast tokenizer, and never pads or truncates by itself.

    A task calls `encode`, cuts the ids to `max_content_length`, and passes them to `add_special_tokens`. A special
    token that is typed in a user's text, such as `[SEP]`, is always read as plain text.
    """

    def __init__(self, pretrained: Any, max_length: int) -> None:
        if not hasattr(pretrained, "backend_tokenizer"):
            raise InputError(f"{type(pretrained).__name__} has no fast version, which raytrain needs for its offsets.")
        self.pretrained = pretrained
        self.max_length = max_length
        self._backend = tokenizers.Tokenizer.from_str(pretrained.backend_tokenizer.to_str())
        self._backend.no_padding()
        self._backend.no_truncation()
        self._single_template = self._find_template(pair=False)
        self._pair_template = self._find_template(pair=True)
        self._keep_special_tokens_as_text()
        self.size: int = self._backend.get_vocab_size()
        self.special_ids = np.array(sorted(pretrained.all_special_ids), dtype=np.int64)
        self.mask_id: int | None = pretrained.mask_token_id
        self.end_id: int = _first_not_none(pretrained.eos_token_id, pretrained.sep_token_id, 0)
        self.pad_id: int = _first_not_none(pretrained.pad_token_id, self.end_id)
        self.unknown_id: int = _first_not_none(pretrained.unk_token_id, self.pad_id)
        self.has_segments = "token_type_ids" in pretrained.model_input_names

    @functools.cached_property
    def fingerprint(self) -> str:
        return digest([json.loads(self._backend.to_str()), self.max_length, self.pad_id, self.end_id, self.mask_id])

    def encode(self, texts: Sequence[str]) -> list[np.ndarray]:
        """Return the token ids of each text, uncut and with no special tokens."""
        encoded = []
        for start in range(0, len(texts), _TEXTS_PER_CALL):
            batch = list(texts[start : start + _TEXTS_PER_CALL])
            encodings = self._backend.encode_batch_fast(batch, add_special_tokens=False)
            encoded += [np.array(encoding.ids, dtype=np.int32) for encoding in encodings]
        return encoded

    def encode_examples(self, texts: Sequence[str]) -> list[Example]:
        """Return each text alone as the model reads it: cut to fit, and with its special tokens."""
        return [self.add_special_tokens(ids) for ids, _ in self.encode_truncated(texts, self.max_content_length())]

    def encode_truncated(self, texts: Sequence[str], most: int, from_end: bool = False) -> list[tuple[np.ndarray, int]]:
        """Return the first `most` tokens of each text, or the last, and how many tokens it has in all.

        A very long text is tokenized only near its ends, so its length is an estimate, though always over `most`.
        """
        abridged = [self.drop_middle(text, most) for text in texts]
        truncated = []
        for ids, (_, left_out) in zip(self.encode([text for text, _ in abridged]), abridged, strict=True):
            kept = ids[max(len(ids) - most, 0) :] if from_end else ids[:most]
            truncated.append((kept, len(ids) + left_out))
        return truncated

    def drop_middle(self, text: str, most: int) -> tuple[str, int]:
        """Return a very long text without its middle, and about how many tokens that drops.

        At least `most` tokens at each end are unchanged. A text of ordinary length is returned whole.
        """
        if len(text) <= _LONG_TEXT_CHARACTERS:
            return text, 0
        size = _END_CHARACTERS
        while 3 * size < len(text):
            # A word's tokens are found from its start, so the text's end is taken from one, if any is near.
            word = _LAST_WORD_BREAK.search(text, max(size, len(text) - 4 * size), len(text) - size)
            start = text[:size]
            end = text[word.start() :] if word else text[-size:]
            counts = [len(ids) for ids in self.encode([start, end])]
            if min(counts) >= most + _MARGIN:
                return start + end, round(sum(counts) * (len(text) / len(start + end) - 1))
            size *= 2
        return text, 0

    def encode_with_offsets(self, texts: Sequence[str]) -> list[tuple[np.ndarray, np.ndarray]]:
        """Return each text's token ids, and an array of the character offsets at which each token starts and ends.

        The texts may hold placeholders for special tokens, which become those tokens.
        """
        has_placeholders = any(PLACEHOLDER_MARK in text for text in texts)
        backend, special_ids = self._placeholder_backend if has_placeholders else (self._backend, {})
        encoded = []
        for text, encoding in zip(texts, backend.encode_batch(list(texts), add_special_tokens=False), strict=True):
            ids = np.array(encoding.ids, dtype=np.int32)
            # A generator lets other threads run. `np.array` would hold a server up for a long text's million offsets.
            spans = np.fromiter((edge for span in encoding.offsets for edge in span), np.int32).reshape(-1, 2)
            if has_placeholders:
                for position in np.flatnonzero(ids >= min(special_ids)):
                    ids[position] = special_ids[ids[position]]
                    start, end = spans[position]  # some special tokens swallow the spaces after them
                    spans[position, 1] = start + len(text[start:end].rstrip())
            encoded.append((ids, spans))
        return encoded

    def marked(self, template: str) -> str:
        """Replace a template's special tokens by placeholders, so that they become tokens and a user's do not."""

        def replace(match: re.Match[str]) -> str:
            token_id, _ = self._special_tokens[match[0]]
            return _placeholder(token_id)

        return self._special_token_pattern.sub(replace, template)

    def contains_special_token(self, text: str) -> bool:
        return self._special_token_pattern.search(text) is not None

    def is_special(self, number: int) -> bool:
        return any(number == special_id for special_id, _ in self._special_tokens.values())

    def has_unknowns(self, ids: np.ndarray) -> bool:
        """Return whether some of these tokens stand for characters that the vocabulary lacks."""
        return self._true_unknown_id is not None and self._true_unknown_id in ids

    def max_content_length(self, pair: bool = False) -> int:
        """Return how many tokens of text fit in an example beside its special tokens."""
        template = self._pair_template if pair else self._single_template
        return self.max_length - sum(slot.text_index is None for slot in template)

    @property
    def prefix_length(self) -> int:
        """The number of special tokens before a single text."""
        return next(index for index, slot in enumerate(self._single_template) if slot.text_index is not None)

    @property
    def suffix_length(self) -> int:
        """The number of special tokens after the second text of a pair."""
        return next(index for index, slot in enumerate(reversed(self._pair_template)) if slot.text_index is not None)

    @property
    def puts_cls_last(self) -> bool:
        """Whether [CLS] comes last, as in XLNet, which classifies by an example's last position."""
        last = self._single_template[-1]
        return last.text_index is None and last.token == self.pretrained.cls_token_id

    def spelling(self, framed: bool) -> CorpusEncoding:
        """Return how to tokenize a corpus. Each document gets the end token and, if `framed`, all special tokens."""
        ids = self.add_special_tokens(np.array([-1]))["input_ids"].tolist() if framed else [-1]
        before = ids[: ids.index(-1)]
        after = ids[ids.index(-1) + 1 :]
        if not after or after[-1] != self.end_id:
            after.append(self.end_id)
        return CorpusEncoding(self._backend.to_str(), tuple(before), tuple(after))

    @functools.cached_property
    def is_ordinary(self) -> np.ndarray:
        """A mask over token ids, which is true for those that are not special."""
        return ~np.isin(np.arange(self.size), self.special_ids)

    @functools.cached_property
    def continues_a_word(self) -> np.ndarray:
        """A mask over token ids, which is true for those that do not start a word. As in BERT, punctuation does."""
        model = self._backend.model
        if isinstance(model, tokenizers.models.WordPiece):
            return self._mask_of_tokens(rf"{regex.escape(model.continuing_subword_prefix)}.+")
        return ~self._mask_of_tokens(r"[▁ĠĊĉ].*|[!-/:-@\[-`{-~]+") & self.is_ordinary

    @functools.cached_property
    def ends_a_sentence(self) -> np.ndarray:
        """A mask over token ids, which is true for full stops, question marks and exclamation marks."""
        return self._mask_of_tokens(r"[▁Ġ]?[.!?\u3002]+[\"')]*")

    @functools.cached_property
    def sentinels(self) -> np.ndarray:
        """The ids of T5's `<extra_id_0>` and of those after it."""
        ids = (self._backend.token_to_id(f"<extra_id_{number}>") for number in itertools.count())
        return np.fromiter(itertools.takewhile(lambda found: found is not None, ids), dtype=np.int32)

    def text(self, ids: Sequence[int]) -> str:
        """Decode token ids, leaving out the special ones."""
        return str(self._backend.decode(list(ids), skip_special_tokens=True))

    def add_special_tokens(self, *texts: np.ndarray) -> Example:
        """Return the example for the ids of one text or a pair, with the special tokens that the model expects."""
        is_pair = len(texts) == 2
        template = self._pair_template if is_pair else self._single_template
        arrays = [
            np.array([slot.token], dtype=np.int32) if slot.text_index is None else texts[slot.text_index]
            for slot in template
        ]
        ids = np.concatenate(arrays)
        if not len(ids):  # a model cannot read an empty example
            return self.add_special_tokens(np.array([self.unknown_id], dtype=np.int32), *texts[1:])
        example = {"input_ids": ids}
        if is_pair and self.has_segments:
            segments = np.array([slot.segment for slot in template], dtype=np.int8)
            example["token_type_ids"] = np.repeat(segments, [len(array) for array in arrays])
        return example

    def add_prompt_special_tokens(self, ids: np.ndarray, continued: bool) -> Example:
        """Add the special tokens that a prompt does not have yet. A prompt that is `continued` gets none at its end."""
        around = self.add_special_tokens(np.array([-1], dtype=np.int32))["input_ids"]
        before = around[: self.prefix_length]
        after = around[self.prefix_length + 1 :]
        if np.array_equal(ids[: len(before)], before):
            before = before[:0]
        if continued or np.array_equal(ids[len(ids) - len(after) :], after):
            after = after[:0]
        framed = np.concatenate([before, ids, after])
        return {"input_ids": framed} if len(framed) else self.add_special_tokens(ids)

    # Users' tasks that were written for the first release call these methods by their first names.
    ids = encode
    frame = add_special_tokens
    room = max_content_length

    def save(self, folder: Path) -> None:
        self.pretrained.save_pretrained(folder)

    @functools.cached_property
    def _true_unknown_id(self) -> int | None:
        """The id that stands for missing characters, unless it is also the end token."""
        found = unknown_id_in(self._backend.to_str())
        return None if found == self.end_id else found

    @functools.cached_property
    def _special_tokens(self) -> dict[str, tuple[int, tokenizers.AddedToken]]:
        """Each special token with its id, by its text.

        transformers lists only those that have a role, which many tokens of a chat do not.
        """
        added = self._backend.get_added_tokens_decoder()
        return {token.content: (number, token) for number, token in added.items() if token.special}

    @functools.cached_property
    def _special_token_pattern(self) -> re.Pattern[str]:
        return re.compile("|".join(map(re.escape, sorted(self._special_tokens, key=len, reverse=True))) or "(?!)")

    @functools.cached_property
    def _placeholder_backend(self) -> tuple[tokenizers.Tokenizer, dict[int, int]]:
        """A backend that splits at placeholders as at their special tokens, and a map from their ids to those tokens'.

        Tokenizing the stretches between them one by one would give each the leading space of a SentencePiece text.
        """
        backend = tokenizers.Tokenizer.from_str(self._backend.to_str())
        backend.encode_special_tokens = True
        settings = ("single_word", "lstrip", "rstrip", "normalized")
        backend.add_tokens(
            [
                tokenizers.AddedToken(_placeholder(number), **{name: getattr(token, name) for name in settings})
                for number, token in self._special_tokens.values()
            ]
        )
        added = {token.content: number for number, token in backend.get_added_tokens_decoder().items()}
        return backend, {added[_placeholder(number)]: number for number, _ in self._special_tokens.values()}

    def _mask_of_tokens(self, pattern: str) -> np.ndarray:
        matches = regex.compile(pattern).fullmatch
        mask = np.zeros(self.size, dtype=bool)
        mask[[token_id for token, token_id in self._backend.get_vocab().items() if matches(token)]] = True
        return mask

    def _find_template(self, pair: bool) -> list[_Slot]:
        """Learn where the special tokens go, by encoding a trivial text or pair."""
        encoding = self._backend.encode("a", "a" if pair else None)
        template = []
        previous = None
        for token, text_index, segment in zip(encoding.ids, encoding.sequence_ids, encoding.type_ids, strict=True):
            if text_index is None or text_index != previous:
                template.append(_Slot(token, text_index, segment))
            previous = text_index
        return template

    def _keep_special_tokens_as_text(self) -> None:
        self._backend.encode_special_tokens = True
        if isinstance(self._backend.model, tokenizers.models.Unigram):
            # These vocabularies also list the special tokens as ordinary tokens, so split each after one character.
            patterns = [
                f"{regex.escape(token[0])}(?={regex.escape(token[1:])})" for token in self._multi_character_specials()
            ]
            if patterns:
                splitter = tokenizers.pre_tokenizers.Split(tokenizers.Regex("|".join(patterns)), "merged_with_previous")
                steps = [step for step in (self._backend.pre_tokenizer, splitter) if step]
                self._backend.pre_tokenizer = tokenizers.pre_tokenizers.Sequence(steps)

    def _multi_character_specials(self) -> list[str]:
        return sorted(token for token in self.pretrained.all_special_tokens if len(token) > 1)


def unknown_id_in(serialized: str) -> int | None:
    """Return the id that a tokenizer's JSON gives to a character that it lacks. A byte-level one lacks none."""
    model = json.loads(serialized)["model"]
    found: int | None = model["unk_id"] if "unk_id" in model else model["vocab"].get(model["unk_token"])
    return found


def _placeholder(number: int) -> str:
    return f"{PLACEHOLDER_MARK}x{number}x{PLACEHOLDER_MARK}"


def _first_not_none(*ids: int | None) -> int:
    return next(value for value in ids if value is not None)
