import json
import math

import pytest
from scipy import stats

from raytrain import InputError
from raytrain.config.sweep import Scheduler, Sweep
from raytrain.sweep.schedulers import Asha, Pbt, rung_steps
from raytrain.sweep.search import next_values
from raytrain.sweep.state import Metric, SweepState, Trial
from raytrain.sweep.trial_jobs import TrialJobs

HIGH = Metric("accuracy", False)
RATE = {"train.lr": {"loguniform": [1e-6, 1e-1]}}


@pytest.fixture
def file(project):
    project.write("jobs/job.yaml", "task: classification\nmodel: m\ndata: {train: a.csv}\ntrain: {lr: 0.1}\n")
    return lambda **keys: project.write("sweeps/s.yaml", json.dumps({"job": "../jobs/job.yaml"} | keys))


def test_a_path_starts_where_it_was_written(project, file, monkeypatch):
    monkeypatch.chdir(project.folder)
    sweep = file(
        set={"data": {"dev": "b.csv"}, "train.clip": 2}, variants={"v": {"train.clip": 3, "data.test": "x.csv"}}
    )
    (job,) = TrialJobs(sweep, ["variants.v.data.test=c.csv"]).jobs("v", {}, 7)
    paths = [str(project.folder / name) for name in ("jobs/a.csv", "sweeps/b.csv", "c.csv")]
    assert [*job.data.train, *job.data.dev, *job.data.test] == paths and (job.train.clip, job.train.seed) == (3, 7)
    jobs = TrialJobs(sweep, ["train.clip=4", "storage=runs"])
    assert jobs.jobs("v", {}, 0)[0].train.clip == 4 and jobs.folder.path == project.folder / "runs" / "s"


@pytest.mark.parametrize(
    ("keys", "said"),
    [
        ({"space": {"train.learning_rate": {"grid": [1, 2]}}}, "Did you mean train.lr"),
        ({"space": {"train.lr": {"grid": [1, -1]}}}, "train.lr: input should be greater than 0"),
        ({"space": {"train.lr": [1, 2]}}, "expected one of grid"),
        ({"space": {"train.lr": {"loguniform": [0, 1]}}}, "above 0"),
        ({"space": {"train.lr": {"grid": [1, 1]}}}, "twice"),
        ({"space": {"train.seed": {"grid": [1, 2]}}}, "own key seeds"),
        ({"space": RATE}, "set a budget"),
        ({"space": RATE | {"train.clip": {"grid": [1, 2]}}, "trials": 5}, "multiple of 2"),
        ({"space": RATE, "trials": 10_000, "seeds": [0, 1]}, "the limit"),
        ({"space": {"train.batch_size": {"randint": [1, 9]}}, "trials": 4, "scheduler": "pbt"}, "pbt needs a range"),
        ({"trails": 3}, "Did you mean trials"),
        ({"time": 30}, "a duration"),
        ({"variants": {"trials": {}}}, "none of"),
        ({"callbacks": ["my callbacks.py"]}, "callbacks: expected a list of import paths"),
        ({"task": "ner"}, "is a job file"),
        ({"job": "missing.yaml"}, "Cannot read the job file"),
        (
            {"set": {"stages": {"a": {"train": {"lr": 1}}}}, "space": RATE, "trials": 2},
            "there is no stage a",
        ),
    ],
)
def test_a_mistake_is_named(file, keys, said):
    with pytest.raises(InputError, match=said):
        TrialJobs(file(**keys))


def test_a_key_that_a_stage_overrides_is_not_swept_in_vain(project, file):
    project.write("jobs/job.yaml", "task: ner\nmodel: m\ndata: {train: a}\nstages: {a: {train: {lr: 1}}}\n")
    with pytest.raises(InputError, match=r"changes nothing.*stages\.NAME\.train\.lr"):
        TrialJobs(file(space=RATE, trials=2))


def searched(score=lambda values: 0.0, **keys):
    sweep, state = Sweep(job="job", **keys), SweepState("s", {}, {"": HIGH})
    while (values := next_values(sweep, state, "")) is not None:
        trial = state.add_setting("", values).add_trial(0)
        trial.status, trial.dev = "finished", score(values)
    return [setting.values for setting in state.settings]


def test_random_draws_follow_their_distribution_and_more_trials_keep_the_first():
    drawn = searched(space=RATE, trials=200)
    assert stats.kstest([math.log10(each["train.lr"]) for each in drawn], stats.uniform(-6, 5).cdf).pvalue > 0.01
    assert searched(space=RATE, trials=9) == drawn[:9] != searched(space=RATE, trials=9, search_seed=1)


def test_cells_of_a_grid_meet_the_same_draws_and_no_setting_comes_twice():
    drawn = searched(space=RATE | {"model": {"grid": ["a", "b"]}}, trials=6)
    assert [each["model"] for each in drawn] == ["a", "b"] * 3 and len({each["train.lr"] for each in drawn}) == 3
    assert len(searched(space={"a": {"choice": [1, 2]}, "b": {"randint": [1, 3]}}, trials=50)) == 6


def test_optuna_closes_in_on_the_best():
    def miss(values):
        return abs(math.log10(values["train.lr"]) + 2)

    guided, blind = (searched(lambda v: -miss(v), space=RATE, trials=30, search=kind) for kind in ("optuna", "random"))
    assert sum(map(miss, guided[10:])) < 0.6 * sum(map(miss, blind[10:]))


def at_rungs(*scores):
    return [Trial(str(number), 0, rungs=list(each)) for number, each in enumerate(scores)]


def test_a_rung_lets_the_best_third_through():
    trials = at_rungs([0.5], [0.4], [0.6], [0.55], [None], [0.1, 0.9])
    stopped = [Asha(HIGH, 3).should_stop(trial, trials[: n + 1]) for n, trial in enumerate(trials)]
    assert stopped == [False, True, False, False, True, False]
    assert not Asha(Metric("loss", True), 3).should_stop(trials[1], trials[:2])
    assert rung_steps(Scheduler(kind="asha"), 1128) == [113, 339] and rung_steps(Scheduler(kind="pbt"), 10) == [3, 6, 9]


def test_pbt_replaces_only_by_something_better():
    trials = at_rungs([0.3], [0.9], [None], [0.5], [0.8], [0.2])
    pbt = Pbt(HIGH, 3)
    assert [(loser.name, winner.name) for loser, winner in pbt.exploit(trials)] == [("2", "1"), ("5", "4")]
    assert not pbt.exploit(at_rungs([0.5], [0.5])) and not pbt.exploit(at_rungs([0.5]))
