"""What Ray Tune's own readers, and a user's Tune callbacks, see of a sweep whose trials run in this process."""

import csv
import json
import math
import shutil
from pathlib import Path

import pytest
from pyarrow.fs import S3FileSystem
from ray.tune import Callback, ExperimentAnalysis, ResultGrid
from ray.tune.logger import CSVLoggerCallback, JsonLoggerCallback, TBXLoggerCallback

import raytrain
from raytrain import InputError, Stopped, TrainingError
from raytrain.storage import locate
from raytrain.sweep.callback import SweepCallback
from raytrain.sweep.runner import run_sweep
from raytrain.sweep.trial_jobs import TrialJobs
from raytrain.sweep.trial_runner import TrialReport
from tests.release.test_stored import stored  # noqa: F401 - a fixture
from tests.rigs.project import Killed
from tests.rigs.scripted import scripted
from tests.rigs.sweeps import HookLog, hparams_table, steps_by_trial, stopping_after, sweep_of, tune

RATES = {"train.lr": {"grid": [1e-6, 1e-2]}}
NAMED_LOG = HookLog()


class NeedsAnArgument(Callback):
    def __init__(self, channel):
        pass


class OwnCsvLogger(CSVLoggerCallback):
    pass


def small_job(project, **keys):
    return project.job(rows=(16, 6), **{"train__steps": 4, "train__eval_every": 2} | keys)


def test_each_evaluation_reaches_the_files_and_the_callbacks_as_it_happens(project):
    stages = {"adapt": {"task": "mlm"}, "task": {"model": "@adapt"}}
    space = {"stages.task.train.lr": RATES["train.lr"]}
    job = project.staged(small_job(project), **stages)
    sweep = sweep_of(project, job, space=space, variants={"law": {}}, metric="loss")
    folder, log, seen = project.folder / "runs/sweep", HookLog(), []

    def look(controller, report):
        if report.name == "law-002-s0":
            analysis = ExperimentAnalysis(folder)
            seen.append(steps_by_trial(analysis)[report.name])
            assert analysis.results[report.name]["loss"] == report.dev["loss"]
            assert len(log.steps(report.name)) == len(seen)

    result = tune(sweep, callbacks=[log, TBXLoggerCallback(), JsonLoggerCallback()], on_report=look)
    assert seen == [[2], [2, 4], [2, 4, 4]]
    names, config = ["law-001-s0", "law-002-s0"], {"stages.task.train.lr": 1e-2, "seed": 0, "variant": "law"}
    assert log.calls[0] == {"hook": "setup"} and log.calls[-1] == {"hook": "end", "trials": names}
    assert {call["trial"] for call in log.calls[1:-1]} == set(names), "the shared stage is no trial"
    calls = log.of("law-002-s0", "start", "result", "complete")
    assert [call["hook"] for call in calls] == ["start", "result", "result", "result", "complete"]
    assert all(call["config"] == config for call in calls)

    files = folder / "tune/law-002-s0"
    results = [json.loads(line) for line in (files / "result.json").read_text().splitlines()]
    assert results == [call["result"] for call in calls[1:4]]
    assert [each["done"] for each in results] == [False, False, True]
    metrics = {"accuracy", "macro_f1", "matthews", "loss"}
    assert set(results[0]) == metrics | {"step", "training_iteration", "trial_id", "done", "config"}
    rows = list(csv.DictReader((files / "progress.csv").read_text().splitlines()))
    assert [float(row["loss"]) for row in rows] == [each["loss"] for each in results]
    assert json.loads((files / "params.json").read_text()) == config
    assert list(files.glob("events.out.tfevents.*")) and not list(folder.rglob("*.pkl"))

    table = hparams_table(folder / "trials")
    (metrics,) = [metrics for values, metrics in table if values == config]
    assert len(table) == 2 and metrics["dev/loss"] == pytest.approx(results[1]["loss"])

    model = str(folder / "trials" / result.winners["law"].trial / "model")
    assert log.of(result.winners["law"].trial, "checkpoint")[-1]["path"] == model
    for best in (
        result.result_grid().get_best_result(),
        ResultGrid(ExperimentAnalysis(folder)).get_best_result("loss", "min"),
    ):
        assert (best.checkpoint.path, best.metrics["loss"]) == (model, result.winners["law"].mean)
        assert len(best.metrics_dataframe) == 3 and best.config["variant"] == "law"
        assert raytrain.load(best.checkpoint.path).labels


