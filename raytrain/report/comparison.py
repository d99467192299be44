"""Comparing runs in a table, with the mean and spread over seeds and the difference from a baseline."""

import csv
import dataclasses
import io
import os
import statistics
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field

import numpy as np

from raytrain.config.validation import suggest
from raytrain.data.spreadsheets import escape_formula
from raytrain.errors import InputError
from raytrain.report.intervals import Outcomes, Sample, interval
from raytrain.report.runs import StoredRun, find_run, runs_in, shown

NO_DIFFERENCE = "no clear difference"

_MOST_ROW_KEYS = 4


@dataclass(frozen=True)
class Cell:
    """The score of one setting in a comparison."""

    row: str
    column: str
    metric: str
    mean: float
    spread: float | None
    """The standard deviation over the seeds."""
    seeds: int
    runs: list[str]
    lower_is_better: bool
    difference: float | None = None
    """This mean minus that of the baseline in its column."""
    low: float | None = None
    high: float | None = None
    """The ends of that difference's 95% interval."""
    verdict: str | None = None
    """`baseline`, `better`, `worse` or `no clear difference`."""


@dataclass(frozen=True)
class Comparison:
    """A table of runs. `rows` and `columns` are the keys whose values name its rows and its columns."""

    rows: list[str]
    columns: list[str]
    split: str
    cells: list[Cell]
    notes: list[str] = field(default_factory=list)

    def csv(self) -> str:
        """Return a line for each cell. A text that a spreadsheet would run as a formula gets an apostrophe."""
        names = [each.name for each in dataclasses.fields(Cell) if each.name != "runs"]
        text = io.StringIO()
        writer = csv.writer(text)
        writer.writerow(["split", *names])
        writer.writerows([self.split, *(escape_formula(getattr(cell, name)) for name in names)] for cell in self.cells)
        return text.getvalue()


def compare(
    runs: Iterable[str | os.PathLike[str]],
    *,
    rows: Sequence[str] = (),
    columns: Sequence[str] = (),
    metric: str | None = None,
    split: str | None = None,
    baseline: str | None = None,
) -> Comparison:
    """Put runs, jobs with stages and sweeps side by side. `baseline` is the name of a row."""
    found = list({str(run.folder): run for each in runs for run in runs_in(find_run(each))}.values())
    finished = [run for run in found if run.result and run.result.metrics]
    if not finished:
        raise InputError("None of these runs has finished with a score on dev or test.")
    notes = []
    if len(finished) < len(found):
        notes.append(f"{len(found) - len(finished)} that did not finish, or have no scores, are left out.")
    if not split:
        split = "test" if all(run.result and "test" in run.result.metrics for run in finished) else "dev"
    rows, columns = _choose_keys(finished, list(rows), list(columns))
    cells = []
    for column, members in _grouped(finished, lambda run: _label(run, columns)).items():
        cells += _column(column, _grouped(members, lambda run: _label(run, rows)), metric, split, baseline, notes)
    if baseline is not None and all(cell.verdict != "baseline" for cell in cells):
        names = list(dict.fromkeys(cell.row for cell in cells))
        raise InputError(f"No row is called {baseline!r}. The rows are: {'; '.join(names)}.")
    return Comparison(rows, columns, split, cells, list(dict.fromkeys(notes)))


def _choose_keys(runs: list[StoredRun], rows: list[str], columns: list[str]) -> tuple[list[str], list[str]]:
    """Return the keys of the rows and of the columns, with defaults for those that were not given."""
    if not columns and "variant" not in rows and _variants_differ_in_data(runs):
        columns = ["variant"]
    if not rows:
        rows = [key for key in _differing_keys(runs) if key not in columns]
    if not rows and not columns:
        rows = ["name"]
    _refuse_unknown_keys([*rows, *columns], runs)
    if len(rows) > _MOST_ROW_KEYS and len({_setting(run) for run in runs}) == len(runs):
        rows = ["name"]
    return rows, columns


def _column(
    column: str,
    rows: dict[str, list[StoredRun]],
    metric: str | None,
    split: str,
    baseline: str | None,
    notes: list[str],
) -> list[Cell]:
    """Return the cells of one column, and add what the reader should know of them to `notes`."""
    runs = [run for members in rows.values() for run in members]
    metrics = {metric or str(run.job.train.metric) for run in runs}
    if len(metrics) > 1:
        raise InputError(
            f"These runs are scored by {' and '.join(sorted(metrics))}. Name one with --metric, or part them with "
            "--columns task."
        )
    if len({run.result.scale for run in runs if run.result}) > 1:
        raise InputError(
            "Language-model losses cannot be ranked across tokenizers or objectives, since a token is not the same "
            "amount of text in each. Compare the models on a task, or part them with --columns model."
        )
    (metric,) = metrics
    best = {row: _best_on_dev(members, metric, split, notes) for row, members in rows.items()}
    chosen = {row: seeds for row, seeds in best.items() if seeds}
    stored = {str(run.folder): Outcomes.of(run, split) for seeds in chosen.values() for run in seeds}
    if len({each.records for each in stored.values() if each}) > 1:
        advice = f"These runs were scored on different {split} records. Part them with --columns, such as data.{split}."
        if baseline is not None:
            raise InputError(advice)
        notes.append(advice)
    cells = {row: _cell(row, column, seeds, metric, split) for row, seeds in chosen.items()}
    base = next((row for row in cells if baseline is not None and _is_named(row, baseline)), None)
    if base is None:
        return list(cells.values())
    if not all(stored.values()):
        raise InputError(f"A run has lost its outcomes/{split}.json, which an interval is made from.")
    if any(cell.seeds == 1 for cell in cells.values()):
        notes.append("With one seed, an interval covers the choice of records but not the luck of training.")

    def sample(row: str) -> Sample:
        outcomes = [stored[str(run.folder)] for run in chosen[row]]
        resampled = [each.resampled(metric) for each in outcomes if each]
        return Sample([_score(run, split, metric) for run in chosen[row]], np.mean(resampled, axis=0))

    theirs = sample(base)
    return [
        dataclasses.replace(cell, verdict="baseline")
        if row == base
        else _with_verdict(cell, cells[base], sample(row), theirs)
        for row, cell in cells.items()
    ]


