"""Which tokens of a block to hide: single ones, words, runs of words, or terms from a list."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

from raytrain.data.tokenizer import Tokenizer

Unit = Literal["token", "word", "span"]

_LONGEST_WORD = 8
_SPAN_ENDS, _LONGEST_SPAN = 0.2, 10
"""SpanBERT's chance that a span ends after each word, and its most words."""


@dataclass(frozen=True)
class Masker:
    tokenizer: Tokenizer
    rate: float
    unit: Unit = "token"
    terms: Sequence[str] = ()
    term_share: float = 0

    def corrupt(self, ids: np.ndarray, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        """The model's input, and the positions to predict."""
        chosen, units = self.choose(ids, rng)
        return self.hide(ids, chosen, rng.random(len(ids))[units], rng), chosen

    def hide(self, ids: np.ndarray, chosen: np.ndarray, draws: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """By its draw, 80% of what is chosen becomes the mask, 10% a random token, and 10% stays."""
        others = self._ordinary_ids[rng.integers(len(self._ordinary_ids), size=len(chosen))]
        hidden = ids.copy()
        hidden[chosen] = np.where(draws < 0.8, self.tokenizer.mask_id or 0, np.where(draws < 0.9, others, ids[chosen]))
        return hidden

    def choose(self, ids: np.ndarray, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        """Positions in rising order, and the number of each one's unit. A unit is chosen whole or not at all."""
        ordinary = self.tokenizer.is_ordinary[ids]
        budget = rounded(ordinary.sum() * self.rate, rng)
        if self.unit == "token" and not self.terms:
            chosen = np.sort(rng.permutation(np.flatnonzero(ordinary))[:budget])
            return chosen, chosen
        after_special = ~np.append(False, ordinary)[:-1]
        words = ordinary & (after_special | ~self.tokenizer.continues_a_word[ids])
        # Where a script has no spaces, a whole block could be one word.
        last_start = np.maximum.accumulate(np.where(words, np.arange(len(ids)), 0))
        words |= ordinary & ((np.arange(len(ids)) - last_start) % _LONGEST_WORD == 0)
        opens = ordinary.copy() if self.unit == "token" else words.copy()
        if self.unit == "span":
            opens[:] = ordinary & after_special
            lengths = rng.choice(_LONGEST_SPAN, words.sum(), p=_span_chances()) + 1
            firsts = np.cumsum(lengths)
            opens[np.flatnonzero(words)[firsts[firsts < len(lengths)]]] = True
        found = self._terms_in(ids, words | ~ordinary)
        for start, end in found:
            opens[start], opens[start + 1 : end], opens[end : end + 1] = True, False, ordinary[end : end + 1]
        units = np.cumsum(opens)[ordinary] - 1
        sizes, taken = np.bincount(units), np.zeros(opens.sum(), dtype=bool)
        terms = np.cumsum(opens)[[start for start, _ in found]] - 1
        used = 0
        for offered, most in ((terms, rounded(budget * self.term_share, rng)), (np.arange(len(sizes)), budget)):
            for unit in rng.permutation(offered).tolist():
                if used >= most:
                    break
                if not taken[unit] and used + sizes[unit] <= budget:
                    taken[unit], used = True, used + sizes[unit]
        return np.flatnonzero(ordinary)[taken[units]], units[taken[units]]

    def _terms_in(self, ids: np.ndarray, edges: np.ndarray) -> list[tuple[int, int]]:
        """From the left, each time the longest. A term starts and ends at the edge of a word."""
        found: list[tuple[int, int]] = []
        tokens, is_edge = ids.tolist(), [*edges.tolist(), True]
        for start in np.flatnonzero(edges).tolist() if self.terms else ():
            if not found or start >= found[-1][1]:
                known, lengths = self._spelled
                ends = (start + length for length in lengths.get(tokens[start], ()) if start + length <= len(tokens))
                if end := next((end for end in ends if is_edge[end] and tuple(tokens[start:end]) in known), None):
                    found.append((start, end))
        return found

    @functools.cached_property
    def _spelled(self) -> tuple[set[tuple[int, ...]], dict[int, list[int]]]:
        """The terms' tokens and, by first token, their lengths from the longest."""
        cases = {form for term in self.terms for form in (term, term.lower(), term[:1].upper() + term[1:])}
        pieces = self.tokenizer.encode([space + form for form in cases for space in ("", " ")])
        known = {tuple(ids.tolist()) for ids in pieces if len(ids) and self.tokenizer.is_ordinary[ids].all()}
        lengths: dict[int, set[int]] = {}
        for term in known:
            lengths.setdefault(term[0], set()).add(len(term))
        return known, {first: sorted(own, reverse=True) for first, own in lengths.items()}

    @functools.cached_property
    def _ordinary_ids(self) -> np.ndarray:
        return np.flatnonzero(self.tokenizer.is_ordinary)


def rounded(value: float, rng: np.random.Generator) -> int:
    """Up as often as it should be, so that short blocks get their share too."""
    return int(value + rng.random())


def _span_chances() -> np.ndarray:
    chances = (1 - _SPAN_ENDS) ** np.arange(_LONGEST_SPAN)
    return np.asarray(chances / chances.sum())