def test_a_trial_keeps_one_history_when_the_sweep_stops_resumes_and_grows(project):
    sweep = sweep_of(project, small_job(project, train__steps=8), space=RATES, scheduler={"kind": "asha", "every": 0.5})
    folder = project.folder / "runs/sweep"
    with pytest.raises(Stopped):
        tune(sweep, on_report=stopping_after(0))
    assert steps_by_trial(ExperimentAnalysis(folder)) == {"001-s0": [2], "002-s0": []}
    for begun, waiting in (raytrain.result_grid(folder), ResultGrid(ExperimentAnalysis(folder))):
        assert Path(begun.checkpoint.path, "manifest.json").is_file()
        assert (waiting.checkpoint, waiting.config) == (None, {"train.lr": 1e-2, "seed": 0})

    log = HookLog()
    tune(sweep, callbacks=[log])
    assert [call["result"]["training_iteration"] for call in log.of("001-s0", "result")] == [2, 3, 4, 5]
    log = HookLog()
    result = tune(sweep, ["seeds=[0,1]"], callbacks=[log])
    histories = steps_by_trial(ExperimentAnalysis(folder))
    assert list(histories) == [trial["name"] for trial in result.trials] == log.calls[-1]["trials"]
    assert histories["001-s0"] == histories["001-s1"] == [2, 4, 6, 8, 8]
    assert log.ended() == [name for name in histories if name.endswith("-s1")]


def test_heartbeats_are_no_results_and_a_redone_evaluation_replaces_the_first(project):
    def pool(driver):
        name = driver.next_run(lambda spec: True).name
        for step, score in [(0, None), (2, 0.1), (0, None), (4, 0.2), (6, 0.3), (4, 0.4), (0, None)]:
            driver.on_report(TrialReport(name, step=step, dev=score and {"accuracy": score}))
        raise Killed

    log = HookLog()
    with pytest.raises(Killed):
        run_sweep(TrialJobs(sweep_of(project, small_job(project))), SweepCallback(), pool, tune_callbacks=[log])
    assert [call["result"]["training_iteration"] for call in log.of("001-s0", "result")] == [1, 2, 3, 2]
    frame = ExperimentAnalysis(project.folder / "runs/sweep").trial_dataframes["001-s0"]
    assert list(frame["accuracy"]) == [0.1, 0.4]


def test_under_pbt_a_trial_ends_once_and_a_child_has_its_parents_history(project):
    job = project.job(train={"steps": 12, "batch_size": 8, "schedule": "constant", "warmup": 0})
    space, log = {"train.lr": {"loguniform": [1e-5, 2e-2]}}, HookLog()
    sweep = sweep_of(project, job, space=space, trials=2, scheduler={"kind": "pbt", "every": 0.5}, metric="loss")
    result = tune(sweep, callbacks=[log])
    child, analysis = result.trials[2], ExperimentAnalysis(result.folder)
    (loser,) = (trial["name"] for trial in result.trials if trial["status"] == "pruned")
    assert steps_by_trial(analysis) == {loser: [6], child["parent"]: [6, 12, 12], "003-s0": [6, 12, 12]}
    assert sorted(log.ended()) == ["001-s0", "002-s0", "003-s0"] and log.steps("003-s0") == [12, 12]
    assert analysis.get_all_configs()["003-s0"] == child["values"] | {"seed": 0}
    grid = result.result_grid()
    assert grid.num_terminated == 3 and all(Path(each.checkpoint.path).is_dir() for each in grid)


