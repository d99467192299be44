"""A `wsd` run that is made longer ends as the longer job would have, whatever state it was in."""

import shutil

import pytest
import torch
import transformers

import raytrain
from raytrain import InputError, Stopped
from raytrain.config.stages import jobs_from
from raytrain.config.train import Train
from raytrain.pipeline.launchers import in_this_process
from raytrain.pipeline.multi_stage import run_jobs
from raytrain.report.history import evaluations
from raytrain.runs import manifest
from raytrain.storage import locate
from raytrain.storage.local import LocalLocation
from raytrain.training.optim.schedules import learning_rate
from tests.rigs.project import Killed, Killer, Recorder, changed, folder_of, lines, run, stopping_when, weights
from tests.rigs.sweeps import sweep_of, tune
from tests.rigs.threads import ThreadCluster, Worker, once


@pytest.fixture
def job(project):
    """Its cool-down is steps 9 and 10."""
    return project.job(train__schedule="wsd", train__warmup=2, train__steps=10, train__eval_every=4, train__exact=True)


def assert_as_the_longer_job(longer, result):
    fresh = changed(longer, name="fresh", cluster__workers=1)
    expected = run(fresh)
    assert weights(longer) == weights(fresh)
    assert (result.steps, result.best_step, result.metrics) == (expected.steps, expected.best_step, expected.metrics)
    for key in ("step", "loss", "lr"):
        assert [line[key] for line in lines(longer)] == [line[key] for line in lines(fresh)]
    ours, theirs = (evaluations(locate(each.storage) / each.path, "loss", result.steps) for each in (longer, fresh))
    assert ours == theirs


def test_the_rates_are_those_of_transformers_and_the_default_warm_up_is_in_steps():
    train = Train.model_validate({"schedule": "wsd", "lr": 1.0})
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=1.0)
    theirs = transformers.get_wsd_schedule(optimizer, 20, 21, num_stable_steps=60, decay_type="linear").lr_lambdas[0]
    assert [learning_rate(train, step, 100) for step in range(1, 101)] == pytest.approx(
        list(map(theirs, range(1, 101)))
    )
    assert (train.warmup, Train().warmup) == (20, 0.06)


@pytest.mark.parametrize("keys", [{"train__keep_best": False}, {"train__metric": "loss"}, {"lora": {"rank": 2}}])
def test_a_finished_run_twice(job, keys):
    job = changed(job, checkpoint={"every": 1, "keep": 1}, **keys)
    first = run(job)
    shorter = weights(job)
    run(changed(job, train__steps=11))
    longer, callback = changed(job, train__steps=None, train__epochs=3), Recorder()
    result = run(longer, callback)
    assert_as_the_longer_job(longer, result)
    assert [each["step"] for each in callback.events if each["event"] in ("extended", "resumed")] == [8, 8]
    assert result.steps_redone == 0 and raytrain.status(result.folder).total_steps == 18
    kept = folder_of(job) / "model-10"
    assert (kept / "model.safetensors").read_bytes() == shorter and (folder_of(job) / "model-11").is_dir()
    assert raytrain.load(kept).evaluate(f"{job.data.root}/test.jsonl").metrics == pytest.approx(first.metrics["test"])


@pytest.mark.parametrize(("step", "how"), [(3, "stop"), (3, "kill"), (9, "stop"), (9, "kill")])
def test_an_unfinished_run_before_its_cool_down_or_in_it(job, step, how):
    job = changed(job, train__keep_best=False)
    with pytest.raises((Stopped, Killed)):
        if how == "kill":
            run(job, Killer(step))
        run(job, launcher=stopping_when(lambda status: status.step >= step))
    longer = changed(job, train__steps=16)
    assert_as_the_longer_job(longer, run(longer))
    assert not list(folder_of(job).glob("model-*"))


def test_a_language_model_in_a_bucket(project, bucket):
    job = project.job("clm", storage=bucket, train__schedule="wsd", train__warmup=2, train__keep_best=False)
    run(job)
    shorter, longer = weights(job), changed(job, train__steps=20)
    assert_as_the_longer_job(longer, run(longer))
    assert (locate(bucket) / "run" / "model-12" / "model.safetensors").read() == shorter


def test_the_checkpoint_before_the_cool_down_outlives_its_writer(job):
    job = changed(job, cluster__workers=[1, 2], train__keep_best=False)
    run(job, launcher=ThreadCluster(2, once("save", Worker.die, step=8)))
    assert sorted(map(manifest.step_of, manifest.list_checkpoints(locate(folder_of(job)) / "checkpoints"))) == [8, 10]
    longer = changed(job, train__steps=14)
    assert_as_the_longer_job(longer, run(longer, launcher=ThreadCluster(2)))


