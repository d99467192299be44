"""What is sent to a tracker, read from a run's folder: its settings, a row for each step, and its final scores."""

import itertools
import json
import math
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from raytrain.config.job import Job
from raytrain.config.stages import dotted
from raytrain.runs.events import Evaluated, Extended, StepMetrics, parse_event
from raytrain.runs.jsonl import backwards, each_line, offset_after
from raytrain.runs.logs import EVENTS, METRICS
from raytrain.runs.result import read_result
from raytrain.runs.tracking.tracker import MetricsRow
from raytrain.storage import Location
from raytrain.storage.growing import GrowingFile

_STEP_METRICS = ("loss", "lr", "grad_norm", "workers", "epoch", "examples", "tokens")
_FINAL_COUNTS = ("steps", "best_step", "steps_redone", "steps_skipped", "preemptions", "goodput")

_URL_CREDENTIALS = re.compile(r"(?<=://)[^/\s]*@")
_URL_QUERY = re.compile(r"(://[^\s?]*\?)[^\s\"']+")  # a signed URL carries its secret there
_SECRET_KEY = re.compile(r"(api_?key|password|secret|(\.|access_|api_|auth_|hf_)token)$", re.IGNORECASE)
_HIDDEN = "***"


def redact(text: str, secrets: Iterable[str] = ()) -> str:
    """Hide these secrets, and the credentials and the query of every URL."""
    for secret in secrets:
        if secret:
            text = text.replace(secret, _HIDDEN)
    text = _URL_CREDENTIALS.sub(f"{_HIDDEN}@", text)
    return _URL_QUERY.sub(rf"\1{_HIDDEN}", text)


def job_params(job: Job) -> dict[str, Any]:
    """Return the keys of a job that have a value, as a tracker is given them."""
    keys = dotted(job.model_dump(mode="json"))
    return as_params({key: value for key, value in keys if value not in (None, "", [], {})})


def as_params(values: Mapping[str, Any]) -> dict[str, Any]:
    """Return the values as numbers and strings, with their secrets hidden."""
    params = {}
    for key, value in values.items():
        if isinstance(value, list) and len(value) == 1:
            (value,) = value
        if isinstance(value, list | dict):
            value = json.dumps(value, ensure_ascii=False)
        if isinstance(value, str):
            value = _HIDDEN if _SECRET_KEY.search(key) else redact(value)
        params[key] = value
    return params


def first_step_time(run: Location) -> float | None:
    """Return the time of the first logged step, which changes when a run starts over."""
    first = next(each_line(run / METRICS, quietly=True), None)
    return StepMetrics.from_json(first).time if first else None


def rows_from(run: Location, step: int, batch_size: int) -> Iterator[list[MetricsRow]]:
    """Yield the rows from `step` on, in batches. The run may be writing its logs meanwhile.

    A roll-back in the middle of the reading can look like a gap, so the rows end before any gap but the first. Call
    this again from the last row until nothing new comes.
    """
    steps = _steps_from(run, step)
    evaluations: dict[int, Evaluated] | None = None
    while batch := list(itertools.islice(steps, batch_size)):
        # The steps end where their log did when the first was read. The events are read after that, so they hold the
        # evaluation of every step but perhaps the last.
        if evaluations is None:
            evaluations = _evaluations_from(run, step)
        yield [_row(metrics, evaluations.get(metrics.step)) for metrics in batch]


def final_values(run: Location) -> dict[str, float]:
    """Return the scores of the finished model, and the counts of its run."""
    result = read_result(run)
    if result is None:
        return {}
    values = {f"final/{name}": getattr(result, name) for name in _FINAL_COUNTS} if result.steps else {}
    for split, scores in result.metrics.items():
        values |= {f"final/{split}/{name}": value for name, value in scores.items()}
    return {key: value for key, value in values.items() if value is not None}


def _steps_from(run: Location, step: int) -> Iterator[StepMetrics]:
    start = offset_after(GrowingFile(run / METRICS), step - 1) if step > 1 else 0
    previous = step
    for line in each_line(run / METRICS, start, quietly=True):
        metrics = StepMetrics.from_json(line)
        if previous > step and metrics.step != previous + 1:
            return
        if metrics.step >= step:
            previous = metrics.step
            yield metrics


def _evaluations_from(run: Location, step: int) -> dict[int, Evaluated]:
    """Return the latest evaluation of each step from `step` on."""
    found: dict[int, Evaluated] = {}
    last_that_stands = math.inf
    for _, line in backwards(GrowingFile(run / EVENTS), quietly=True):
        event = parse_event(line)
        if isinstance(event, Extended):
            last_that_stands = min(last_that_stands, event.step)
        elif isinstance(event, Evaluated) and event.step <= last_that_stands:
            if event.step < step:
                break
            found.setdefault(event.step, event)
    return found


def _row(metrics: StepMetrics, evaluation: Evaluated | None) -> MetricsRow:
    values = {f"train/{name}": getattr(metrics, name) for name in _STEP_METRICS}
    if evaluation:
        values |= {f"dev/{name}": value for name, value in evaluation.metrics.items()}
    finite = {key: value for key, value in values.items() if value is not None}
    return MetricsRow(metrics.step, metrics.time, finite, evaluated=evaluation is not None)