def _best_on_dev(runs: list[StoredRun], metric: str, split: str, notes: list[str]) -> list[StoredRun]:
    """Return the seeds of the best setting among these runs. Only dev scores decide which that is."""
    scored = [run for run in runs if not np.isnan(_score(run, split, metric))]
    notes += [f"{run.name} scored NaN, and is left out." for run in runs if run not in scored]
    settings = []
    for members in _grouped(scored, _setting).values():
        settings.append([same[0] for same in _grouped(members, lambda run: str(run.job.train.seed)).values()])
        if len(settings[-1]) < len(members):
            notes.append("Runs with the same job and seed count once.")
    if len(settings) < 2:
        return settings[0] if settings else []
    notes.append("Where a cell covers several settings, it shows the one with the best mean on dev.")
    sign = -1 if _lower_is_better(metric, scored[0]) else 1
    return max(
        settings, key=lambda seeds: (len(seeds), sign * statistics.fmean(_score(s, "dev", metric) for s in seeds))
    )


def _cell(row: str, column: str, seeds: list[StoredRun], metric: str, split: str) -> Cell:
    scores = [_score(run, split, metric) for run in seeds]
    spread = statistics.stdev(scores) if len(scores) > 1 else None
    names = [run.name for run in seeds]
    return Cell(
        row, column, metric, statistics.fmean(scores), spread, len(scores), names, _lower_is_better(metric, seeds[0])
    )


def _lower_is_better(metric: str, run: StoredRun) -> bool:
    return run.result is not None and metric in run.result.lower_is_better


def _with_verdict(cell: Cell, base: Cell, ours: Sample, theirs: Sample) -> Cell:
    low, high = interval(ours, theirs)
    clear = "better" if (low > 0) != cell.lower_is_better else "worse"
    verdict = clear if low > 0 or high < 0 else NO_DIFFERENCE
    return dataclasses.replace(cell, difference=cell.mean - base.mean, low=low, high=high, verdict=verdict)


def _score(run: StoredRun, split: str, metric: str) -> float:
    assert run.result
    if split not in run.result.metrics:
        raise InputError(f"{run.name} has no {split} scores. It has: {', '.join(run.result.metrics)}.")
    scores = run.result.metrics[split]
    if metric not in scores:
        raise InputError(f"{run.name} has no {metric}.{suggest(metric, scores)} It has: {', '.join(scores)}.")
    return np.nan if None in scores.values() else float(scores[metric] or 0)


def _differing_keys(runs: list[StoredRun]) -> list[str]:
    keys = dict.fromkeys(key for run in runs for key in run.setting)
    differing = [key for key in keys if len({shown(run.keys.get(key)) for run in runs}) > 1]
    one_setting_per_stage = len({_setting(run) for run in runs}) == len({run.job.stage for run in runs})
    return ["stage"] if "stage" in differing and one_setting_per_stage else differing


def _variants_differ_in_data(runs: list[StoredRun]) -> bool:
    data = {(run.job.task, run.job.data.root, run.job.data.dev or run.job.data.train) for run in runs}
    return "variant" in _differing_keys(runs) and len(data) > 1


def _refuse_unknown_keys(keys: list[str], runs: list[StoredRun]) -> None:
    known = {key for run in runs for key in run.keys}
    for key in keys:
        if key not in known:
            raise InputError(f"None of these runs has the key {key}.{suggest(key, known)}")


def _grouped(runs: Iterable[StoredRun], key: Callable[[StoredRun], str]) -> dict[str, list[StoredRun]]:
    groups = defaultdict(list)
    for run in runs:
        groups[key(run)].append(run)
    return groups


def _label(run: StoredRun, keys: Sequence[str]) -> str:
    return ", ".join(shown(run.keys.get(key)) for key in keys)


def _setting(run: StoredRun) -> str:
    return shown(run.setting)


def _is_named(row: str, baseline: str) -> bool:
    """`train.lr=1e-3` and `1e-3` both name the row `0.001`."""
    name = baseline.rpartition("=")[2]
    try:
        return float(row) == float(name)
    except ValueError:
        return row in (baseline, name)
