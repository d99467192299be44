"""Which tokens of a block to hide: single ones, words, runs of words, or terms from a list."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

from raytrain.data.tokenizer import Tokenizer

Unit = Literal["token", "word", "span"]

_LONGEST_WORD = 8
_SPAN_ENDS = 0.2
"""SpanBERT's probability that a span ends after each word."""
_LONGEST_SPAN = 10
"""The most words in one of SpanBERT's spans."""


@dataclass(frozen=True)
class Masker:
    """Chooses and hides a share of a block's tokens. `term_share` of them go first to the `terms` in the block."""

    tokenizer: Tokenizer
    rate: float
    unit: Unit = "token"
    terms: Sequence[str] = ()
    term_share: float = 0

    def corrupt(self, ids: np.ndarray, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        """Return the model's input, and the positions to predict."""
        chosen, units = self.choose(ids, rng)
        return self.hide(ids, chosen, rng.random(len(ids))[units], rng), chosen

    def hide(self, ids: np.ndarray, chosen: np.ndarray, draws: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """Hide the chosen tokens. By its draw, each becomes the mask (80%) or a random token (10%), or stays."""
        others = self._ordinary_ids[rng.integers(len(self._ordinary_ids), size=len(chosen))]
        hidden = ids.copy()
        hidden[chosen] = np.where(draws < 0.8, self.tokenizer.mask_id or 0, np.where(draws < 0.9, others, ids[chosen]))
        return hidden

    def choose(self, ids: np.ndarray, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        """Return positions in rising order, and the number of each one's unit. A unit is chosen whole."""
        ordinary = self.tokenizer.is_ordinary[ids]
        budget = round_at_random(ordinary.sum() * self.rate, rng)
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
            lengths = rng.choice(_LONGEST_SPAN, words.sum(), p=_span_probabilities()) + 1
            firsts = np.cumsum(lengths)
            opens[np.flatnonzero(words)[firsts[firsts < len(lengths)]]] = True
        found = self._terms_in(ids, words | ~ordinary)
        for start, end in found:
            opens[start] = True
            opens[start + 1 : end] = False
            opens[end : end + 1] = ordinary[end : end + 1]
        units = np.cumsum(opens)[ordinary] - 1
        sizes = np.bincount(units)
        taken = np.zeros(opens.sum(), dtype=bool)
        terms = np.cumsum(opens)[[start for start, _ in found]] - 1
        used = 0
        term_budget = round_at_random(budget * self.term_share, rng)
        for offered, most in ((terms, term_budget), (np.arange(len(sizes)), budget)):
            for unit in rng.permutation(offered).tolist():
                if used >= most:
                    break
                if not taken[unit] and used + sizes[unit] <= budget:
                    taken[unit] = True
                    used += sizes[unit]
        return np.flatnonzero(ordinary)[taken[units]], units[taken[units]]

    def _terms_in(self, ids: np.ndarray, edges: np.ndarray) -> list[tuple[int, int]]:
        """Find terms from the left, each time the longest. A term starts and ends at the edge of a word."""
        if not self.terms:
            return []
        known, lengths = self._term_tokens
        tokens = ids.tolist()
        is_edge = [*edges.tolist(), True]
        found = []
        free_from = 0
        for start in np.flatnonzero(edges).tolist():
            if start < free_from:
                continue
            for length in lengths.get(tokens[start], ()):
                end = start + length
                if end <= len(tokens) and is_edge[end] and tuple(tokens[start:end]) in known:
                    found.append((start, end))
                    free_from = end
                    break
        return found

    @functools.cached_property
    def _term_tokens(self) -> tuple[set[tuple[int, ...]], dict[int, list[int]]]:
        """The tokens of every term, and for each first token the lengths of its terms, longest first."""
        cases = {form for term in self.terms for form in (term, term.lower(), term[:1].upper() + term[1:])}
        encoded = self.tokenizer.encode([space + form for form in cases for space in ("", " ")])
        known = {tuple(ids.tolist()) for ids in encoded if len(ids) and self.tokenizer.is_ordinary[ids].all()}
        lengths: dict[int, set[int]] = {}
        for term in known:
            lengths.setdefault(term[0], set()).add(len(term))
        return known, {first: sorted(own, reverse=True) for first, own in lengths.items()}

    @functools.cached_property
    def _ordinary_ids(self) -> np.ndarray:
        return np.flatnonzero(self.tokenizer.is_ordinary)


def round_at_random(value: float, rng: np.random.Generator) -> int:
    """Round up with the probability of the fraction, so that short blocks get their share too."""
    return int(value + rng.random())


def _span_probabilities() -> np.ndarray:
    weights = (1 - _SPAN_ENDS) ** np.arange(_LONGEST_SPAN)
    return np.asarray(weights / weights.sum())
