"""Light heads on a project's frozen vectors. Each is a logistic regression, which is refitted in about a second."""

import warnings
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import LogisticRegression

from raytrain.data.tags import spans_of, tags_of
from raytrain.labelling.project import Project, Value
from raytrain.labelling.strategies import Strategy, uncertainty_of_classes, uncertainty_of_labels

_C = 30.0
_WORDS_AT_A_TIME = 50_000


class _Classifier:
    """A logistic regression that also takes examples which are all of one class."""

    def __init__(self, vectors: np.ndarray, targets: Sequence[Any], class_weight: str | None = None) -> None:
        self.classes: list[Any] = np.unique(targets).tolist()
        self._fitted = None
        if len(self.classes) > 1:
            regression = LogisticRegression(C=_C, tol=1e-3, max_iter=200, class_weight=class_weight)
            with warnings.catch_warnings():
                warnings.simplefilter("ignore", ConvergenceWarning)
                warnings.filterwarnings("ignore", "The number of unique classes")
                self._fitted = regression.fit(vectors.astype(np.float32), targets)

    def probabilities(self, vectors: np.ndarray) -> np.ndarray:
        if self._fitted is None or not len(vectors):
            return np.ones((len(vectors), len(self.classes)))
        return np.asarray(self._fitted.predict_proba(vectors.astype(np.float32)))

    def predict(self, vectors: np.ndarray) -> list[Any]:
        return [self.classes[best] for best in self.probabilities(vectors).argmax(axis=1)]


class Head(ABC):
    """A head that has been fitted to some answers, which are given by their items' numbers."""

    def __init__(self, project: Project) -> None:
        self._project = project
        self._texts = project.vectors["texts"]

    @abstractmethod
    def predict(self, items: Sequence[int]) -> list[Value]: ...

    @abstractmethod
    def uncertainty(self, strategy: Strategy) -> np.ndarray:
        """Return a number from 0 to 1 for each item of the project."""

    def label_probabilities(self, item: int) -> dict[str, float]:
        """Return the probability of each label that the head knows, if it gives labels to whole texts."""
        return {}


class ClassHead(Head):
    """Gives a text one label."""

    def __init__(self, project: Project, answers: Mapping[int, Value]) -> None:
        super().__init__(project)
        self._classifier = _Classifier(self._texts[list(answers)], list(answers.values()))

    def predict(self, items: Sequence[int]) -> list[Value]:
        return self._classifier.predict(self._texts[list(items)])

    def uncertainty(self, strategy: Strategy) -> np.ndarray:
        return uncertainty_of_classes(self._classifier.probabilities(self._texts), strategy)

    def label_probabilities(self, item: int) -> dict[str, float]:
        (row,) = self._classifier.probabilities(self._texts[[item]]).tolist()
        return {label: p for label, p in zip(self._classifier.classes, row, strict=True) if isinstance(label, str)}


class PairHead(ClassHead):
    """Accepts a question with the answer that it came with, or rejects it."""

    def __init__(self, project: Project, answers: Mapping[int, Value]) -> None:
        super().__init__(project, {item: bool(value) for item, value in answers.items()})

    def predict(self, items: Sequence[int]) -> list[Value]:
        verdicts = zip(items, super().predict(items), strict=True)
        return [self._project.items[item].given if is_good else [] for item, is_good in verdicts]


class LabelsHead(Head):
    """Gives a text any number of labels, each by a classifier of its own."""

    def __init__(self, project: Project, answers: Mapping[int, Value]) -> None:
        super().__init__(project)
        vectors = self._texts[list(answers)]
        self._labels = sorted(project.settings.labels)
        self._classifiers = [
            _Classifier(vectors, [label in value for value in answers.values()], "balanced") for label in self._labels
        ]

    def predict(self, items: Sequence[int]) -> list[Value]:
        rows = self._probabilities(self._texts[list(items)])
        return [[self._labels[column] for column in np.flatnonzero(row >= 0.5)] for row in rows]

    def uncertainty(self, strategy: Strategy) -> np.ndarray:
        return uncertainty_of_labels(self._probabilities(self._texts.astype(np.float32)))

    def label_probabilities(self, item: int) -> dict[str, float]:
        return dict(zip(self._labels, self._probabilities(self._texts[[item]])[0].tolist(), strict=True))

    def _probabilities(self, vectors: np.ndarray) -> np.ndarray:
        return np.stack([each.probabilities(vectors)[:, -1] * each.classes[-1] for each in self._classifiers], axis=1)


class TagHead(Head):
    """Gives each word an IOB2 tag. Of entities that overlap, it learns the longest."""

    def __init__(self, project: Project, answers: Mapping[int, Value]) -> None:
        super().__init__(project)
        self._words, self._spans, self._firsts = (project.vectors[name] for name in ("words", "spans", "firsts"))
        vectors = np.concatenate([self._words[self._rows(item)] for item in answers])
        tags = [tag for item, value in answers.items() for tag in self._tags(item, value)]
        self._classifier = _Classifier(vectors, tags)

    def predict(self, items: Sequence[int]) -> list[Value]:
        return [list(self._entities(item)) for item in items]

    def uncertainty(self, strategy: Strategy) -> np.ndarray:
        """A text is as uncertain as its least certain word."""
        parts = (self._words[n : n + _WORDS_AT_A_TIME] for n in range(0, len(self._words), _WORDS_AT_A_TIME))
        of_words = np.concatenate(
            [uncertainty_of_classes(self._classifier.probabilities(each), strategy) for each in parts]
        )
        return np.array([of_words[self._rows(item)].max(initial=0) for item in range(len(self._texts))])

    def _rows(self, item: int) -> slice:
        return slice(self._firsts[item], self._firsts[item + 1])

    def _tags(self, item: int, entities: Value) -> list[str]:
        starts, ends = self._spans[self._rows(item)].T
        longest_last = sorted(entities, key=lambda entity: entity[1] - entity[0])
        runs = [
            (int(ends.searchsorted(a, "right")), int(starts.searchsorted(b)), label) for a, b, label in longest_last
        ]
        return tags_of([run for run in runs if run[0] < run[1]], len(starts))

    def _entities(self, item: int) -> Iterator[list[Any]]:
        spans = self._spans[self._rows(item)].tolist()
        for first, after, label in spans_of(self._classifier.predict(self._words[self._rows(item)])):
            yield [spans[first][0], spans[after - 1][1], label]


_HEADS: dict[str, Callable[[Project, Mapping[int, Value]], Head]] = {
    "classification": ClassHead,
    "multi_label": LabelsHead,
    "ner": TagHead,
    "spans": TagHead,
    "question_answering": PairHead,
}


def fit_head(project: Project, answers: Mapping[int, Value]) -> Head:
    return _HEADS[project.settings.task](project, answers)
