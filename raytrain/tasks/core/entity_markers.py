"""A text with the mentions of two arguments marked, cut down to what is near them if it is too long."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from raytrain.data.tokenizer import Tokenizer
from raytrain.tasks.core.units import pieces_of

HEAD, TAIL = 1, 2

_PIECES_OF_A_TYPE = 4
_ROOM_FOR_A_MENTION = 32
"""In a text that is cut, one mention is marked for so many pieces, so that each keeps some context."""


class Marks(NamedTuple):
    opening: np.ndarray
    closing: np.ndarray

    @classmethod
    def of(cls, tokenizer: Tokenizer, sign: str, kind: str) -> "Marks":
        """`@ type : mention @`, after the typed markers of Zhou and Chen (2022), which need no new tokens."""
        found = pieces_of(tokenizer, [["a", sign, kind.lower(), ":"]])[0]  # no mark is spelt as a text's first word
        _, mark, name, colon = np.split(found.ids, found.firsts[1:])
        return cls(np.concatenate([mark, name[:_PIECES_OF_A_TYPE], colon]), mark)

    @property
    def length(self) -> int:
        return len(self.opening) + len(self.closing)


class Marked(NamedTuple):
    ids: np.ndarray
    sides: np.ndarray
    """For each piece, the bits `HEAD` and `TAIL`, if it is in a mention of that argument or is one of its marks."""
    is_cut: bool


@dataclass(frozen=True)
class Markable:
    ids: np.ndarray
    mentions: np.ndarray
    """A row for each, with its first piece and the one after its last."""

    @classmethod
    def of(cls, tokenizer: Tokenizer, text: str, spans: np.ndarray) -> "Markable":
        """The text is tokenized once, as if a space stood at each edge of a mention."""
        cuts = np.unique([0, len(text), *spans.flatten()]).tolist()
        parts = {start: part for start, end in pairwise(cuts) if (part := text[start:end].strip())}
        pieces = pieces_of(tokenizer, [list(parts.values())])[0]
        return cls(pieces.ids, np.append(pieces.firsts, len(pieces.ids))[np.searchsorted(list(parts), spans)])

    def marked(self, arguments: Sequence[Sequence[int]], marks: Sequence[Marks], room: int) -> Marked:
        """Each of the two arguments is the numbers of its mentions."""
        spans = [self.mentions[list(numbers)] for numbers in arguments]

        def room_for_text() -> int:
            return room - sum(len(own) * mark.length for own, mark in zip(spans, marks, strict=True))

        ids, is_cut = self.ids, len(self.ids) > room_for_text()
        if is_cut:
            spans = _closest(spans[0], spans[1], room // _ROOM_FOR_A_MENTION)
            kept = _near(np.unique(np.concatenate(spans)), len(ids), max(room_for_text(), 0))
            ids, spans = ids[kept], [np.searchsorted(kept, own) for own in spans]
        # At one place, marks close before others open, and the marks of an inner mention go inside an outer one's.
        inserts = []
        for side, (own, mark) in enumerate(zip(spans, marks, strict=True)):
            for start, end in own.tolist():
                inserts += [((start, 1, -end, side), mark.opening), ((end, 0, -start, -side), mark.closing)]
        parts, sides, done, depths = [], [], 0, [0, 0]
        for (place, opens, _, side), pieces in sorted(inserts, key=lambda insert: insert[0]):
            before = HEAD * (depths[0] > 0) | TAIL * (depths[1] > 0)
            depths[abs(side)] += 1 if opens else -1
            parts += [ids[done:place], pieces]
            sides += [before, before | (HEAD, TAIL)[abs(side)]]
            done = place
        parts.append(ids[done:])
        within = np.repeat(np.array([*sides, 0], dtype=np.int8), [len(part) for part in parts])
        return Marked(np.concatenate(parts)[:room], within[:room], is_cut)


def gaps(firsts: np.ndarray, seconds: np.ndarray) -> np.ndarray:
    """What lies between each span of the first kind and each of the second."""
    return np.asarray(np.maximum(firsts[:, :1] - seconds[:, 1], seconds[:, 0] - firsts[:, 1:]).clip(min=0))


def _closest(heads: np.ndarray, tails: np.ndarray, most: int) -> list[np.ndarray]:
    """The closest head and tail, and then those nearest to one of the other side, until there are `most`."""
    between = gaps(heads, tails)
    head, tail = np.unravel_index(between.argmin(), between.shape)
    distances = np.concatenate([between.min(axis=1), between.min(axis=0)])
    distances[[head, len(heads) + tail]] = -1
    taken = np.argsort(distances, kind="stable")[: max(most, 2)]
    return [heads[taken[taken < len(heads)]], tails[taken[taken >= len(heads)] - len(heads)]]


def _near(edges: np.ndarray, length: int, count: int) -> np.ndarray:
    """In order, the `count` positions that are nearest to one of these sorted edges."""
    around = np.unique((edges[:, None] + np.arange(-count, count)).clip(0, length - 1))
    distances = np.abs(around[:, None] + 0.5 - edges).min(axis=1)
    return np.sort(around[np.argsort(distances, kind="stable")[:count]])
