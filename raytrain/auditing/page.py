"""An audit in words and tables, which the terminal and its HTML page share. Only the page has users' text."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import plotly.graph_objects as go

from raytrain.auditing.findings import Audit, Finding, confident_errors, likeliest_wrong_first
from raytrain.auditing.reliability import Calibration, Threshold
from raytrain.report.figures import BLUE, GREY, styled
from raytrain.report.page import render
from raytrain.report.sections import Block, PageSection
from raytrain.tasks.core.entities import EntityTask
from raytrain.tasks.core.task import Task
from raytrain.wording import counted, number

_ROWS_WITH_TEXT = 100
_MOST_GROUPS = 500
_LONGEST_VALUE = 60
_JUDGES = {
    "model": "by the model",
    "retrained": "by models that its job trained without them",
    "tf-idf": "by a cross-validated TF-IDF classifier, since the model was trained on them",
}


def overview(audit: Audit) -> list[str]:
    """Return sentences that say who judged the records, and how the model does."""
    judged = ", and ".join(f"{count:,} {_JUDGES[judge]}" for judge, count in audit.judges.items())
    lines = [
        f"Of {counted(audit.records, 'record')}, these were judged: {judged}.",
        f"The judge disputes {audit.disputed:,} ({audit.disputed / audit.records:.1%}).",
    ]
    if not audit.scored:
        return [*lines, "For the model's scores, calibration and threshold, audit held-out data or add --retrain."]
    scores = ", ".join(f"{name} {number(value)}" for name, value in audit.metrics.items())
    return [*lines, f"On the {audit.scored:,} that a model judged: {scores}."]


def threshold_in_words(audit: Audit) -> str:
    found = audit.threshold
    if found is None:
        return f"No threshold reaches a precision of {audit.wanted_precision:.1%}."
    return (
        f"For a precision of {audit.wanted_precision:.1%}, take answers with a score of {_floor(found.probability)} "
        f"or more. Here that keeps {found.answers:,} of them, with a precision of {found.precision:.1%} (at least "
        f"{found.at_least:.1%}, with 95% confidence) and a recall of {found.recall:.1%}."
    )


def group_table(audit: Audit, column: str, rows: int) -> list[list[str]]:
    """Return the headings, and a row for each of the groups with the most disputed records."""
    names = list(audit.metrics)[:3]
    table = [[column, "records", "disputed", "share", *(["scored"] if names else []), *names]]
    for group in audit.groups[column][:rows]:
        value = group.value if len(group.value) <= _LONGEST_VALUE else f"{group.value[:_LONGEST_VALUE]}..."
        counts = [f"{group.records:,}", f"{group.disputed:,}", f"{group.disputed / group.records:.1%}"]
        scores = [number(group.metrics[name]) if name in group.metrics else "" for name in names]
        table.append([value or "(empty)", *counts, *([f"{group.scored:,}"] if names else []), *scores])
    return table


def calibration_table(calibration: Calibration) -> list[list[str]]:
    rows = (
        [
            f"{each.lowest:.1f} to {each.lowest + 0.1:.1f}",
            f"{each.answers:,}",
            f"{each.confidence:.3f}",
            f"{each.precision:.3f}",
        ]
        for each in calibration.bins
    )
    return [["score", "answers", "mean score", "share right"], *rows]


def page_of(audit: Audit, findings: Sequence[Finding], task: Task, file: str) -> str:
    """Return one HTML page, which works offline."""
    disputed = [each for each in likeliest_wrong_first(findings) if each.verdict.review.is_disputed]
    with_text = {"The likeliest wrong labels": disputed, "The most confident errors": confident_errors(findings)}
    parts = [PageSection("", [" ".join(overview(audit) + audit.warnings)])]
    parts += [PageSection(title, [], [_with_text(own, task)]) for title, own in with_text.items() if own]
    if audit.groups:
        blocks = [Block(f"By {name}", table=group_table(audit, name, _MOST_GROUPS)) for name in audit.groups]
        parts.append(PageSection("Groups", [], blocks))
    if audit.calibration:
        headings = ["label", "score", "answers", "precision", "at least", "recall"]
        rows = [[label, *_threshold_cells(found)] for label, found in audit.thresholds.items()]
        blocks = [
            Block(f"Calibration (expected error {audit.calibration.error:.3f})", _reliability(audit.calibration)),
            Block("A threshold for each label", table=[headings, *rows]),
        ]
        parts.append(PageSection("Scores and precision", [threshold_in_words(audit)], blocks))
    return render(f"Audit of {file.rstrip('/').rpartition('/')[2]}", parts)


def _floor(probability: float) -> str:
    """Rounding up could drop the very answers that the threshold was chosen to keep."""
    digits = 4 if probability < 0.999 else 7
    return f"{math.floor(probability * 10**digits) / 10**digits:.{digits}f}"


def _threshold_cells(found: Threshold | None) -> list[Any]:
    return [_floor(found.probability), *dataclasses.astuple(found)[1:]] if found else ["none", "", "", "", ""]


def _with_text(findings: Sequence[Finding], task: Task) -> Block:
    def shown(answer: Any, text: str) -> str:
        if isinstance(task, EntityTask):
            return "; ".join(f"{text[start:end]} ({label})" for start, end, label in answer)
        return answer if isinstance(answer, str) else ", ".join(answer)

    rows: list[list[Any]] = [["text", "label", "predicted", "score", "record"]]
    for each in findings[:_ROWS_WITH_TEXT]:
        record, review = each.record, each.verdict.review
        answers = [shown(answer, record.text) for answer in (record.answer, review.predicted)]
        rows.append([f"{record.text} {record.pair or ''}"[:1000], *answers, review.confidence, each.number])
    return Block(f"The first {len(rows) - 1:,} of {len(findings):,}", table=rows, has_text=True)


def _reliability(calibration: Calibration) -> go.Figure:
    bins = calibration.bins
    figure = go.Figure(go.Scatter(x=[0, 1], y=[0, 1], mode="lines", line={"color": GREY, "dash": "dot"}))
    figure.add_scatter(
        x=[each.confidence for each in bins],
        y=[each.precision for each in bins],
        text=[f"{each.answers:,}" for each in bins],
        mode="lines+markers+text",
        textposition="top left",
        cliponaxis=False,
        line_color=BLUE,
    )
    figure.update_xaxes(title_text="mean score, with the number of answers").update_yaxes(title_text="share right")
    return styled(figure, 340)
