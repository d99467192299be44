"""A sweep's trackers, with the real MLflow client on a folder."""

import pytest

from raytrain import InputError, Stopped
from raytrain.config.sweep import Sweep
from raytrain.config.validation import validate
from raytrain.sweep.trackers import SweepTrackers
from tests.rigs.sweeps import stopping_after, sweep_of, tune
from tests.rigs.trackers import MlflowStore

SPACE = {"train.lr": {"grid": [1e-3, 1e-2]}}


@pytest.fixture
def store(project, monkeypatch):
    return MlflowStore(project.folder / "mlruns", monkeypatch)


def test_mlflow_gets_each_trials_values_and_scores_in_one_run_across_a_resume(project, store):
    settings = {"tracking_uri": store.uri, "log_params_on_trial_end": False, "tags": {"team": "law"}}
    sweep = sweep_of(project, project.job(train__eval_every=4), space=SPACE, trackers={"mlflow": settings})
    with pytest.raises(Stopped):
        tune(sweep, on_report=stopping_after(1))
    before = store.runs("sweep")
    assert [run.info.status for run in before] == ["FINISHED", "KILLED"]
    result, runs = tune(sweep), store.runs("sweep")
    assert [run.info.run_id for run in runs] == [run.info.run_id for run in before]
    assert [run.data.params for run in runs] == [{"train.lr": rate, "seed": "0"} for rate in ("0.001", "0.01")]
    for run, trial in zip(runs, result.trials, strict=True):
        assert store.steps(run, "dev/accuracy") == [4, 8, 12] and store.steps(run) == list(range(1, 13))
        assert run.data.metrics["final/dev/accuracy"] == trial["dev"] and run.data.tags["team"] == "law"
        assert run.info.status == "FINISHED" and not store.client.list_artifacts(run.info.run_id)


def test_a_finished_sweep_fills_in_a_tracker_that_its_job_has_gained(project, store):
    job = project.job(train__steps=2).model_dump(mode="json", exclude_unset=True)
    tune(sweep_of(project, job, space=SPACE))
    for _ in range(2):
        tune(sweep_of(project, job | {"trackers": {"mlflow": {"tracking_uri": store.uri}}}, space=SPACE))
        found = [(run.info.run_name, run.info.status, store.steps(run)) for run in store.runs("sweep")]
        assert found == [("001-s0", "FINISHED", [1, 2]), ("002-s0", "FINISHED", [1, 2])]


def test_an_argument_that_the_callback_lacks_is_refused():
    with pytest.raises(InputError, match=r"unknown key trackers\.mlflow\.tracking_url.*tracking_uri"):
        SweepTrackers(validate(Sweep, {"job": "job.yaml", "trackers": {"mlflow": {"tracking_url": "x"}}}, "The sweep"))
