import json
import statistics
from pathlib import Path

import pytest
from ray.tune import ExperimentAnalysis

import raytrain
from raytrain import InputError, Stopped, TrainingError
from raytrain.config.stages import jobs_from
from raytrain.pipeline.launchers import in_this_process
from raytrain.pipeline.multi_stage import run_jobs
from raytrain.runs.callbacks import Callback
from tests.rigs import corpora
from tests.rigs.project import changed, losses, run, weights
from tests.rigs.sweeps import stopping_after, sweep_of, tune

RATES = {"train.lr": {"grid": [1e-6, 1e-2]}}


def file_of(result, trial, name):
    return Path(result.folder, "trials", trial, name)


def test_trials_are_ordinary_runs_and_the_winner_has_the_best_mean_on_dev(project):
    job = project.job()
    result = tune(sweep_of(project, job, space=RATES, seeds=[0, 1], metric="loss"))
    twins = {
        (lr, seed): changed(job, name=f"{lr}-{seed}", train__lr=lr, train__seed=seed, train__metric="loss")
        for lr in (1e-6, 1e-2)
        for seed in (0, 1)
    }
    scores = {key: run(twin).metrics["dev"]["loss"] for key, twin in twins.items()}
    assert {(trial["values"]["train.lr"], trial["seed"]): trial["dev"] for trial in result.trials} == scores
    best = [scores[1e-2, seed] for seed in (0, 1)]
    assert (result.best.values, result.best.mean) == ({"train.lr": 1e-2}, statistics.fmean(best))
    served = Path(result.best.model, "model.safetensors").read_bytes()
    assert served == weights(twins[1e-2, best.index(min(best))]) and raytrain.load(result.folder).labels
    assert Path(run(jobs_from(result.best.job)).model, "model.safetensors").read_bytes() == served

    stored = json.loads(Path(result.folder, "result.json").read_text())
    assert [trial["status"] for trial in stored["trials"]] == ["finished"] * 4 and stored["best"][
        "mean"
    ] == result.best.mean
    analysis = ExperimentAnalysis(result.folder)
    assert analysis.get_best_config("loss", "min") == {"train.lr": 1e-2, "seed": best.index(min(best))}
    assert sorted(analysis.dataframe()["loss"]) == sorted(scores.values())
    assert len(list(Path(result.folder).rglob("*.arrow"))) == 3 and not list(Path(result.folder).rglob("*.pkl"))


def test_test_scores_have_no_say(project):
    wrong = [row | {"label": "finance"} for row in corpora.classification(18, 2) if row["label"] != "finance"]
    job = project.job(rows=(48, 18, wrong), train__steps=40)
    result = tune(sweep_of(project, job, space=RATES))
    tests = [
        json.loads(file_of(result, each["name"], "result.json").read_text())["metrics"]["test"]
        for each in result.trials
    ]
    assert tests[0]["accuracy"] > tests[1]["accuracy"] and result.best.trial == "002-s0"


@pytest.mark.parametrize("search", ["random", "optuna"])
def test_a_stopped_sweep_resumes_to_the_same_trials(project, search):
    space = {"train.lr": {"loguniform": [1e-4, 1e-2]}, "train.betas": {"choice": [[0.9, 0.99], [0.8, 0.9]]}}
    sweep = sweep_of(project, project.job(train__steps=8, train__eval_every=2), space=space, trials=7, search=search)
    with pytest.raises(Stopped):
        tune(sweep, on_report=stopping_after(3))
    started = []
    result, whole = tune(sweep, started=started), tune(sweep, {"name": "whole"})
    assert result.trials == whole.trials and started == [f"00{n}-s0" for n in (4, 5, 6, 7)]
    assert '"resumed"' in file_of(result, "004-s0", "events.jsonl").read_text()


def test_a_sweep_grows_by_its_new_cells_alone(project, bucket):
    sweep, started = sweep_of(project, project.job(train__steps=2), space=RATES, storage=bucket), []
    tune(sweep)
    assert len(tune(sweep, started=started).trials) == 2 and not started
    tune(sweep, ["seeds=[0,1]"], started=started)
    assert started == ["001-s1", "002-s1"]
    result = tune(sweep, ["seeds=[0,1]", "space.train.lr={grid: [1e-6, 1e-3, 1e-2]}"], started=started)
    assert started[2:] == ["003-s0", "003-s1"] and raytrain.load(result.best.model).labels