def test_a_pruned_trial_whose_score_became_nan_is_not_the_best(project):
    job = scripted(small_job(project, train__steps=8), scores=[0.9, None] + [0.5] * 4)
    sweep = sweep_of(project, job, space=RATES, scheduler={"kind": "asha", "every": 0.5})
    result = tune(sweep)
    assert [trial["status"] for trial in result.trials] == ["pruned", "finished"]
    for grid in (result.result_grid(), ResultGrid(ExperimentAnalysis(result.folder))):
        assert math.isnan(grid[0].metrics["accuracy"]) and grid[0].checkpoint
        assert grid.get_best_result("accuracy", "max").metrics["trial_id"] == "002-s0"
    assert "NaN" not in Path(result.folder, "tune/001-s0/result.json").read_text()


def test_a_failed_trial_has_its_error_until_it_is_retried(project):
    job, late, log = small_job(project), project.folder / "late", HookLog()
    sweep = sweep_of(project, job, space={"model": {"grid": [str(late), job.model]}})
    result = tune(sweep, callbacks=[log])
    assert [call["hook"] for call in log.of("001-s0", "start", "complete", "error")] == ["start", "error"]
    for grid in (result.result_grid(), ResultGrid(ExperimentAnalysis(result.folder))):
        assert grid.num_errors == 1 and "no model folder" in grid[0].error
    late.symlink_to(job.model)
    assert not tune(sweep, retry=True).result_grid().errors
    assert not list(Path(result.folder).rglob("error.txt"))


def test_a_sweep_in_a_bucket(project, bucket, s3_server, tmp_path):
    sweep = sweep_of(project, small_job(project, train__steps=8), space=RATES, storage=bucket, metric="loss")
    sweep["scheduler"] = {"kind": "asha", "every": 0.5}
    settings = s3_server.environment
    s3 = S3FileSystem(
        access_key=settings["AWS_ACCESS_KEY_ID"],
        secret_key=settings["AWS_SECRET_ACCESS_KEY"],
        region=settings["AWS_DEFAULT_REGION"],
        endpoint_override=f"127.0.0.1:{s3_server.port}",
        scheme="http",
    )
    path, folder, logs = f"{bucket.removeprefix('s3://')}/sweep", locate(bucket) / "sweep", [HookLog(), HookLog()]

    def look_and_stop(controller, report):
        assert steps_by_trial(ExperimentAnalysis(path, storage_filesystem=s3)) == {"001-s0": [2], "002-s0": []}
        controller.stop()

    with pytest.raises(Stopped):
        tune(sweep, callbacks=logs[:1], on_report=look_and_stop)
    result = tune(sweep, callbacks=logs[1:])
    analysis = ExperimentAnalysis(path, storage_filesystem=s3)
    assert steps_by_trial(analysis)["001-s0"] == [2, 4, 6, 8, 8]
    for number, grid in enumerate([result.result_grid(), ResultGrid(analysis)]):
        checkpoint = grid.get_best_result("loss", "min").checkpoint
        assert checkpoint.path == f"{path}/trials/{result.best.trial}/model"
        assert raytrain.load(checkpoint.to_directory(tmp_path / f"copy-{number}")).labels
    hooks = map(json.loads, (folder / "tune/001-s0/hooks.jsonl").read().splitlines())
    assert list(hooks) == [call for log in logs for call in log.calls if call.get("trial") == "001-s0"]
    state, secret = (folder / "experiment_state-sweep.json").read().decode(), settings["AWS_SECRET_ACCESS_KEY"]
    assert secret not in state and secret.encode().hex() not in state


def test_a_sweep_that_the_release_began_keeps_its_results_and_their_keys(stored):  # noqa: F811
    folder = stored / "runs/sweep"
    released = [json.loads(line) for line in (folder / "tune/001-s0/result.json").read_text().splitlines()]
    assert [len(each.metrics_dataframe) for each in raytrain.result_grid(folder)] == [3, 1, 0]
    tune(stored / "sweep.yaml")
    assert steps_by_trial(ExperimentAnalysis(folder)) == {f"00{n}-s0": [3, 6, 6] for n in (1, 2, 3)}
    now = [json.loads(line) for line in (folder / "tune/001-s0/result.json").read_text().splitlines()]
    assert [{key: each[key] for key in released[0]} for each in now] == released


