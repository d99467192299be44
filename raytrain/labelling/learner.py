"""What is worked out between batches: a new head, the order in which to ask, and the head's answers for the curve."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from raytrain.labelling import strategies
from raytrain.labelling.heads import Head, fit_head
from raytrain.labelling.progress import FEWEST_TEST_ANSWERS, scores_of
from raytrain.labelling.project import Project, Value
from raytrain.storage.location import digest

BATCH = 20
"""The head is refitted after this many answers."""

_GROWTH = 1.4


@dataclass(frozen=True)
class Fit:
    """The outcome of learning from some answers."""

    order: Sequence[int]
    """The training items, with those that are most worth labelling first."""
    answers: Mapping[int, Value] = field(default_factory=dict)
    head: Head | None = None
    """This is None while the project's own model makes the suggestions, or there is nothing to learn from."""


class Learner:
    """Fits heads for one project. One thread at a time calls it."""

    def __init__(self, project: Project) -> None:
        self._project = project
        self._known: dict[str, list[Value]] = {}

    def fit(self, train: Mapping[int, Value], test: Mapping[int, Value]) -> Fit:
        """The head takes over from the project's model, if there is one, once it does better on the test answers."""
        project = self._project
        if project.settings.is_review:
            return Fit(range(len(project.items)), train)
        head = fit_head(project, train) if train else None
        if head and project.items[0].suggestion is not None and not self._beats_the_model(head, test):
            head = None
        if head:
            uncertainty = head.uncertainty(project.settings.strategy)
        else:
            uncertainty = np.array([item.uncertainty for item in project.items])
        return Fit(self._order(uncertainty, train), train, head)

    def predictions_for_the_curve(self, train: Mapping[int, Value]) -> dict[int, list[Value]]:
        """Return the test set's answers by heads that were fitted to more and more of the training answers."""
        sizes = [len(train)]
        size = float(BATCH)
        while size < 0.9 * len(train):
            sizes.append(round(size))
            size *= _GROWTH
        firsts = {size: dict(list(train.items())[:size]) for size in sizes if size and self._project.settings.test}
        keys = {size: digest(list(answers.items())) for size, answers in firsts.items()}
        test = range(self._project.settings.test)
        self._known = {
            key: self._known.get(key) or fit_head(self._project, firsts[size]).predict(test)
            for size, key in keys.items()
        }
        return {size: self._known[key] for size, key in keys.items()}

    def _beats_the_model(self, head: Head, test: Mapping[int, Value]) -> bool:
        if len(test) < FEWEST_TEST_ANSWERS:
            return False
        settings = self._project.settings
        of_model = [item.suggestion for item in self._project.items[: settings.test]]
        ours, theirs = (
            scores_of(each, test, settings.task)[0] for each in (head.predict(range(settings.test)), of_model)
        )
        return bool(ours > theirs)

    def _order(self, uncertainty: np.ndarray, answered: Mapping[int, Value]) -> list[int]:
        """Items are stored in a random order, which therefore settles ties."""
        settings = self._project.settings
        left = np.setdiff1d(np.arange(settings.test, len(uncertainty)), list(answered))
        if settings.strategy == "random":
            return list(left.tolist())
        order = left[np.argsort(-uncertainty[left], kind="stable")]
        first: list[int] = []
        if settings.strategy == "clusters":
            candidates = order[: strategies.candidates_for(BATCH, len(order))]
            vectors = self._project.vectors["texts"][candidates].astype(np.float32)
            first = candidates[strategies.cluster_centres(vectors, BATCH, settings.seed)].tolist()
        return list(dict.fromkeys([*first, *order.tolist()]))