def test_what_would_mix_two_experiments_is_refused(project):
    job = project.job(train__steps=2)
    sweep = sweep_of(project, job, space=RATES)
    tune(sweep)
    for override, said in {
        "seeds=[1]": "seed 0 is gone",
        "space.train.lr={grid: [0.01]}": "the option 1e-06 of train.lr is gone",
        "scheduler=asha": "scheduler has changed",
        "train.steps=3": "train.steps was 2 and is now 3",
        "metric=loss": "accuracy and by loss",
    }.items():
        with pytest.raises(InputError, match=said):
            tune(sweep, [override])
    with pytest.raises(InputError, match="holds a sweep"):
        run(changed(job, name="sweep"))
    project.write("train.jsonl", corpora.classification(47))
    with pytest.raises(InputError, match="the train data has changed"):
        tune(sweep)


def test_an_edit_to_a_named_option_is_refused(project):
    sweep = sweep_of(project, project.job(train__steps=2), space={"pace": {"grid": {"slow": None, "fast": None}}})
    options = sweep["space"]["pace"]["grid"]
    options["fast"] = {"train.lr": 0.01}
    tune(sweep)
    options["fast"] = {"train.lr": 0.02}
    with pytest.raises(InputError, match=r"train\.lr was 0\.01 and is now 0\.02"):
        tune(sweep)


def test_a_failed_trial_is_shown_and_the_rest_go_on(project):
    job, late = project.job(train__steps=6), project.folder / "late"
    sweep = sweep_of(
        project, job, space={"model": {"grid": [str(late), job.model]}, "train.lr": {"grid": [1e30, 1e-2]}}
    )
    result = tune(sweep)
    assert [trial["status"] for trial in result.trials[:2]] == ["failed"] * 2 and "no model folder" in result.trials[0][
        "error"
    ]
    assert result.trials[2]["dev"] is None and result.best.trial == "004-s0"
    late.symlink_to(job.model)
    assert tune(sweep).trials == result.trials
    assert tune(sweep, retry=True).trials[1]["status"] == "finished"
    with pytest.raises(TrainingError, match="No setting finished"):
        tune(sweep, ["name=none", "space.train.lr={grid: [1e30]}"])


def test_each_variant_has_its_own_job_metric_and_winner(project, tmp_path):
    tagging = type(project)(tmp_path / "tagging", project.models)
    variants = {
        "topics": {"train": {"steps": 4}},
        "names": {"job": str(tagging.job_file(tagging.job("ner"))), "metric": "loss"},
    }
    result = tune(sweep_of(project, project.job(), space=RATES, variants=variants))
    assert {name: winner.metric for name, winner in result.winners.items()} == {"topics": "accuracy", "names": "loss"}
    assert {(trial["variant"], trial["steps"]) for trial in result.trials} == {("topics", 4), ("names", 12)}
    assert raytrain.load(f"{result.folder}/names").labels == ("LOC", "PER")


def test_a_stage_that_trials_share_runs_once(project):
    job, started = project.job(train__steps=3), []
    stages = {"adapt": {"task": "mlm", "train": {"seed": 0}}, "aside": {}, "task": {"model": "@adapt"}}
    space = {"start": {"grid": {"general": {"stages.task.model": job.model}, "adapted": None}}}
    space["stages.task.train.lr"] = {"grid": [1e-9, 1e-2]}
    result = tune(
        sweep_of(project, project.staged(job, **stages), space=space, seeds=[0, 1], metric="loss"), started=started
    )
    assert len(started) == 9 and sum(name.startswith("shared-adapt-") for name in started) == 1
    again = run_jobs(jobs_from(result.best.job), Callback(), in_this_process)
    assert list(again.stages) == ["adapt", "aside", "task"] and again.metrics == result.best.metrics


