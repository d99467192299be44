import errno
import json
import shutil

import pytest

import raytrain
from raytrain import InputError, Stopped, StorageError, TrainingError
from raytrain.runs import manifest
from raytrain.storage import locate
from raytrain.training import checkpoints
from tests.rigs import corpora
from tests.rigs.project import (
    Killed,
    Killer,
    Recorder,
    changed,
    events,
    folder_of,
    lines,
    losses,
    run,
    stopping_when,
    weights,
)
from tests.rigs.scripted import scripted
from tests.rigs.servers import failing_proxy


def stop_after(job, step):
    with pytest.raises(Stopped, match=f"The last checkpoint is at step {step};"):
        run(job, launcher=stopping_when(lambda status: status.step >= step - 1))


def saved(job):
    return sorted((folder_of(job) / "checkpoints").iterdir())


def assert_same_as_unbroken(job):
    unbroken = changed(job, name="unbroken")
    assert run(job).metrics == run(unbroken).metrics
    assert losses(job) == losses(unbroken) and weights(job) == weights(unbroken)


@pytest.mark.parametrize("task", ["classification", "mlm"])
def test_a_run_killed_in_its_second_epoch_ends_as_if_unbroken(project, task):
    job = project.job(task, (50, 18, 18), train__epochs=3, checkpoint__every=2)
    with pytest.raises(Killed):
        run(job, Killer(10))
    assert_same_as_unbroken(job)
    [resumed] = events(job, "resumed")
    assert resumed["step"] >= 6 and raytrain.status(folder_of(job)).steps_redone == 10 - resumed["step"]
    assert [line["step"] for line in lines(job)] == list(range(1, len(lines(job)) + 1))


def test_a_stopped_run_saves_and_redoes_nothing(project):
    job = project.job()
    for step in (3, 9):
        stop_after(job, step)
        assert raytrain.status(folder_of(job)).state == "stopped"
    assert_same_as_unbroken(job)
    assert run(job).steps_redone == 0


def test_a_finished_run_is_not_run_again_and_its_job_file_reproduces_it(project):
    job = project.job()
    result = run(job)
    assert run(job, launcher=None) == result
    again = changed(folder_of(job) / "job.yaml", name="again")
    run(again)
    assert weights(again) == weights(job)


def test_early_stopping_survives_a_restart_after_each_evaluation(project):
    plain = project.job(
        rows=(48, 18), train__steps=40, train__eval_every=3, train__schedule="constant", train__warmup=0
    )
    job = scripted(changed(plain, train__patience=3), scores=[0.8, 0.7, 0.7, 0.7])
    for step in (5, 8, 11):
        stop_after(job, step)
    result = run(job)
    assert (result.steps, result.best_step, result.stopped_early) == (12, 3, True)
    assert result.metrics == {"dev": {"accuracy": 0.8}}
    short = changed(plain, name="short", train__steps=3)
    run(short)
    assert weights(job) == weights(short)


def test_nan_is_never_best(project):
    result = run(scripted(project.job(rows=(48, 18), train__eval_every=4), scores=[None, 0.1, None]))
    assert (result.best_step, result.metrics["dev"]["accuracy"]) == (8, 0.1)


@pytest.mark.parametrize("exact", [False, True])
def test_lasting_nan_stops_the_run(project, exact):
    job = scripted(project.job(train__steps=40, train__exact=exact), nan_at=list(range(8, 200)))
    with pytest.raises(TrainingError, match="not finite in 25 steps in a row, up to step 27"):
        run(job)
    assert raytrain.status(folder_of(job)).state == "failed"


def flip_a_byte(file):
    content = bytearray(file.read_bytes())
    content[-5] ^= 1
    file.write_bytes(content)


DAMAGE = {
    "is missing": lambda folder: (folder / "exp_avg.safetensors").unlink(),
    "progress.json does not match": lambda folder: (folder / "progress.json").write_text("{"),
    "weights.safetensors does not match": lambda folder: flip_a_byte(folder / "weights.safetensors"),
    "no manifest": lambda folder: (folder / "manifest.json").unlink(),
    "cannot be read": lambda folder: (folder / "manifest.json").write_text('{"format'),
}


@pytest.mark.parametrize("reason", DAMAGE)
def test_a_damaged_checkpoint_gives_way_to_the_one_before(project, reason):
    job, callback = project.job(checkpoint__every=4), Recorder()
    stop_after(job, 6)
    DAMAGE[reason](saved(job)[-1])
    assert run(job, callback).steps_redone == 2
    assert callback.events[0]["step"] == 4 and reason in next(iter(callback.events[0]["damaged"].values()))
    assert_same_as_unbroken(job)


