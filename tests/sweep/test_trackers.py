"""Ray's own callback and the real MLflow client, on a folder."""

from types import SimpleNamespace

import pytest

from raytrain import InputError
from raytrain.config.sweep import Sweep
from raytrain.sweep.tune.trackers import trackers_of
from tests.rigs.sweeps import sweep_of, tune


class TuneTrial(SimpleNamespace):
    __hash__ = object.__hash__

    def __str__(self):
        return self.trial_id


def test_mlflow_gets_each_trials_values_and_scores_and_no_files(project, monkeypatch):
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    monkeypatch.setenv("MLFLOW_ALLOW_FILE_STORE", "true")
    from mlflow import MlflowClient

    store = (project.folder / "mlruns").as_uri()
    sweep = sweep_of(project, project.job(train__eval_every=4), space={"train.lr": {"grid": [1e-3, 1e-2]}})
    (tracker,) = trackers_of(Sweep(**sweep, trackers={"mlflow": {"tracking_uri": store}}))
    orders, trials = {}, {}

    def on_report(controller, report):
        orders.update(controller.running)
        trial = trials.setdefault(report.name, TuneTrial(trial_id=report.name, config={"parcel": "secret"}))
        tracker.hear(trial, orders[report.name], report)

    result, client = tune(sweep, on_report=on_report), MlflowClient(store)
    runs = client.search_runs([client.get_experiment_by_name("sweep").experiment_id], order_by=["start_time"])
    assert [run.data.params for run in runs] == [{"train.lr": rate, "seed": "0"} for rate in ("0.001", "0.01")]
    for run, trial in zip(runs, result.trials, strict=True):
        history = client.get_metric_history(run.info.run_id, "dev/accuracy")
        assert {point.step for point in history} == {4, 8, 12} and history[-1].value == trial["dev"]
        assert run.info.status == "FINISHED" and not client.list_artifacts(run.info.run_id)


def test_an_argument_that_the_callback_lacks_is_refused():
    with pytest.raises(InputError, match=r"trackers\.mlflow: .*tracking_url"):
        trackers_of(Sweep(job="job.yaml", trackers={"mlflow": {"tracking_url": "x"}}))
