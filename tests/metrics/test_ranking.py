"""Ranking metrics, against scikit-learn's nDCG."""

import numpy as np
import pytest
from sklearn.metrics import ndcg_score

from raytrain.metrics.ranking import RANKING, rank_scores, ranks_of


def test_the_earlier_of_two_passages_that_tie_ranks_first():
    assert ranks_of(np.array([0.1, 0.9, 0.1])).tolist() == [2, 1, 3]


def test_each_score_has_its_name():
    similarities = -np.arange(200.0)
    gains = np.zeros(200)
    gains[[1, 20, 150]] = 2, 1, 3
    relevant = np.flatnonzero(gains)
    scores = rank_scores(ranks_of(similarities)[relevant], gains[relevant])
    ndcg = ndcg_score([gains], [similarities], k=10)
    expected = {"ndcg_10": ndcg, "mrr": 1 / 2, "recall_1": 0, "recall_10": 1 / 3, "recall_100": 2 / 3}
    assert dict(zip(RANKING, scores, strict=True)) == pytest.approx(expected)