def test_the_grid_needs_none_of_tunes_files_and_follows_a_folder_that_has_moved(project):
    sweep = sweep_of(project, small_job(project), space=RATES)
    folder = Path(tune(sweep).folder)
    shutil.rmtree(folder / "tune")
    (folder / "experiment_state-sweep.json").write_text("not for raytrain to load")
    moved = shutil.copytree(folder, project.folder / "moved")
    grid = raytrain.result_grid(moved)
    assert [each.checkpoint.path for each in grid] == [f"{moved}/trials/00{n}-s0/model" for n in (1, 2)]
    assert list(grid.get_dataframe()["config/train.lr"]) == [1e-6, 1e-2]
    tune(sweep)
    assert steps_by_trial(ExperimentAnalysis(folder)) == {"001-s0": [2, 4, 4], "002-s0": [2, 4, 4]}
    with pytest.raises(InputError, match="There is no sweep at"):
        raytrain.result_grid(moved / "trials/001-s0")


def test_a_large_state_file_is_written_less_often_but_always_at_the_end(project, monkeypatch):
    monkeypatch.setattr("raytrain.sweep.experiment.publisher._SMALL_STATE_BYTES", 0)
    monkeypatch.setattr("raytrain.sweep.experiment.publisher._STATE_BYTES_PER_SECOND", 1)
    state, versions = project.folder / "runs/sweep/experiment_state-sweep.json", set()
    result = tune(sweep_of(project, small_job(project)), on_report=lambda *_: versions.add(state.read_text()))
    assert len(versions) == 1 and ExperimentAnalysis(result.folder).results["001-s0"]["done"]


def test_a_callback_that_raises_stops_the_sweep_once_its_trials_have_saved(project, monkeypatch):
    class Broken(Callback):
        def on_trial_result(self, iteration, trials, trial, result, **info):
            raise KeyError("f1")

    sweep = sweep_of(project, small_job(project, train__steps=8), scheduler={"kind": "asha", "every": 0.5})
    with pytest.raises(TrainingError, match=r"callback Broken failed in on_trial_result: KeyError\('f1'\)") as raised:
        tune(sweep, callbacks=[Broken(), log := HookLog()])
    assert isinstance(raised.value.__cause__, KeyError) and log.steps("001-s0") == [2]
    assert raytrain.status(project.folder / "runs/sweep/trials/001-s0").checkpoint_step == 3

    monkeypatch.setenv("RAY_TUNE_CALLBACKS", "tests.rigs.sweeps.HookLog")
    result = tune(sweep, [f"callbacks=[{__name__}:NAMED_LOG]"])
    assert NAMED_LOG.steps("001-s0") == [4, 6, 8, 8]
    assert Path(result.folder, "tune/001-s0/hooks.jsonl").read_text().count('"complete"') == 2


@pytest.mark.parametrize(
    ("named", "given", "said"),
    [
        (["no_such_module:Log"], [], "Cannot import the callback no_such_module:Log"),
        (["json:Missing"], [], "Cannot import the callback json:Missing"),
        (["json:JSONDecoder"], [], "neither a subclass nor an instance"),
        ([f"{__name__}:NeedsAnArgument"], [], "channel.*name an instance"),
        ([], [HookLog], "got the class HookLog"),
        ([], HookLog(), "expected a list"),
        ([], [OwnCsvLogger()], "would write over"),
    ],
)
def test_a_bad_callback_is_refused_before_anything_is_written(project, named, given, said):
    with pytest.raises(InputError, match=said):
        raytrain.tune(sweep_of(project, small_job(project), callbacks=named), callbacks=given)
    assert not (project.folder / "runs").exists()
