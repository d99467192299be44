"""One HTML page for a run, a job with stages or a sweep, finished or not. It loads nothing from anywhere."""

import json
import os
from dataclasses import dataclass, field
from importlib.resources import files
from pathlib import Path
from typing import Any

import jinja2
from plotly.offline import get_plotlyjs

from raytrain.report import figures
from raytrain.report.history import evaluations, history_of
from raytrain.report.runs import StoredRun, find_run, runs_in, shown
from raytrain.runs.layout import STATUS
from raytrain.runs.status import read_status, stages_in
from raytrain.storage import Location, locate
from raytrain.sweep.state import Setting, SweepState


@dataclass(frozen=True)
class Block:
    """A chart, or a table whose first row is its headings."""

    title: str
    figure: Any = None
    table: list[list[Any]] | None = None
    narrow: bool = False


@dataclass(frozen=True)
class PageSection:
    """The part of the page for one run, one stage or one variant of a sweep."""

    title: str
    facts: list[str]
    blocks: list[Block] = field(default_factory=list)


def write_report(run: str | os.PathLike[str], output: str | os.PathLike[str] | None = None) -> str:
    """Write the page and return where. By default that is the run's folder or, for one in S3, the working folder."""
    folder = find_run(run)
    runs = {each.name: each for each in runs_in(folder)}
    if sweep := SweepState.read(folder):
        parts = [part for variant in sweep.goals for part in _variant_sections(sweep, variant, runs)]
    else:
        parts = [_run_section(each, each.job.stage or "") for each in runs.values()]
        parts += [
            PageSection(stage, ["pending"]) for stage in stages_in(folder) if f"{folder.name}/{stage}" not in runs
        ]
    pages = jinja2.Environment(autoescape=True, trim_blocks=True, lstrip_blocks=True)
    pages.filters["plain"] = lambda figure: json.loads(figure.to_json())
    page = pages.from_string((files(__package__) / "page.html").read_text(encoding="utf-8"))
    default: Location = folder / "report.html" if folder.path else locate(Path(f"{folder.name}.html"))
    target = locate(output) if output else default
    target.write(page.render(name=folder.name, parts=parts, plotly=get_plotlyjs()).encode())
    return str(target)


def _run_section(run: StoredRun, title: str) -> PageSection:
    job = run.job
    result = run.result
    blocks = []
    facts = [job.task, str(run.keys["model"]).removeprefix(f"{job.storage}/")]
    if (run.folder / STATUS).is_file():
        status = read_status(run.folder)
        facts.append(f"{status.state}: {status.message}" if status.message else status.state)
        if status.total_steps:
            facts += [f"step {status.step:,} of {status.total_steps:,}", f"preemptions: {status.preemptions:,}"]
            facts.append(f"steps redone: {status.steps_redone:,}")
        if status.preemptions and status.goodput:
            facts.append(f"goodput {status.goodput:.1%}")
    if result and result.metrics:
        names = list(next(iter(result.metrics.values())))
        rows = [[split, *(scores.get(name) for name in names)] for split, scores in result.metrics.items()]
        blocks.append(Block("Scores", table=[["", *names], *rows]))
    if history := history_of(run.folder, str(job.train.metric)):
        blocks.append(Block("Training", figures.progress(history, str(job.train.metric))))
    if result and result.comparison:
        blocks.append(Block("Quality against latency", figures.trade_off(result.comparison)))
    if result and result.confusions:
        split = list(result.confusions)[-1]
        blocks.append(Block(f"Confusions on {split}", figures.confusions(result.confusions[split])))
    if result and result.per_label:
        split = list(result.per_label)[-1]
        names = ["precision", "recall", "f1", "support"]
        weakest_first = sorted(result.per_label[split].items(), key=lambda item: item[1]["f1"])
        rows = [[label, *(scores[name] for name in names)] for label, scores in weakest_first]
        blocks.append(Block(f"Labels on {split}, weakest first", table=[["label", *names], *rows]))
    return PageSection(title, facts, blocks)


def _variant_sections(sweep: SweepState, variant: str, runs: dict[str, StoredRun]) -> list[PageSection]:
    metric = sweep.goals[variant].metric
    settings = sweep.leaderboard(variant)
    ranked = sweep.ranked(variant)
    trials = [trial for _, trial in sweep.trials(variant)]
    facts = [sweep.tally(variant)]
    if not settings:
        return [PageSection(variant, facts)]
    names = list(settings[0].values)
    table = [
        ["setting", *names, f"dev {metric}", "spread", "seeds", "steps", "status"],
        *map(_leaderboard_row, settings),
    ]
    best = [trial.name for trial in ranked[0].trials] if ranked else []
    drawn = [
        (trial.name, trial.state, evaluations(runs[trial.name].folder, metric, trial.step))
        for trial in trials
        if trial.name in runs
    ]
    blocks = [Block("Leaderboard", table=table), Block("Curves", figures.curves(drawn, metric, best))]
    for name in names:
        dimension = sweep.definition[f"space.{name}"]
        numeric = isinstance(dimension, dict)
        figure = figures.effect(name, settings, metric, numeric, log=numeric and "loguniform" in dimension)
        blocks.append(Block(f"Effect of {name}", figure, narrow=True))
    if failures := [[trial.name, trial.error.splitlines()[0]] for trial in trials if trial.error]:
        blocks.append(Block("Failures", table=[["trial", "reason"], *failures]))
    sections = [PageSection(variant, facts, blocks)]
    winner = sweep.best_trial(ranked[0]).name if ranked else None
    if winner in runs:
        sections.append(_run_section(runs[winner], f"Best: {winner}"))
    return sections


def _leaderboard_row(setting: Setting) -> list[Any]:
    scores = ["" if value is None else value for value in (setting.score, setting.spread, len(setting.scores) or None)]
    return [setting.name, *map(shown, setting.values.values()), *scores, setting.steps, setting.status]
