"""The strategies of active learning: how unsure a model is of a text, and which of the unsure ones to ask about."""

import warnings
from collections.abc import Mapping
from typing import Any, Literal, cast, get_args

import numpy as np
from sklearn.cluster import KMeans
from sklearn.exceptions import ConvergenceWarning

from raytrain.config.validation import suggest
from raytrain.errors import InputError

Strategy = Literal["clusters", "margin", "uncertainty", "random"]

CANDIDATES_FOR_EACH = 25
_MOST_CANDIDATES = 50_000


def strategy_named(name: str) -> Strategy:
    names = get_args(Strategy)
    if name.lower() not in names:
        raise InputError(f"There is no strategy {name!r}.{suggest(name, names)} Choose from {', '.join(names)}.")
    return cast(Strategy, name.lower())


def uncertainty_of_classes(probabilities: np.ndarray, strategy: Strategy) -> np.ndarray:
    """Return, for each row, 1 less its top probability or, except under `uncertainty`, less that one's lead."""
    ordered = np.sort(probabilities, axis=-1)
    runner_up = 0 if strategy == "uncertainty" or ordered.shape[-1] < 2 else ordered[..., -2]
    return np.asarray(1 - ordered[..., -1] + runner_up)


def uncertainty_of_labels(probabilities: np.ndarray) -> np.ndarray:
    """Return, for each row, how near to even the least certain of its independent labels is."""
    return np.asarray(1 - 2 * np.abs(probabilities - 0.5).min(axis=-1))


def uncertainty_of(prediction: Mapping[str, Any], strategy: Strategy) -> float | None:
    """Return a number from 0 to 1 for any prediction that has a probability in it, and otherwise None."""
    match prediction:
        case {"probabilities": probabilities, "labels": _}:
            return float(uncertainty_of_labels(np.array(list(probabilities.values()))))
        case {"probabilities": probabilities}:
            return float(uncertainty_of_classes(np.array(list(probabilities.values())), strategy))
        case {"entities": found} | {"relations": found}:
            return float(1 - min((each["score"] for each in found), default=1))
        case {"choice": _, "scores": scores}:
            return float(uncertainty_of_classes(np.array(scores), strategy))
        case {"answer": _, "score": score}:
            return float(1 - score)
    return None


def candidates_for(count: int, pool: int) -> int:
    """Return how many of the least certain texts to cluster. In a small pool, more would not be uncertain at all."""
    return min(CANDIDATES_FOR_EACH * count, max(2 * count, pool // 10), _MOST_CANDIDATES)


def cluster_centres(vectors: np.ndarray, count: int, seed: int) -> list[int]:
    """Return `count` rows, each the nearest to the centre of one k-means cluster, in the order of the rows."""
    if len(vectors) <= count:
        return list(range(len(vectors)))
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", ConvergenceWarning)  # some texts may have the same vector
        clusters = KMeans(count, n_init=1, random_state=seed).fit(vectors)
    distances = np.linalg.norm(vectors - clusters.cluster_centers_[clusters.labels_], axis=1)
    nearest_first = np.argsort(distances, kind="stable")
    _, firsts = np.unique(clusters.labels_[nearest_first], return_index=True)
    chosen = dict.fromkeys([*nearest_first[firsts].tolist(), *range(len(vectors))])
    return sorted(list(chosen)[:count])
