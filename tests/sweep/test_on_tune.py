"""Sweeps on real Ray Tune, each with an embedded cluster of its own."""

import json
import sys
from pathlib import Path

import psutil
import pytest
from ray.tune import ExperimentAnalysis, ResultGrid

import raytrain
from tests.rigs.background import Command
from tests.rigs.scripted import scripted
from tests.rigs.servers import wait_for
from tests.rigs.sweeps import HookLog, hparams_table, steps_by_trial, sweep_of

pytestmark = pytest.mark.own_cluster


def test_tunes_tools_work_while_a_sweep_runs_after_a_sigkill_and_after_it_resumes(project):
    slow, folder = project.write("slow", ""), project.folder / "runs/sweep"
    job = project.job(train__steps=400, train__micro_batch=8, train__eval_every=8, checkpoint={"every": 8, "keep": 99})
    task = scripted(job, slow_while=str(slow)).model_dump(include={"task", "options"}) | {"model": "@adapt"}
    stages = project.staged(job, adapt={"task": "mlm", "train": {"steps": 2}}, task=task)
    space = {"stages.task.train.lr": {"grid": [1e-6, 1e-2]}}
    sweep = sweep_of(project, stages, space=space, metric="loss")
    sweep |= {"parallel": 1, "callbacks": ["tests.rigs.sweeps:HookLog"]}
    command = [sys.executable, "-m", "raytrain", "tune", project.write("sweep.yaml", json.dumps(sweep))]
    config = {"stages.task.train.lr": 1e-6, "seed": 0}

    def calls(name, hook):
        file = folder / "tune" / name / "hooks.jsonl"
        lines = file.read_text().split("\n")[:-1] if file.exists() else []
        return [call for call in map(json.loads, lines) if call["hook"] == hook]

    def assert_the_first_trial_is_under_way():
        analysis = ExperimentAnalysis(folder)
        histories = steps_by_trial(analysis)
        steps = histories.pop("001-s0")
        assert steps and steps == list(range(8, steps[-1] + 1, 8)) and histories == {"002-s0": []}
        for grid in (ResultGrid(analysis), raytrain.result_grid(folder)):
            best = grid.get_best_result("loss", "min")
            assert best.config == config and Path(best.checkpoint.path, "manifest.json").is_file()
        assert json.loads((folder / "tune/001-s0/params.json").read_text()) == config
        assert (folder / "tune/001-s0/progress.csv").read_text().startswith("accuracy,macro_f1,matthews,loss,step,")
        ((values, metrics),) = hparams_table(folder / "trials")
        assert values == config and "dev/loss" in metrics

    with Command(*command, folder=project.folder) as first:
        first.until(lambda: calls("001-s0", "checkpoint"))
        assert_the_first_trial_is_under_way()

        lease = max((folder / "trials/001-s0/lease").iterdir())
        psutil.Process(json.loads(lease.read_text())["pid"]).kill()
        first.until(lambda: calls("001-s0", "recover"))
        results = len(calls("001-s0", "result"))
        first.until(lambda: len(calls("001-s0", "result")) > results)

        first.process.kill()
        wait_for(lambda: not first.survivors())
    assert_the_first_trial_is_under_way()

    slow.unlink()
    with Command(*command, folder=project.folder) as second:
        assert "sweep: 2 finished" in second.ends_with(0)
    whole = [*range(8, 401, 8), 400]
    assert steps_by_trial(ExperimentAnalysis(folder)) == {"001-s0": whole, "002-s0": whole}
    assert [call["result"]["step"] for call in calls("002-s0", "result")] == whole
    assert [len(calls("001-s0", hook)) for hook in ("start", "recover", "complete")] == [3, 1, 1]
    assert all(call["result"]["config"] == call["config"] == config for call in calls("001-s0", "result"))
    assert sorted(path.name for path in (folder / "tune").iterdir()) == ["001-s0", "002-s0"]
    best = json.loads((folder / "result.json").read_text())["best"]
    assert raytrain.result_grid(folder).get_best_result().checkpoint.path == f"{folder}/trials/{best['trial']}/model"
    assert len(hparams_table(folder / "trials")) == 2 and not list(folder.rglob("*.pkl"))


def test_pbt_in_a_bucket_with_callbacks_from_python_and_from_tunes_variable(project, bucket, monkeypatch):
    monkeypatch.setenv("RAY_TUNE_CALLBACKS", "tests.rigs.sweeps.HookLog")  # it would fail on the config of an actor
    job = project.job(train={"steps": 12, "batch_size": 8, "schedule": "constant", "warmup": 0})
    keys = {"trials": 2, "scheduler": {"kind": "pbt", "every": 0.5}, "metric": "loss", "storage": bucket, "parallel": 2}
    log = HookLog()
    result = raytrain.tune(
        sweep_of(project, job, space={"train.lr": {"loguniform": [1e-5, 2e-2]}}, **keys), callbacks=[log]
    )
    assert sorted(log.ended()) == ["001-s0", "002-s0", "003-s0"]
    grid = result.result_grid()
    for trial, shown in zip(result.trials, grid, strict=True):
        assert list(shown.metrics_dataframe["step"]) == ([6] if trial["status"] == "pruned" else [6, 12, 12])
        assert shown.config == trial["values"] | {"seed": 0} == log.of(trial["name"], "result")[-1]["config"]
        assert shown.metrics["loss"] == trial["dev"] == log.of(trial["name"], "result")[-1]["result"]["loss"]
    assert raytrain.load(f"s3://{grid.get_best_result().checkpoint.path}").labels
