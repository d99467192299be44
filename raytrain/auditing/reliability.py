"""Whether a model's probabilities can be believed, and from which one its answers are precise enough."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy.stats import beta
from sklearn.metrics import precision_recall_curve

_BINS = 10


@dataclass(frozen=True)
class Bin:
    """The answers whose probability lies in one tenth of the range."""

    lowest: float
    answers: int
    confidence: float
    """Their mean probability."""
    precision: float
    """The share of them that is right."""


@dataclass(frozen=True)
class Calibration:
    """How far probabilities are from the share of answers that is right."""

    error: float
    """The expected calibration error: the gap in each bin, weighted by its answers."""
    bins: list[Bin]


@dataclass(frozen=True)
class Threshold:
    """The lowest probability from which answers reach a wanted precision."""

    probability: float
    answers: int
    precision: float
    at_least: float
    """The one-sided 95% Clopper-Pearson bound on that precision."""
    recall: float


def calibration_of(probabilities: Sequence[float], right: Sequence[bool]) -> Calibration:
    scores, hits = np.array(probabilities), np.array(right)
    places = np.minimum((scores * _BINS).astype(int), _BINS - 1)
    bins = []
    for place in np.unique(places).tolist():
        own = places == place
        bins.append(Bin(place / _BINS, int(own.sum()), float(scores[own].mean()), float(hits[own].mean())))
    return Calibration(sum(each.answers * abs(each.confidence - each.precision) for each in bins) / len(scores), bins)


def threshold_for(wanted: float, probabilities: Sequence[float], right: Sequence[bool], gold: int) -> Threshold | None:
    """Return None if no threshold reaches that precision. `gold` is the number of answers that there are to find."""
    if not any(right):
        return None
    precisions, _, thresholds = precision_recall_curve(right, probabilities)
    reaching = thresholds[precisions[:-1] >= wanted]
    if not reaching.size:
        return None
    kept = np.array(right)[np.array(probabilities) >= reaching[0]]
    hits = int(kept.sum())
    at_least = float(beta.ppf(0.05, hits, len(kept) - hits + 1))
    return Threshold(float(reaching[0]), len(kept), hits / len(kept), at_least, hits / gold)
