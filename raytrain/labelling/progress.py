"""How a project is going: the answer that stands for each text, the annotators' agreement, and when to stop."""

import itertools
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from raytrain.data.io.adjudication import majority, plurality
from raytrain.data.io.agreement import Agreement
from raytrain.labelling.answers import Answer
from raytrain.labelling.project import Kind, Value, as_set

FEWEST_TEST_ANSWERS = 20

_RESAMPLES = 500
_TEST_ANSWERS_TO_STOP_BY = 100
_NO_GAIN = 0.01
_NO_HIDDEN_GAIN = 0.05
"""A test set that leaves room for a larger gain than this is too small to stop by."""


@dataclass(frozen=True)
class Point:
    """The test score of a head that was fitted to the first `labels` answers, with its 95% interval."""

    labels: int
    score: float
    low: float
    high: float


def by_item(answers: Sequence[Answer]) -> dict[int, list[Answer]]:
    """Return each item's answers without the skips. Items come in the order of their first answers."""
    found = defaultdict(list)
    for answer in answers:
        if answer.value is not None:
            found[answer.item].append(answer)
    return dict(found)


def resolved(answers: Sequence[Answer], task: Kind) -> dict[int, Value]:
    """Return the answer that stands for each item, by the rules by which a job reads them."""
    vote = plurality if task in ("classification", "question_answering") else majority
    values = {}
    for item, own in by_item(answers).items():
        winner: frozenset[Any] = vote([as_set(each.value) for each in own])
        as_lists = [each if isinstance(each, str) else list(each) for each in sorted(winner)]
        values[item] = as_lists[0] if task == "classification" else as_lists
    return values


def compared(value: Value, task: Kind) -> frozenset[object]:
    """Return the set by which an answer is scored. A pair is either accepted or rejected."""
    return frozenset([bool(value)]) if task == "question_answering" else as_set(value)


def agreement_of(answers: Sequence[Answer], task: Kind) -> list[tuple[str, int, str]]:
    """Return, for all annotators and then for each two, the texts that they share and how well they agree on those."""
    measures: dict[str, Agreement] = defaultdict(Agreement)
    shared: Counter[str] = Counter()
    for own in by_item(answers).values():
        pairs = itertools.combinations(sorted(own, key=lambda answer: answer.annotator), 2)
        groups = [
            ("everyone", own),
            *((f"{one.annotator} and {other.annotator}", [one, other]) for one, other in pairs),
        ]
        for name, group in groups if len(own) > 1 else ():
            are_classes = task in ("classification", "question_answering")
            measures[name].add([compared(each.value, task) for each in group], are_classes)
            shared[name] += 1
    rows = [(name, shared[name], str(measure)) for name, measure in measures.items()]
    return rows[1:] if len(rows) == 2 else rows


def scores_of(predicted: Sequence[Value], test: Mapping[int, Value], task: Kind) -> np.ndarray:
    """Return the F1 on the test answers, and then on each of a fixed set of resamples. For one label it is accuracy."""
    sets = [(compared(predicted[item], task), compared(value, task)) for item, value in sorted(test.items())]
    counts = np.array([(2 * len(ours & theirs), len(ours) + len(theirs)) for ours, theirs in sets])
    draws = np.random.default_rng(0).multinomial(len(sets), np.full(len(sets), 1 / len(sets)), _RESAMPLES)
    right, all_ = (np.vstack([np.ones(len(sets)), draws]) @ counts).T
    return np.asarray(right / np.maximum(all_, 1))


def curve_of(
    predictions: Mapping[int, Sequence[Value]], test: Mapping[int, Value], task: Kind
) -> tuple[list[Point], str]:
    """Return the curve, and advice on whether to go on. `predictions` are for the test set, by the labels learnt from.

    Every point is scored on all the test answers that there are now, so the points can be compared.
    """
    if len(test) < FEWEST_TEST_ANSWERS:
        return [], f"The curve appears once {FEWEST_TEST_ANSWERS} of the randomly drawn test texts have an answer."
    if not predictions:
        return [], "The curve is being worked out."
    scores = {labels: scores_of(predicted, test, task) for labels, predicted in sorted(predictions.items())}
    points = [Point(labels, each[0], *np.percentile(each[1:], [2.5, 97.5]).tolist()) for labels, each in scores.items()]
    last = points[-1].labels
    earlier = max((labels for labels in scores if labels <= 0.7 * last), default=None)
    if earlier is None:
        return points, "It is too early to say whether more labels help."
    gains = scores[last] - scores[earlier]
    low, high = np.percentile(gains[1:], [2.5, 97.5])
    can_tell = len(test) >= _TEST_ANSWERS_TO_STOP_BY and points[-1].score > 0
    if low > 0:
        verdict = "More labels still help."
    elif gains[0] < _NO_GAIN and high < _NO_HIDDEN_GAIN and can_tell:
        verdict = "The curve has flattened, so this is a good time to stop and train."
    else:
        verdict = "The test set cannot tell yet whether more labels help."
    change = f"{100 * gains[0]:+.1f} points (95% interval {100 * low:+.1f} to {100 * high:+.1f})"
    return points, f"The last {last - earlier:,} labels changed the score by {change}. {verdict}"
