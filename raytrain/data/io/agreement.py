"""How well annotators agree, over the texts that more than one of them saw."""

import itertools
from collections import Counter
from collections.abc import Hashable, Sequence


class Agreement:
    """A running measure of agreement. Each annotator's answer is a set of labels, of entities or of relations."""

    def __init__(self) -> None:
        self._answers: Counter[frozenset[Hashable]] = Counter()
        self._disagreement = 0.0
        self._shared = self._given = 0

    def add(self, answers: Sequence[frozenset[Hashable]], are_classes: bool) -> None:
        """Count the answers that were given for one text."""
        if len(answers) < 2:
            return
        pairs = list(itertools.combinations(answers, 2))
        self._shared += sum(2 * len(first & second) for first, second in pairs)
        self._given += sum(len(first) + len(second) for first, second in pairs)
        if are_classes:
            self._answers.update(answers)
            self._disagreement += 2 * sum(first != second for first, second in pairs) / (len(answers) - 1)

    @property
    def f1(self) -> float:
        """The F1 of one annotator against another, over all pairs of annotators."""
        return self._shared / self._given if self._given else 1.0

    @property
    def alpha(self) -> float | None:
        """Krippendorff's alpha for nominal data. It is None until there are two classes."""
        total = self._answers.total()
        by_chance = total**2 - sum(count**2 for count in self._answers.values())
        return 1 - (total - 1) * self._disagreement / by_chance if by_chance else None

    def __str__(self) -> str:
        if self.alpha is None:
            return f"F1 between annotators {self.f1:.2f}"
        return f"Krippendorff's alpha {self.alpha:.2f}"