def test_a_kill_at_any_change_to_the_folder_loses_neither_model(job, monkeypatch, tmp_path):
    job = changed(job, train__keep_best=False)
    run(job)
    shorter, longer = weights(job), changed(job, train__steps=12)
    run(fresh := changed(longer, name="fresh"))
    saved = shutil.copytree(folder_of(job), tmp_path / "saved")
    delete = LocalLocation.delete
    for name in ("model-10", "result.json", "trackers", "manifest.json", "step-000000010", "model"):
        shutil.rmtree(folder_of(job))
        shutil.copytree(saved, folder_of(job))

        def dying(location, name=name):
            delete(location)
            if location.name == name or (location.name.startswith(f"{name}-") and name.startswith("step")):
                raise Killed

        with monkeypatch.context() as patch, pytest.raises(Killed):
            patch.setattr(LocalLocation, "delete", dying)
            run(longer)
        assert run(longer).steps_redone == 0 and weights(job) == weights(fresh)
        assert (folder_of(job) / "model-10" / "model.safetensors").read_bytes() == shorter


def test_each_refusal_names_a_way_out_that_works(job):
    linear = changed(job, name="linear", train__schedule="linear")
    run(linear)
    with pytest.raises(InputError, match=rf"train\.schedule: wsd can be .* set model={folder_of(linear)}\."):
        run(changed(linear, train__steps=14))

    shared, callback = changed(job, train__warmup=0.25, train__keep_best=False), Recorder()
    run(shared, callback)
    assert any("train.warmup is a share" in warning for warning in callback.warnings)
    for keys, message in [
        ({"train__steps": 14}, r"Set train\.warmup=3, "),
        ({"train__steps": 14, "train__warmup": 4}, r"train\.warmup was 0\.25 and is now 4"),
        ({"train__steps": 14, "train__warmup": 3, "train__lr": 1e-4}, r"train\.lr was"),
        ({"train__steps": 14, "train__schedule": "linear"}, r"keep train\.schedule: wsd\.\nUndo"),
        ({"train__steps": 6}, "longer, but not shorter"),
    ]:
        with pytest.raises(InputError, match=message):
            run(changed(shared, **keys))
    longer = changed(shared, train__steps=14, train__warmup=3)
    assert_as_the_longer_job(longer, run(longer))


def test_with_no_whole_checkpoint_before_the_cool_down_nothing_is_changed(job):
    run(job)
    (file,) = folder_of(job).glob("checkpoints/step-000000008-*/weights.safetensors")
    file.write_bytes(file.read_bytes()[:-1] + b"\1")
    with pytest.raises(InputError, match="no whole checkpoint from before its cool-down"):
        run(changed(job, train__steps=14))
    assert raytrain.status(folder_of(job)).state == "finished" and run(job).steps == 10


def test_a_stage_is_not_made_longer_under_one_that_was_made_from_it(project, job):
    keys = project.staged(job, first={}, second={"model": "@first"})
    run_jobs(jobs_from(keys), Recorder(), in_this_process)
    with pytest.raises(InputError, match="second was made from its old one"):
        run_jobs(jobs_from(keys, {"stages.first.train.steps": 12}), Recorder(), in_this_process)
    result = run_jobs(jobs_from(keys, {"stages.second.train.steps": 12}), Recorder(), in_this_process)
    assert [stage.steps for stage in result.stages.values()] == [10, 12]


def test_nor_under_one_that_was_made_from_it_by_way_of_another(project, job):
    keys = project.staged(job, first={}, second={"model": "@first"}, third={"model": "@second"})
    stages = run_jobs(jobs_from(keys), Recorder(), in_this_process).stages
    shutil.rmtree(stages["second"].folder)
    with pytest.raises(InputError, match="third was made from its old one"):
        run_jobs(jobs_from(keys, {"stages.first.train.steps": 12}), Recorder(), in_this_process)
    assert raytrain.status(stages["first"].folder).step == 10


def test_a_sweep_is_refused_since_its_trials_would_differ_in_length(project, job):
    sweep = sweep_of(project, changed(job, train__steps=5), space={"train.lr": {"grid": [1e-3]}})
    tune(sweep)
    with pytest.raises(InputError, match="A sweep cannot be made longer"):
        tune(sweep, {"train.steps": 15})
