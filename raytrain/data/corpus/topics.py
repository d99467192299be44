"""LDA topics of a corpus, and the share of a document that those named by seed words make up."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from sklearn.decomposition import LatentDirichletAllocation
from sklearn.feature_extraction.text import CountVectorizer

from raytrain.config.stage_sections import Topics
from raytrain.errors import InputError

_WORDS, _WORDS_SHOWN, _ROUNDS = 20_000, 10, 20


class TopicModel:
    """A seed word names the topic that most of its occurrences belong to."""

    def __init__(self, settings: Topics, texts: Sequence[str]) -> None:
        self._least = settings.min_share
        self._counter = CountVectorizer(
            stop_words="english", token_pattern=r"\b[^\W\d_]{2,}\b", min_df=2, max_df=0.8, max_features=_WORDS
        )
        try:
            counts = self._counter.fit_transform(texts)
        except ValueError:
            raise InputError(
                "corpus.topics: the documents are too few, or share too few words, to have topics."
            ) from None
        known, words_of = self._counter.vocabulary_, self._counter.build_analyzer()
        seeds = {seed: [known[word] for word in words_of(seed) if word in known] for seed in settings.seeds}
        self.unknown_seeds = [seed for seed, words in seeds.items() if not words]
        if len(self.unknown_seeds) == len(seeds):
            raise InputError(
                "corpus.topics.seeds: each of them is too rare or too common in the corpus to name a topic."
            )
        self._lda = LatentDirichletAllocation(settings.count, max_iter=_ROUNDS, random_state=0).fit(counts)
        self._kept = sorted(
            {int(self._lda.components_[:, word].argmax()) for words in seeds.values() for word in words}
        )

    def keeps(self, texts: Sequence[str]) -> np.ndarray:
        counts = self._counter.transform(texts)
        return np.asarray(
            (self._lda.transform(counts)[:, self._kept].sum(axis=1) >= self._least) & (counts.getnnz(1) > 0)
        )

    def listed(self) -> list[dict[str, Any]]:
        """From the largest."""
        words, weights = self._counter.get_feature_names_out(), self._lda.components_
        shares = weights.sum(axis=1) / weights.sum()
        return [
            {
                "words": words[np.argsort(-weights[topic])[:_WORDS_SHOWN]].tolist(),
                "share": float(shares[topic]),
                "kept": topic in self._kept,
            }
            for topic in np.argsort(-shares).tolist()
        ]
