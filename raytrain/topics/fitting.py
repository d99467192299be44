"""LDA and HDP by Gibbs sampling, on one thread so that a seed gives the same topics every time."""

import warnings
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy import sparse

from raytrain.data.keywords import Keywords
from raytrain.errors import InputError

_MOST_WORDS = 20_000
_FEWEST_DOCUMENTS = 3
_LARGEST_SHARE = 0.5
_WORDS_BETWEEN_CHECKS = 1_000_000
_DOCUMENTS_AT_A_TIME = 1000
_SMALLEST_TOPIC = 0.01
"""HDP opens many topics for a few words each. Those with less than this share of the words are left out."""


@dataclass(frozen=True)
class BagsOfWords:
    """Documents as the stems that are neither too rare nor too common. Each stem is shown as its commonest word."""

    words: list[str]
    documents: list[list[int]]

    @classmethod
    def of(
        cls, texts: Sequence[str], language: str, stop_words: Sequence[str], progress: Callable[[], None]
    ) -> "BagsOfWords":
        keywords = Keywords(language)
        unwanted = {stem for word in stop_words for stem in keywords.stems(keywords.words(word))}
        forms: dict[str, Counter[str]] = defaultdict(Counter)
        numbers: dict[str, int] = {}
        stemmed = []
        for text in texts:
            progress()
            words = [word for word in keywords.words(text) if word.isalpha() and not (word.isascii() and len(word) < 2)]
            stems = keywords.stems(words)
            for stem, word in zip(stems, words, strict=True):
                forms[stem][word] += 1
            stemmed.append([numbers.setdefault(stem, len(numbers)) for stem in stems if stem not in unwanted])
        spread = Counter(stem for own in stemmed for stem in dict.fromkeys(own))
        usable = [
            stem for stem, count in spread.most_common() if _FEWEST_DOCUMENTS <= count <= _LARGEST_SHARE * len(texts)
        ]
        kept = {stem: number for number, stem in enumerate(usable[:_MOST_WORDS])}
        names = list(numbers)
        shown = [forms[names[stem]].most_common(1)[0][0] for stem in kept]
        return cls(shown, [[kept[stem] for stem in own if stem in kept] for own in stemmed])

    def counts(self) -> Any:
        """Return a sparse matrix of how often each document has each word."""
        rows = np.repeat(np.arange(len(self.documents)), [len(each) for each in self.documents])
        columns = [word for each in self.documents for word in each]
        return sparse.csr_array((np.ones(len(rows)), (rows, columns)), (len(self.documents), len(self.words)))


@dataclass(frozen=True)
class Topics:
    """A fitted topic model, with its largest topic first."""

    word_shares: np.ndarray
    """For each topic, the probability of each word."""
    document_shares: np.ndarray
    """For each document, the share of each topic. A document that has none of the words has only zeros."""


def import_tomotopy() -> Any:
    try:
        import tomotopy
    except ImportError:
        raise InputError("The topics stage needs tomotopy. Install it with: pip install 'raytrain[topics]'") from None
    return tomotopy


def fit(bags: BagsOfWords, count: int | None, iterations: int, seed: int, progress: Callable[[int], None]) -> Topics:
    """Fit LDA with this many topics or, with no count, HDP, which infers one."""
    tomotopy = import_tomotopy()
    if count:
        model = tomotopy.LDAModel(k=count, alpha=0.1, eta=0.01, seed=seed)
    else:
        model = tomotopy.HDPModel(initial_k=20, alpha=0.1, eta=0.1, gamma=1, seed=seed)
    filled = [number for number, words in enumerate(bags.documents) if words]
    for number in filled:
        model.add_doc(list(map(str, bags.documents[number])))
    at_a_time = max(_WORDS_BETWEEN_CHECKS // sum(map(len, bags.documents)), 1)
    with warnings.catch_warnings(action="ignore"):
        for done in range(0, iterations, at_a_time):
            progress(done)
            model.train(min(at_a_time, iterations - done), workers=1)
    sizes = np.array(model.get_count_by_topics(), dtype=float)
    order = np.argsort(-sizes, kind="stable")
    if not count:
        sizes *= [model.is_live_topic(topic) for topic in range(model.k)]
        order = np.array([topic for topic in order if sizes[topic] >= min(_SMALLEST_TOPIC * sizes.sum(), sizes.max())])
    word_shares = np.zeros((len(order), len(bags.words)))
    word_shares[:, list(map(int, model.used_vocabs))] = [model.get_topic_word_dist(int(topic)) for topic in order]
    if not count:
        return Topics(word_shares, _shares_of(bags.counts(), word_shares))
    document_shares = np.zeros((len(bags.documents), len(order)), dtype=np.float32)
    document_shares[filled] = [np.asarray(document.get_topic_dist())[order] for document in model.docs]
    return Topics(word_shares, document_shares)


def _shares_of(counts: Any, word_shares: np.ndarray) -> np.ndarray:
    """Share each document among these topics by expectation maximisation. The sampler's shares cover small ones too."""
    shares = np.full((counts.shape[0], len(word_shares)), 1 / len(word_shares))
    for start in range(0, len(shares), _DOCUMENTS_AT_A_TIME):
        own, block = shares[start : start + _DOCUMENTS_AT_A_TIME], counts[start : start + _DOCUMENTS_AT_A_TIME].tocoo()
        for _ in range(20):
            likelihoods = (own[block.row] * word_shares.T[block.col]).sum(axis=1)
            own *= sparse.csr_array((block.data / likelihoods, (block.row, block.col)), block.shape) @ word_shares.T
            own /= own.sum(axis=1, keepdims=True).clip(min=1e-30)
    return shares.astype(np.float32)