@pytest.mark.parametrize("damage", [DAMAGE["is missing"], shutil.rmtree])
def test_a_run_never_starts_over_silently(project, damage):
    job = project.job(checkpoint__every=4)
    stop_after(job, 6)
    for folder in saved(job):
        damage(folder)
    for _ in range(2):
        with pytest.raises(StorageError, match=r"no checkpoint in .* is whole"):
            run(job)
    assert len(lines(job)) == 6


def test_retention_and_format(project):
    job = project.job(checkpoint={"every": 2, "keep": 3})
    run(job)
    assert [manifest.step_of(folder.name) for folder in saved(job)] == [8, 10, 12]
    for folder in saved(job):
        stored = json.loads((folder / "manifest.json").read_text())
        assert stored["format_version"] == 1
        assert {*stored["files"], "manifest.json"} == {file.name for file in folder.iterdir()}
        assert {file.suffix for file in folder.iterdir()} == {".json", ".safetensors"}


def test_saves_by_time(project):
    often, never = project.job(checkpoint__every="0.000001s"), project.job(name="never", checkpoint__every="1h")
    run(often)
    run(never)
    assert [[line["step"] for line in events(job, "saved")] for job in (often, never)] == [list(range(1, 13)), [12]]


def test_a_full_disk_keeps_the_last_save_and_names_the_path(project, monkeypatch):
    job = project.job(checkpoint__every=4)
    stop_after(job, 4)

    def fill_up(tensors, file):
        file.write_bytes(b"half")
        raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr(checkpoints, "save_file", fill_up)
        with pytest.raises(StorageError, match=r"checkpoints/step-0+8.*No space left(.|\n)*checkpoint is at step 4"):
            run(job)
    assert len(saved(job)) == 1
    assert_same_as_unbroken(job)


@pytest.mark.parametrize(
    ("keys", "difference"),
    [
        ({"train__lr": 0.5}, "train.lr was 0.003 and is now 0.5"),
        ({"train__exact": True}, "train.exact was false and is now true"),
        ({"data__train": "dev.jsonl"}, r"the train data has changed \(48 records then, 18 now\)"),
        ({"weights": "random"}, "weights was pretrained"),
    ],
)
def test_another_job_under_the_same_name_is_refused(project, keys, difference):
    job = project.job(train__eval_every=6)
    stop_after(job, 3)
    with pytest.raises(InputError, match=difference):
        run(changed(job, **keys))
    assert raytrain.status(folder_of(job)).state == "stopped"


def test_moved_files_and_other_hardware_are_the_same_run(project):
    job = project.job()
    stop_after(job, 3)
    (project.folder / "train.jsonl").rename(project.folder / "moved.jsonl")
    result = run(changed(job, data__train="moved.jsonl", cluster__workers=[1, 4], checkpoint__keep=5))
    assert result.steps_redone == 0 and events(job, "resumed")[0]["step"] == 3


def test_data_model_and_run_on_s3(project, bucket, monkeypatch):
    local = project.job()
    for file in [*project.folder.glob("*.jsonl"), *project.models["bert"].iterdir()]:
        (locate(bucket) / file.parent.name / file.name).upload(file)
    job = changed(local, storage=f"{bucket}/runs", data__root=f"{bucket}/{project.folder.name}", model=f"{bucket}/bert")
    stop_after(job, 5)
    monkeypatch.setenv("RAYTRAIN_CACHE", str(project.folder / "another-machine"))
    result = run(job)
    assert result.metrics == run(local).metrics and weights(job) == weights(local) and losses(job) == losses(local)
    assert raytrain.status(result.folder).state == "finished"
    texts = [row["text"] for row in corpora.classification(3)]
    assert raytrain.load(result.folder).predict(texts) == raytrain.load(folder_of(local)).predict(texts)


def test_s3_failing_for_good_stops_the_run_and_prunes_nothing(project, bucket, s3_server, monkeypatch):
    job, callback = project.job(storage=bucket, checkpoint={"every": 4, "keep": 1}), Recorder()
    stop_after(job, 4)
    before = (locate(bucket) / "run/checkpoints").files()
    with monkeypatch.context() as patch, failing_proxy(s3_server.port, lambda *_: callback.events) as url:
        patch.setenv("AWS_ENDPOINT_URL", url)
        patch.setenv("AWS_MAX_ATTEMPTS", "2")
        with pytest.raises(StorageError, match="The last checkpoint is at step 4"):
            run(job, callback)
    assert (locate(bucket) / "run/checkpoints").files() == before
