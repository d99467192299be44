"""A text with the mentions of two arguments marked, cut down to what is near them if it is too long."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from raytrain.data.tokenizer import Tokenizer
from raytrain.tasks.core.units import tokenize_parts

HEAD = 1
TAIL = 2

_TOKENS_OF_A_TYPE = 4
_ROOM_FOR_A_MENTION = 32
"""In a text that is cut, one mention is marked for so many tokens, so that each keeps some context."""


class Marks(NamedTuple):
    """The tokens that go before and after a mention."""

    opening: np.ndarray
    closing: np.ndarray

    @classmethod
    def of(cls, tokenizer: Tokenizer, sign: str, kind: str) -> "Marks":
        """Return `@ type : mention @`, the typed markers of Zhou and Chen (2022), which need no new tokens."""
        # The "a" keeps the mark from being spelt as a text's first word.
        found = tokenize_parts(tokenizer, [["a", sign, kind.lower(), ":"]])[0]
        _, mark, name, colon = np.split(found.ids, found.firsts[1:])
        return cls(np.concatenate([mark, name[:_TOKENS_OF_A_TYPE], colon]), mark)

    @property
    def length(self) -> int:
        return len(self.opening) + len(self.closing)


class Marked(NamedTuple):
    """The tokens of a text in which one pair of arguments is marked."""

    ids: np.ndarray
    sides: np.ndarray
    """For each token, the bits `HEAD` and `TAIL`, if it is in a mention of that argument or is one of its marks."""
    is_cut: bool


@dataclass(frozen=True)
class Markable:
    """A tokenized text with the places of all its mentions."""

    ids: np.ndarray
    mentions: np.ndarray
    """A row for each mention, with its first token and the one after its last."""

    @classmethod
    def of(cls, tokenizer: Tokenizer, text: str, spans: np.ndarray) -> "Markable":
        """Tokenize the text once, as if a space stood at each edge of a mention."""
        cuts = np.unique([0, len(text), *spans.flatten()]).tolist()
        parts = {start: text[start:end].strip() for start, end in pairwise(cuts) if text[start:end].strip()}
        tokens = tokenize_parts(tokenizer, [list(parts.values())])[0]
        return cls(tokens.ids, np.append(tokens.firsts, len(tokens.ids))[np.searchsorted(list(parts), spans)])

    def marked(self, arguments: Sequence[Sequence[int]], marks: Sequence[Marks], room: int) -> Marked:
        """Mark two arguments, each given as the numbers of its mentions, in at most `room` tokens."""
        spans = [self.mentions[list(numbers)] for numbers in arguments]

        def room_for_text() -> int:
            return room - sum(len(own) * mark.length for own, mark in zip(spans, marks, strict=True))

        ids = self.ids
        is_cut = len(ids) > room_for_text()
        if is_cut:
            spans = _closest(spans[0], spans[1], room // _ROOM_FOR_A_MENTION)
            kept = _near(np.unique(np.concatenate(spans)), len(ids), max(room_for_text(), 0))
            ids = ids[kept]
            spans = [np.searchsorted(kept, own) for own in spans]
        # At one place, marks close before others open, and the marks of an inner mention go inside an outer one's.
        inserts = []
        for side, (own, mark) in enumerate(zip(spans, marks, strict=True)):
            for start, end in own.tolist():
                inserts += [((start, 1, -end, side), mark.opening), ((end, 0, -start, -side), mark.closing)]
        parts = []
        sides = []
        done = 0
        depths = [0, 0]  # how many mentions of the head and of the tail are open
        for (place, opens, _, side), tokens in sorted(inserts, key=lambda insert: insert[0]):
            before = sum(bit for bit, depth in zip((HEAD, TAIL), depths, strict=True) if depth > 0)
            depths[abs(side)] += 1 if opens else -1
            parts += [ids[done:place], tokens]
            sides += [before, before | (HEAD, TAIL)[abs(side)]]
            done = place
        parts.append(ids[done:])
        within = np.repeat(np.array([*sides, 0], dtype=np.int8), [len(part) for part in parts])
        return Marked(np.concatenate(parts)[:room], within[:room], is_cut)


def gaps(firsts: np.ndarray, seconds: np.ndarray) -> np.ndarray:
    """Return the distance between each span of the first kind and each of the second."""
    return np.asarray(np.maximum(firsts[:, :1] - seconds[:, 1], seconds[:, 0] - firsts[:, 1:]).clip(min=0))


def _closest(heads: np.ndarray, tails: np.ndarray, most: int) -> list[np.ndarray]:
    """Keep the closest head and tail, then those nearest to one of the other side, until there are `most`."""
    between = gaps(heads, tails)
    head, tail = np.unravel_index(between.argmin(), between.shape)
    distances = np.concatenate([between.min(axis=1), between.min(axis=0)])
    distances[[head, len(heads) + tail]] = -1
    taken = np.argsort(distances, kind="stable")[: max(most, 2)]
    return [heads[taken[taken < len(heads)]], tails[taken[taken >= len(heads)] - len(heads)]]


def _near(edges: np.ndarray, length: int, count: int) -> np.ndarray:
    """Return, in order, the `count` positions that are nearest to one of these sorted edges."""
    around = np.unique((edges[:, None] + np.arange(-count, count)).clip(0, length - 1))
    distances = np.abs(around[:, None] + 0.5 - edges).min(axis=1)
    return np.sort(around[np.argsort(distances, kind="stable")[:count]])
