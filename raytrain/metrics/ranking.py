"""How well one query's relevant passages are ranked: nDCG, reciprocal rank and recall, as trec_eval defines them."""

import numpy as np

_NDCG_DEPTH = 10
_RECALL_DEPTHS = (1, 10, 100)

RANKING = (f"ndcg_{_NDCG_DEPTH}", "mrr", *(f"recall_{depth}" for depth in _RECALL_DEPTHS))


def ranks_of(similarities: np.ndarray) -> np.ndarray:
    """Return the rank of each passage, counted from 1. Of two that tie, the earlier ranks first."""
    ranks = np.empty(len(similarities), dtype=int)
    ranks[np.argsort(-similarities, kind="stable")] = np.arange(1, len(similarities) + 1)
    return ranks


def rank_scores(ranks: np.ndarray, gains: np.ndarray) -> list[float]:
    """Return the scores in the order of `RANKING`, given the rank and the gain of each relevant passage."""
    best = np.sort(gains)[::-1][:_NDCG_DEPTH]
    gained = (gains / np.log2(ranks + 1))[ranks <= _NDCG_DEPTH].sum()
    ideal = (best / np.log2(np.arange(len(best)) + 2)).sum()
    recalls = [float((ranks <= depth).mean()) for depth in _RECALL_DEPTHS]
    return [float(gained / ideal), float(1 / ranks.min()), *recalls]
