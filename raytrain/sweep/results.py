"""The result of a finished sweep, and the job file and model of each winner."""

import dataclasses
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from raytrain.config.loading import dump_tree, parse_job
from raytrain.runs.layout import JOB, PROVENANCE, RESULT
from raytrain.runs.result import RESULT_FORMAT, read_result
from raytrain.storage import Location, locate
from raytrain.sweep.state import TRIALS, Setting, SweepState
from raytrain.sweep.trial_jobs import TrialJobs

if TYPE_CHECKING:
    from ray.tune import ResultGrid


@dataclass(frozen=True)
class Winner:
    """The best setting of a sweep, or of one of its variants."""

    values: dict[str, Any]
    metric: str
    mean: float
    """The mean of its seeds' scores on dev."""
    spread: float | None
    """The standard deviation of those scores, or None for one seed."""
    trial: str
    """The name of the trial whose seed scored best on dev."""
    metrics: dict[str, dict[str, float | None]]
    """That trial's metrics, by split."""
    job: str
    model: str


@dataclass(frozen=True)
class SweepResult:
    """What `raytrain.tune` returns: every trial, and the winner or winners."""

    name: str
    folder: str
    trials: list[dict[str, Any]]
    """Each has `name`, `variant`, `values`, `seed`, `status`, `steps`, `dev`, `error` and `parent`."""
    best: Winner | None
    """The winner, or None if the sweep has variants."""
    winners: dict[str, Winner]
    """The winner of each variant."""

    def result_grid(self) -> "ResultGrid":
        """Return the trials as a `ray.tune.ResultGrid`, in which a finished trial's checkpoint is its model."""
        from raytrain.sweep.experiment.analysis import read_result_grid

        return read_result_grid(locate(self.folder))


def write_result(jobs: TrialJobs, state: SweepState) -> SweepResult:
    """Put each winner's job and model in place, then write `result.json`."""
    rankings = {variant: state.ranked(variant) for variant in jobs.sweep.each_variant}
    winners = {variant: publish_best(jobs, state, ranked[0]) for variant, ranked in rankings.items() if ranked}
    best = winners.pop("", None)
    result = SweepResult(state.name, str(jobs.folder), state.rows(), best, winners)
    fields = dataclasses.asdict(result)
    stored = {
        "name": result.name,
        "trials": fields["trials"],
        "best": fields["best"] or fields["winners"] or None,
        "format_version": RESULT_FORMAT,
    }
    (jobs.folder / RESULT).write_json(stored)
    return result


def publish_best(jobs: TrialJobs, state: SweepState, setting: Setting) -> Winner:
    """Copy the model of a setting's best seed to the sweep's folder, or its variant's, and write its job beside it."""
    trial = state.best_trial(setting)
    run = jobs.folder / TRIALS / trial.name
    target = jobs.folder / setting.variant if setting.variant else jobs.folder
    if (target / "model" / PROVENANCE).read() != (run / "model" / PROVENANCE).read():
        (run / "model").copy_to(target / ".model")  # the model that it replaces may be being served
        (target / ".model").move_to(target / "model")
    (target / JOB).write(dump_tree(_job_file(jobs, setting, trial.seed, run)).encode())
    result = read_result(run)
    assert result and setting.score is not None
    return Winner(
        values=setting.values,
        metric=state.goals[setting.variant].metric,
        mean=setting.score,
        spread=setting.spread,
        trial=trial.name,
        metrics=result.metrics,
        job=str(target / JOB),
        model=str(target / "model"),
    )


def _job_file(jobs: TrialJobs, setting: Setting, seed: int, run: Location) -> dict[str, Any]:
    """Return the keys of a trial's whole job, with absolute paths, so that it runs from anywhere."""
    stages = jobs.jobs(setting.variant, setting.values, seed)
    stored = (run / JOB).read() or b""
    eval_every = parse_job(stored.decode(), str(run)).train.eval_every  # a scheduler sets it
    trees = {}
    for job in stages:
        if job.stage == (jobs.sweep.stage or stages[-1].stage):
            job = job.with_values("train", eval_every=eval_every)
        trees[job.stage] = job.model_dump(mode="json", exclude_defaults=True, exclude={"name", "storage", "stage"})
    top = {"name": "-".join(filter(None, [jobs.sweep.name, setting.variant, "best"])), "storage": jobs.storage}
    if None in trees:  # the job has no stages
        return top | trees[None]
    return top | {"stages": trees}