def test_asha_stops_the_weak_and_gives_more_seeds_to_the_rest(project):
    job = project.job(train__steps=40)
    space = {"train.lr": {"grid": [1e-2, 1e-6, 1e-5, 3e-3]}}
    sweep = sweep_of(project, job, space=space, scheduler={"kind": "asha", "every": 0.25}, seeds=[0, 1], metric="loss")
    result = tune(sweep)
    found = {trial["name"]: (trial["status"], trial["steps"]) for trial in result.trials}
    assert found["002-s0"] == found["003-s0"] == ("pruned", 11) and "002-s1" not in found
    assert found["001-s0"] == found["001-s1"] == ("finished", 40)
    assert tune(sweep).trials == result.trials


def test_pbt_goes_on_from_a_winners_checkpoint_with_a_nudged_rate(project):
    job = project.job(train={"steps": 24, "batch_size": 8, "schedule": "constant", "warmup": 0})
    space = {"train.lr": {"loguniform": [1e-5, 2e-2]}}
    sweep = sweep_of(project, job, space=space, trials=3, scheduler={"kind": "pbt", "every": 0.33}, metric="loss")
    result = tune(sweep)
    trials = {trial["name"]: trial for trial in result.trials}
    assert sorted(trial["status"] for trial in result.trials) == ["finished"] * 3 + ["pruned"] * 2
    child = trials["004-s0"]
    steps = [
        [json.loads(line) for line in file_of(result, name, "metrics.jsonl").read_text().splitlines()]
        for name in (child["name"], child["parent"])
    ]
    assert steps[0][:9] == steps[1][:9] and steps[0][9]["loss"] == steps[1][9]["loss"]
    assert steps[0][9]["lr"] == child["values"]["train.lr"] != steps[1][9]["lr"]
    untouched = next(trial for trial in result.trials[:3] if trial["status"] == "finished")
    alone = changed(job, train__lr=untouched["values"]["train.lr"])
    run(alone)
    paused = file_of(result, untouched["name"], "metrics.jsonl").read_text().splitlines()
    assert [json.loads(line)["loss"] for line in paused] == losses(alone)

    with pytest.raises(Stopped):
        tune(
            sweep,
            ["name=broken"],
            on_report=lambda controller, _: len(controller.state.settings) > 3 and controller.stop(),
        )
    assert tune(sweep, ["name=broken"]).trials == result.trials


def test_no_setting_begins_once_the_time_is_spent(project):
    def an_hour_passes(controller, report):
        controller.state.seconds += 3600 * bool(report.ending)

    sweep = sweep_of(project, project.job(train__steps=2), space={"train.lr": {"uniform": [0.001, 0.01]}}, seeds=[0, 1])
    assert [trial["status"] for trial in tune(sweep, ["time=2.5h"], on_report=an_hour_passes).trials] == [
        "finished"
    ] * 4
    assert len(tune(sweep, ["time=4.5h"], on_report=an_hour_passes).trials) == 6


def test_what_cannot_be_ranked_is_refused_before_any_trial(project):
    models = {"model": {"grid": [str(project.models[kind]) for kind in ("bert", "roberta")]}}
    with pytest.raises(InputError, match="across tokenizers"):
        tune(sweep_of(project, project.job("mlm"), space=models))
    with pytest.raises(InputError, match="never on test"):
        tune(sweep_of(project, project.job(rows=(48, 0, 9)), space=RATES))
    with pytest.raises(InputError, match=r"^No data at"):
        tune(sweep_of(project, project.job(data__dev="gone.csv"), space=RATES))
    assert not list(project.folder.rglob("job.yaml"))


def test_language_models_are_ranked_on_a_vocabulary_that_they_share(project):
    stages = {"words": {"vocabulary": {"kind": "wordpiece", "size": 150}}, "adapt": {"model": "@words"}}
    job = project.staged(project.job("mlm", train__steps=2), **stages)
    with pytest.raises(InputError, match="across tokenizers"):
        tune(sweep_of(project, job, space={"stages.words.vocabulary.size": {"grid": [140, 150]}}))
    assert not list(project.folder.rglob("trials/*/job.yaml"))
    result = tune(sweep_of(project, job, space={"stages.adapt.train.lr": {"grid": [1e-6, 1e-2]}}))
    assert [trial["status"] for trial in result.trials] == ["finished"] * 2
