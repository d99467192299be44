"""The facts, tables and charts that describe a run or a sweep. The report and the console both show these."""

import json
from dataclasses import dataclass, field
from typing import Any

import jinja2

from raytrain.report import figures
from raytrain.report.history import evaluations, history_of
from raytrain.report.runs import StoredRun, read_run, runs_in, shown
from raytrain.runs.layout import QUEUE, STATUS, TOPICS
from raytrain.runs.status import read_status, stages_in
from raytrain.storage import Location
from raytrain.storage.retries import in_parallel
from raytrain.sweep.state import TRIALS, Setting, SweepState

_QUICK_CURVES = 40
_TOPIC_SCORES = ("coherence", "mutual_information", "coverage")


@dataclass(frozen=True)
class Block:
    """A chart, or a table whose first row is its headings."""

    title: str
    figure: Any = None
    table: list[list[Any]] | None = None
    narrow: bool = False
    has_text: bool = False
    """Whether the table holds sentences, which are set to the left."""


@dataclass(frozen=True)
class PageSection:
    """The part of the page for one run, one stage or one variant of a sweep."""

    title: str
    facts: list[str]
    blocks: list[Block] = field(default_factory=list)


def sections_of(folder: Location, quick: bool = False) -> list[PageSection]:
    """Describe what is in a folder. If `quick`, long logs are sampled, and only a sweep's leading trials are drawn."""
    if sweep := SweepState.read(folder):
        return [part for variant in sweep.goals for part in _variant_sections(sweep, variant, folder, quick)]
    runs = {each.name: each for each in runs_in(folder)}
    parts = [_run_section(each, each.job.stage or "", quick) for each in runs.values()]
    return parts + [
        PageSection(stage, ["pending"]) for stage in stages_in(folder) if f"{folder.name}/{stage}" not in runs
    ]


def templates(*loaders: jinja2.BaseLoader) -> jinja2.Environment:
    """Return an environment that escapes all text, and in which `sections.html` can draw sections."""
    loader = jinja2.ChoiceLoader([*loaders, jinja2.PackageLoader(__package__)])
    pages = jinja2.Environment(loader=loader, autoescape=True, trim_blocks=True, lstrip_blocks=True)
    pages.filters["plain"] = lambda figure: json.loads(figure.to_json())
    return pages


def _run_section(run: StoredRun, title: str, quick: bool) -> PageSection:
    job = run.job
    result = run.result
    blocks = []
    facts = [job.task, _model_in_words(run)] if job.trains or job.model else [job.kind]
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
    if history := history_of(run.folder, str(job.train.metric), quick):
        if history.best:
            facts.append(f"best at step {history.best[0]:,}")
        blocks.append(Block("Training", figures.progress(history, str(job.train.metric))))
        if any(history.seconds.values()):
            blocks.append(Block("Where a step's time goes", figures.step_time(history.seconds)))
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
    if result and (topics := (run.folder / TOPICS).read_json()):
        facts += [f"{key.replace('_', ' ')} {topics[key]:.3f}" for key in _TOPIC_SCORES if key in topics]
        blocks += _topic_blocks(topics)
    return PageSection(title, facts, blocks)


def _topic_blocks(found: dict[str, Any]) -> list[Block]:
    topics = found["topics"]
    names = [name for name in ("topic", "words", "documents", "coherence", "label", "similarity") if name in topics[0]]
    rows = [[" ".join(each[name]) if name == "words" else each[name] for name in names] for each in topics]
    examples = [[each["topic"], text] for each in topics for text in each["examples"]]
    blocks = [
        Block("Documents by their main topic", figures.topic_sizes(topics)),
        Block("Topics", table=[names, *rows], has_text=True),
        Block("The most typical documents", table=[["topic", "text"], *examples], has_text=True),
    ]
    if len(found["tried"]) > 1:
        blocks.append(Block("Counts that were tried", table=[["topics", "coherence"], *found["tried"]], narrow=True))
    if uncovered := found.get("uncovered"):
        table = [["label"], *([label] for label in uncovered)]
        blocks.append(Block("Labels that are no topic's nearest", table=table, narrow=True))
    return blocks


def _model_in_words(run: StoredRun) -> str:
    model = str(run.keys["model"])
    return model.rpartition("/")[2] if f"/{QUEUE}/files/" in model else model.removeprefix(f"{run.job.storage}/")


def _variant_sections(sweep: SweepState, variant: str, folder: Location, quick: bool) -> list[PageSection]:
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
    begun = [trial for setting in settings for trial in setting.trials if trial.status != "pending" or trial.step]
    title = "Curves"
    if quick and len(begun) > _QUICK_CURVES:
        begun = [trial for place, trial in enumerate(begun) if place < _QUICK_CURVES or trial.status == "running"]
        title = f"Curves of the best {_QUICK_CURVES} trials, and of those that are running"
    scores = in_parallel(lambda trial: evaluations(folder / TRIALS / trial.name, metric, trial.step), begun, threads=16)
    drawn = [(trial.name, trial.state, dev) for trial, dev in zip(begun, scores, strict=True)]
    blocks = [Block("Leaderboard", table=table), Block(title, figures.curves(drawn, metric, best))]
    has_points = any(trial.status in ("finished", "pruned") for trial in trials)
    for name in names if has_points else ():
        dimension = sweep.definition[f"space.{name}"]
        numeric = isinstance(dimension, dict)
        figure = figures.effect(name, settings, metric, numeric, log=numeric and "loguniform" in dimension)
        blocks.append(Block(f"Effect of {name}", figure, narrow=True))
    if failures := [[trial.name, trial.error.splitlines()[0]] for trial in trials if trial.error]:
        blocks.append(Block("Failures", table=[["trial", "reason"], *failures]))
    sections = [PageSection(variant, facts, blocks)]
    winner = sweep.best_trial(ranked[0]).name if ranked else None
    if winner and (run := read_run(winner, folder / TRIALS / winner)):
        sections.append(_run_section(run, f"Best: {winner}", quick))
    return sections


def _leaderboard_row(setting: Setting) -> list[Any]:
    scores = ["" if value is None else value for value in (setting.score, setting.spread, len(setting.scores) or None)]
    return [setting.name, *map(shown, setting.values.values()), *scores, setting.steps, setting.status]
