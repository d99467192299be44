"""The *units* of a text, at whose edges an entity can start and end, and their tokens.

Corpora come split into words and served text comes raw. Both are cut into the same words (runs of letters and digits,
and single other signs), joined by spaces and tokenized, so the model meets the same tokens either way. A unit is such a
word, or each of its tokens, which the job file calls `pieces`. Where even those are too coarse, each character is
tokenized as if it were a word.
"""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np
import regex

from raytrain.data.records import Record
from raytrain.data.tags import Span
from raytrain.data.tokenizer import Tokenizer

Units = Literal["words", "pieces", "characters"]

# Flags are matched before \X, which would count back to the start of their run for each one.
WORD = regex.compile(
    r"(?V1)[\w--[\p{Han}\p{Hiragana}\p{Katakana}_]]+"
    r"|\p{Regional_Indicator}{1,2}[\p{GCB=Extend}\p{GCB=ZWJ}\p{GCB=SpacingMark}]*"
    r"|\X(?<!\s)"
)
_CHARACTER = regex.compile(r"\s+|\S")
# Thai and Lao spell some parts of a syllable with letters that cannot stand at the edge of a word.
_INSIDE_A_SYLLABLE = regex.compile(
    r"""(?V1)
      (?<=\p{Logical_Order_Exception}) (?=\w)                                # after a vowel that is written first
    | (?<=\w) (?=[[[\p{Thai}\p{Lao}]&&\p{M}]\u0e30\u0e32\u0e33\u0eb0\u0eb2\u0eb3])  # before a mark or a later vowel
    | (?<=[\u0e31\u0e37\u0eb1\u0ebb][\u0e48-\u0e4b\u0ec8-\u0ecb]? | [\u0e40\u0e41]\w\w?\u0e47)
      (?=\w)                                                                 # after a vowel that needs a final letter
    """,
    regex.VERBOSE,
)
_SPACE = "_"
"""What stands for a space among characters, which are themselves joined by spaces."""


@dataclass(frozen=True)
class TokenizedParts:
    """Parts of a text, tokenized together. Each part has at least one token."""

    ids: np.ndarray
    owners: np.ndarray
    """The part of each token."""
    offsets: np.ndarray
    """The character of its part at which each token starts."""
    firsts: np.ndarray
    """The first token of each part."""


@dataclass(frozen=True)
class UnitText:
    """A text as tokens and units."""

    ids: np.ndarray
    firsts: np.ndarray
    """The first token of each unit."""
    spans: np.ndarray
    """A row for each unit, with its start and its end. A unit that covers no character does not end after its start."""


def split_into_units(tokenizer: Tokenizer, records: Sequence[Record], units: Units) -> list[UnitText]:
    """Tokenize each record, and find its units."""
    spans = [_characters_of(record) if units == "characters" else words_of(record) for record in records]
    parts = [[record.text[a:b] for a, b in own.tolist()] for record, own in zip(records, spans, strict=True)]
    if units == "words":
        return [
            UnitText(each.ids, each.firsts, own)
            for each, own in zip(tokenize_parts(tokenizer, parts), spans, strict=True)
        ]
    blanks = [np.array([part.isspace() for part in own], dtype=bool) for own in parts]
    shown = [[_SPACE if part.isspace() else part for part in own] for own in parts]
    return list(map(_by_token, tokenize_parts(tokenizer, shown), spans, blanks))


def unit_spans(tokenizer: Tokenizer, record: Record, units: Units) -> np.ndarray:
    """Return `UnitText.spans` alone, which for words needs no tokenizing."""
    return words_of(record) if units == "words" else split_into_units(tokenizer, [record], units)[0].spans


def words_of(record: Record) -> np.ndarray:
    """Return the spans of a record's words. A given word that is blank is one too, so that it has a first unit."""
    if record.extra is None:
        return _matches(WORD, record.text)
    found = ([match.span() for match in WORD.finditer(record.text, a, b)] or [(a, b)] for a, b in record.extra)
    return np.array(list(itertools.chain.from_iterable(found)), dtype=np.int64).reshape(-1, 2)


def tokenize_parts(tokenizer: Tokenizer, texts: Sequence[Sequence[str]]) -> list[TokenizedParts]:
    """Tokenize each text, which is given as its parts, with spaces between them."""
    found = []
    for parts, (ids, spans) in zip(
        texts, tokenizer.encode_with_offsets([" ".join(each) for each in texts]), strict=True
    ):
        starts = np.append(0, np.cumsum(np.fromiter(map(len, parts), np.int64, len(parts)) + 1))
        owners = np.searchsorted(starts[1:] - 1, spans[:, 0], side="right")
        offsets = np.maximum(spans[:, 0] - starts[owners], 0)
        # A part that gives no token still needs a place for its answer.
        tokenless = np.flatnonzero(np.bincount(owners, minlength=len(parts)) == 0)
        slots = np.searchsorted(owners, tokenless)
        ids = np.insert(ids, slots, tokenizer.unknown_id)
        owners = np.insert(owners, slots, tokenless)
        offsets = np.insert(offsets, slots, 0)
        found.append(TokenizedParts(ids, owners, offsets, np.searchsorted(owners, np.arange(len(parts)))))
    return found


def runs_of(entities: Sequence[Span], spans: np.ndarray) -> list[Span]:
    """Return each entity as the run of units that it touches. One that touches none is left out."""
    firsts = np.searchsorted(spans[:, 1], [start for start, _, _ in entities], side="right").tolist()
    afters = np.searchsorted(spans[:, 0], [end for _, end, _ in entities]).tolist()
    return [(a, b, kind) for a, b, (_, _, kind) in zip(firsts, afters, entities, strict=True) if a < b]


def inexact(entities: Sequence[Span], spans: np.ndarray) -> int:
    """Count the entities that start or end inside a unit."""
    starts, ends = set(spans[:, 0].tolist()), set(spans[:, 1].tolist())
    return sum(start not in starts or end not in ends for start, end, _ in entities)


def inside_a_syllable(text: str, spans: np.ndarray) -> np.ndarray:
    """Return, for each unit, whether the script allows no entity's edge just before it."""
    return np.isin(spans[:, 0], _matches(_INSIDE_A_SYLLABLE, text)[:, 0])


def _matches(pattern: "regex.Pattern[str]", text: str) -> np.ndarray:
    edges = itertools.chain.from_iterable(map(regex.Match.span, pattern.finditer(text)))
    return np.fromiter(edges, np.int64).reshape(-1, 2)


def _characters_of(record: Record) -> np.ndarray:
    return _matches(_CHARACTER, record.text) if record.text else words_of(record)


def _by_token(tokenized: TokenizedParts, spans: np.ndarray, blank: np.ndarray) -> UnitText:
    """Make each token a unit. A character belongs to the last token that starts at or before it."""
    kept = tokenized.owners < len(spans)  # spaces at the very end belong to no part
    owners, offsets = tokenized.owners[kept], tokenized.offsets[kept]
    offsets[tokenized.firsts] = 0
    starts = np.maximum.accumulate(spans[owners, 0] + offsets)
    ends = np.minimum(np.append(starts, np.iinfo(np.int64).max)[1:], spans[owners, 1])
    units = np.where(blank[owners, None], spans[owners, ::-1], np.column_stack([starts, ends]))
    return UnitText(tokenized.ids, np.arange(len(units)), units)
