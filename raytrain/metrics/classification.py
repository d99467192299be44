"""Precision, recall and F1 from pooled counts."""

import math
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field


@dataclass
class Counts:
    """How often each label is in the gold answers, in the predictions, and in both."""

    gold: Counter[str] = field(default_factory=Counter)
    predicted: Counter[str] = field(default_factory=Counter)
    correct: Counter[str] = field(default_factory=Counter)

    def add(self, gold: Iterable[str], predicted: Iterable[str], correct: Iterable[str]) -> None:
        self.gold.update(gold)
        self.predicted.update(predicted)
        self.correct.update(correct)

    def per_label(self) -> dict[str, dict[str, float]]:
        """Return each label's scores. As in scikit-learn, one that is neither gold nor predicted has none."""
        return {
            label: _rates(self.correct[label], self.predicted[label], self.gold[label]) | {"support": self.gold[label]}
            for label in sorted(self.gold | self.predicted)
        }

    def micro(self) -> dict[str, float]:
        """Return the precision, recall and F1 over all labels together."""
        return _rates(self.correct.total(), self.predicted.total(), self.gold.total())

    def macro_f1(self) -> float:
        """Return the mean of the labels' F1."""
        scores = [rates["f1"] for rates in self.per_label().values()]
        return sum(scores) / max(len(scores), 1)

    def matthews(self) -> float:
        """Return Matthews' correlation for one label a text, or 0 if either side always has the same label."""
        total = self.gold.total()
        chance = sum(count * self.predicted[label] for label, count in self.gold.items())
        spreads = (total**2 - sum(count**2 for count in side.values()) for side in (self.gold, self.predicted))
        return (self.correct.total() * total - chance) / (math.sqrt(math.prod(spreads)) or 1)


def _rates(correct: int, predicted: int, gold: int) -> dict[str, float]:
    return {
        "precision": correct / max(predicted, 1),
        "recall": correct / max(gold, 1),
        "f1": 2 * correct / max(predicted + gold, 1),
    }
