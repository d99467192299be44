"""What a finished sweep says of itself, and its winners as files."""

import dataclasses
from dataclasses import dataclass
from typing import Any

from raytrain.config.loading import dump_tree, parse_job
from raytrain.runs.layout import JOB, PROVENANCE, RESULT
from raytrain.runs.result import read_result
from raytrain.runs.writer import RESULT_FORMAT
from raytrain.storage import Location
from raytrain.sweep.state import TRIALS, Setting, SweepState
from raytrain.sweep.trial_jobs import TrialJobs


@dataclass(frozen=True)
class Winner:
    values: dict[str, Any]
    metric: str
    mean: float
    """On dev, over the seeds."""
    spread: float | None
    """Their standard deviation."""
    trial: str
    """The seed that scored best on dev."""
    metrics: dict[str, dict[str, float | None]]
    """That trial's, by split."""
    job: str
    model: str


@dataclass(frozen=True)
class SweepResult:
    name: str
    folder: str
    trials: list[dict[str, Any]]
    """`name`, `variant`, `values`, `seed`, `status`, `steps`, `dev`, `error` and `parent` of each."""
    best: Winner | None
    """None if there are variants."""
    winners: dict[str, Winner]
    """By variant."""


def conclude(recipes: TrialJobs, record: SweepState) -> SweepResult:
    """Put each winner's job and model in place, then write `result.json`."""
    rankings = {variant: record.ranked(variant) for variant in recipes.sweep.each_variant}
    winners = {variant: _crown(recipes, record, ranked[0]) for variant, ranked in rankings.items() if ranked}
    best = winners.pop("", None)
    result = SweepResult(record.name, str(recipes.folder), record.rows(), best, winners)
    stored = dataclasses.asdict(result)
    stored |= {"best": stored["best"] or stored["winners"] or None, "format_version": RESULT_FORMAT}
    (recipes.folder / RESULT).write_json({key: stored[key] for key in stored if key not in ("folder", "winners")})
    return result


def _crown(recipes: TrialJobs, record: SweepState, setting: Setting) -> Winner:
    goal, trial = record.goals[setting.variant], record.best_trial(setting)
    run, home = recipes.folder / TRIALS / trial.name, recipes.folder
    home = home / setting.variant if setting.variant else home
    if (home / "model" / PROVENANCE).read() != (run / "model" / PROVENANCE).read():
        (run / "model").copy_to(home / ".model")  # it may be being served
        (home / ".model").move_to(home / "model")
    (home / JOB).write(dump_tree(_job_file(recipes, setting, trial.seed, run)).encode())
    result = read_result(run)
    assert result and setting.score is not None
    places = str(home / JOB), str(home / "model")
    return Winner(setting.values, goal.metric, setting.score, setting.spread, trial.name, result.metrics, *places)


def _job_file(recipes: TrialJobs, setting: Setting, seed: int, run: Location) -> dict[str, Any]:
    """Whole, with absolute paths, so that it runs from anywhere."""
    jobs, ran = recipes.jobs(setting.variant, setting.values, seed), (run / JOB).read() or b""
    every = parse_job(ran.decode(), str(run)).train.eval_every  # a scheduler sets it
    trees = {}
    for job in jobs:
        if job.stage == (recipes.sweep.stage or jobs[-1].stage):
            job = job.with_values("train", eval_every=every)
        trees[job.stage] = job.model_dump(mode="json", exclude_defaults=True, exclude={"name", "storage", "stage"})
    top = {"name": "-".join(filter(None, [recipes.sweep.name, setting.variant, "best"])), "storage": recipes.storage}
    return top | trees.get(None, {"stages": trees})
