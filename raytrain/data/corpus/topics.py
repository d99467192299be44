"""Filtering a corpus by topic: LDA finds the topics, and seed words choose among them."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from sklearn.decomposition import LatentDirichletAllocation
from sklearn.feature_extraction.text import CountVectorizer

from raytrain.config.stage_sections import Topics
from raytrain.errors import InputError

_VOCABULARY_SIZE = 20_000
_WORDS_SHOWN = 10
_ITERATIONS = 20


class TopicModel:
    """LDA topics fitted to a sample of texts. Each seed word chooses the topic that has most of its occurrences."""

    def __init__(self, settings: Topics, texts: Sequence[str]) -> None:
        self._min_share = settings.min_share
        self._vectorizer = CountVectorizer(
            stop_words="english", token_pattern=r"\b[^\W\d_]{2,}\b", min_df=2, max_df=0.8, max_features=_VOCABULARY_SIZE
        )
        try:
            counts = self._vectorizer.fit_transform(texts)
        except ValueError:
            raise InputError(
                "corpus.topics: the documents are too few, or share too few words, to have topics."
            ) from None
        vocabulary = self._vectorizer.vocabulary_
        analyze = self._vectorizer.build_analyzer()
        seeds = {seed: [vocabulary[word] for word in analyze(seed) if word in vocabulary] for seed in settings.seeds}
        self.unknown_seeds = [seed for seed, words in seeds.items() if not words]
        if len(self.unknown_seeds) == len(seeds):
            raise InputError(
                "corpus.topics.seeds: each of them is too rare or too common in the corpus to name a topic."
            )
        self._lda = LatentDirichletAllocation(settings.count, max_iter=_ITERATIONS, random_state=0).fit(counts)
        self._kept = sorted(
            {int(self._lda.components_[:, word].argmax()) for words in seeds.values() for word in words}
        )

    def keeps(self, texts: Sequence[str]) -> np.ndarray:
        """Return for each text whether the chosen topics make up at least `min_share` of it."""
        counts = self._vectorizer.transform(texts)
        return np.asarray(
            (self._lda.transform(counts)[:, self._kept].sum(axis=1) >= self._min_share) & (counts.getnnz(1) > 0)
        )

    def listed(self) -> list[dict[str, Any]]:
        """Describe each topic by its commonest words and its share of the corpus, largest first."""
        words = self._vectorizer.get_feature_names_out()
        weights = self._lda.components_
        shares = weights.sum(axis=1) / weights.sum()
        return [
            {
                "words": words[np.argsort(-weights[topic])[:_WORDS_SHOWN]].tolist(),
                "share": float(shares[topic]),
                "kept": topic in self._kept,
            }
            for topic in np.argsort(-shares).tolist()
        ]
