"""Whether a difference between two settings is more than noise.

Noise has two sources: which records were held out, and the seed. The first is a paired bootstrap: every run is
scored on the same resamples. Resampling three seeds would understate the second, so it is drawn from Student's t, with
Welch's degrees of freedom.
"""

import functools
import json
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from raytrain.report.runs import StoredRun
from raytrain.runs.layout import OUTCOMES

RESAMPLES = 1000
LEVEL = 0.95


@dataclass(frozen=True)
class Outcomes:
    """A run's `outcomes/SPLIT.json`, from which any sample of that split's records can be scored with no model."""

    stored: dict[str, Any]

    @classmethod
    def of(cls, run: StoredRun, split: str) -> "Outcomes | None":
        content = (run.folder / OUTCOMES / f"{split}.json").read()
        return cls(json.loads(content)) if content else None

    @property
    def records(self) -> str:
        """A digest of the records that were scored."""
        return str(self.stored["records"])

    def resampled(self, metric: str) -> np.ndarray:
        """Return the score on each bootstrap resample. The resamples are the same for every run."""
        from raytrain.tasks import task_class

        kind = task_class(self.stored["task"])
        no_tokenizer = None
        task = kind(no_tokenizer, kind.Options.model_validate(self.stored["options"]))  # type: ignore[arg-type]
        if self.stored["outputs"]:
            task = task.with_outputs(self.stored["outputs"])
        outcomes = self.stored["outcomes"]
        draws = np.random.default_rng(0)
        picks = (draws.integers(len(outcomes), size=len(outcomes)).tolist() for _ in range(RESAMPLES))
        return np.array([task.score([outcomes[n] for n in pick]).metrics.get(metric, np.nan) for pick in picks])


@dataclass(frozen=True)
class Sample:
    """The scores of one setting."""

    scores: Sequence[float]
    """The score of each seed."""
    resampled: np.ndarray
    """The mean over the seeds, on each resample of the records."""

    @functools.cached_property
    def variance_of_the_mean(self) -> float:
        return float(np.var(self.scores, ddof=1) / len(self.scores)) if len(self.scores) > 1 else 0.0


def interval(ours: Sample, baseline: Sample) -> tuple[float, float]:
    """Return the ends of the 95% interval of `ours` minus `baseline`."""
    differences = ours.resampled - baseline.resampled
    if variance := ours.variance_of_the_mean + baseline.variance_of_the_mean:
        parts = (each.variance_of_the_mean**2 / max(len(each.scores) - 1, 1) for each in (ours, baseline))
        noise = np.random.default_rng(1).standard_t(variance**2 / sum(parts), (20, len(differences)))
        differences = differences + noise * variance**0.5
    low, high = np.nanquantile(differences, [(1 - LEVEL) / 2, (1 + LEVEL) / 2])
    return float(low), float(high)
