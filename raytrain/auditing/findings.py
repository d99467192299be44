"""What an audit finds: a row for each record, which has its text, and a summary, which has none."""

import math
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy.stats import rankdata

from raytrain.auditing.judges import Verdict
from raytrain.auditing.reliability import Calibration, Threshold, calibration_of, threshold_for
from raytrain.data.records import Record
from raytrain.inference.output import Answer, texts_of
from raytrain.inference.tables import as_cell
from raytrain.tasks.core.entities import EntityTask
from raytrain.tasks.core.task import Task


@dataclass(frozen=True)
class Finding:
    """One record of the file, with its verdict."""

    number: int
    """Its place among the file's records, from 1."""
    record: Record
    cells: Answer
    verdict: Verdict

    @property
    def is_scored(self) -> bool:
        """Whether the verdict says something of the model, and not only of the label."""
        return self.verdict.judge != "tf-idf"

    def row(self, task: Task, kind: str) -> Answer:
        """Return what a file of findings holds for this record. `kind` is the task that reads it."""
        review = self.verdict.review
        label, predicted = self.record.answer, review.predicted
        if isinstance(task, EntityTask):
            label, predicted = self._entities(label), self._entities(predicted)
        doubt = -math.expm1(-max(review.surprises))
        row = texts_of(self.record) | {"label": label, "predicted": predicted, "doubt": doubt}
        return row | {"score": review.confidence, "judge": self.verdict.judge, "record": self.number, "task": kind}

    def _entities(self, spans: Sequence[Sequence[Any]]) -> list[Answer]:
        return [{"start": a, "end": b, "label": label, "text": self.record.text[a:b]} for a, b, label in spans]


@dataclass(frozen=True)
class Group:
    """The records that have one value in a column."""

    value: str
    records: int
    disputed: int
    scored: int
    metrics: dict[str, float]


@dataclass(frozen=True)
class Audit:
    """The summary of an audit. Its scores, calibration and thresholds come from the `scored` records alone."""

    records: int
    judges: dict[str, int]
    """How many records were judged by the `model`, by models `retrained` without them, and by `tf-idf`."""
    disputed: int
    """How many records have another answer than their judge gives."""
    scored: int
    metrics: dict[str, float]
    groups: dict[str, list[Group]]
    """For each column that was asked for, its values, with the most disputed first."""
    calibration: Calibration | None
    wanted_precision: float
    threshold: Threshold | None
    thresholds: dict[str, Threshold | None]
    """The same for each label by itself."""
    warnings: list[str]


def likeliest_wrong_first(findings: Sequence[Finding]) -> list[Finding]:
    """The disputed records come first. If there are several kinds of mistake, their rankings take turns."""
    reviews = [each.verdict.review for each in findings]
    ranks = rankdata([review.surprises for review in reviews], axis=0).max(axis=1)
    return [findings[place] for place in np.lexsort((-ranks, [not review.is_disputed for review in reviews]))]


def confident_errors(findings: Sequence[Finding]) -> list[Finding]:
    """Return the model's errors, the surest first."""
    errors = (each for each in findings if each.is_scored and each.verdict.review.is_disputed)
    return sorted(errors, key=lambda each: -each.verdict.review.confidence)


def summarize(
    findings: Sequence[Finding], task: Task, by: Sequence[str], precision: float, warnings: list[str]
) -> Audit:
    whole = _group("", findings, task)
    scored = [each for each in findings if each.is_scored]
    claims = [claim for each in scored for claim in each.verdict.review.claims]
    gold = Counter(label for each in scored for label in _labels_in(each.record, task))

    def threshold(own: Sequence[Sequence[Any]], count: int) -> Threshold | None:
        return threshold_for(precision, [claim[1] for claim in own], [claim[2] for claim in own], count)

    by_label = defaultdict(list)
    for claim in claims:
        by_label[claim[0]].append(claim)
    return Audit(
        records=whole.records,
        judges=dict(Counter(each.verdict.judge for each in findings)),
        disputed=whole.disputed,
        scored=whole.scored,
        metrics=whole.metrics,
        groups={column: _groups(findings, column, task) for column in by},
        calibration=calibration_of([each[1] for each in claims], [each[2] for each in claims]) if claims else None,
        wanted_precision=precision,
        threshold=threshold(claims, gold.total()),
        thresholds={label: threshold(by_label[label], count) for label, count in sorted(gold.items())},
        warnings=warnings,
    )


def _labels_in(record: Record, task: Task) -> list[str]:
    """A task with several domains puts the domain before a label, which a prediction does not."""
    return EntityTask.labels_in(task, record) if isinstance(task, EntityTask) else task.labels_in(record)


def _groups(findings: Sequence[Finding], column: str, task: Task) -> list[Group]:
    by_value = defaultdict(list)
    for each in findings:
        by_value[str(as_cell(each.cells[column] or "")).strip()].append(each)
    groups = [_group(value, own, task) for value, own in by_value.items()]
    return sorted(groups, key=lambda group: (-group.disputed, -group.records, group.value))


def _group(value: str, findings: Sequence[Finding], task: Task) -> Group:
    outcomes = [each.verdict.outcome for each in findings if each.is_scored]
    disputed = sum(each.verdict.review.is_disputed for each in findings)
    return Group(value, len(findings), disputed, len(outcomes), task.score(outcomes).metrics if outcomes else {})
