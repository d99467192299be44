"""Trackers, with the real MLflow client on a folder and the real W&B client offline."""

import http.server
import json
import os
import signal
import subprocess
import sys
import threading
from pathlib import Path

import pytest

import raytrain
from raytrain.config.loading import job_from
from raytrain.config.stages import jobs_from
from raytrain.pipeline.launchers import in_this_process
from raytrain.pipeline.multi_stage import run_jobs
from raytrain.runs.tracking import history
from raytrain.runs.tracking.tracker import Tracker
from raytrain.storage import locate
from tests.rigs.project import Recorder, changed, folder_of, lines, losses, run, stopping_when
from tests.rigs.servers import serving, wait_for
from tests.rigs.trackers import MlflowStore, WandbFolder, made_up_run


@pytest.fixture
def store(tmp_path, monkeypatch):
    return MlflowStore(tmp_path / "mlruns", monkeypatch)


@pytest.fixture
def mlflow(store):
    return {"mlflow": {"tracking_uri": store.uri}}


@pytest.fixture
def offline(tmp_path, monkeypatch):
    found = WandbFolder(tmp_path / "offline", monkeypatch)
    yield found
    found.wandb.teardown()


def content_of(folder):
    return b"".join(file.read_bytes() for file in Path(folder).rglob("*") if file.is_file())


def test_a_tracker_that_is_added_halfway_gets_the_settings_every_step_and_the_scores(project, store, mlflow):
    plain = project.job(train__eval_every=4)
    with pytest.raises(raytrain.Stopped):
        run(plain, launcher=stopping_when(lambda status: status.step >= 5))
    job = changed(plain, trackers=mlflow)
    with pytest.raises(raytrain.Stopped):
        run(job, launcher=stopping_when(lambda status: status.step >= 9))
    (stopped,) = store.runs()
    assert (stopped.info.status, store.steps(stopped)) == ("KILLED", [line["step"] for line in lines(job)])
    result = run(changed(job, checkpoint__keep=3))
    (tracked,) = store.runs()
    assert (tracked.info.status, tracked.info.run_name) == ("FINISHED", "run")
    assert store.points(tracked) == list(enumerate(losses(job), start=1))
    assert store.steps(tracked, "dev/accuracy") == [4, 8, 12]
    assert tracked.data.metrics["final/test/accuracy"] == result.metrics["test"]["accuracy"]
    assert tracked.data.params.items() >= {"train.lr": "0.003", "task": "classification"}.items()
    assert json.loads((folder_of(job) / "trackers/mlflow.json").read_text())["run_id"] == tracked.info.run_id
    text = json.loads((project.folder / "train.jsonl").read_text().splitlines()[0])["text"]
    assert text.encode() not in content_of(store.folder) and not store.client.list_artifacts(tracked.info.run_id)
    assert "trackers" not in (folder_of(job) / "job.yaml").read_text() and "trackers" not in result.provenance["job"]


def test_a_run_that_is_made_longer_gets_a_new_run_without_the_old_cool_down(project, store, mlflow):
    job = project.job(train__steps=10, train__schedule="wsd", train__warmup=2, train__eval_every=4, trackers=mlflow)
    run(job)
    (shorter,) = store.runs()
    run(longer := changed(job, train__steps=14))
    (tracked,) = [each for each in store.runs() if each.info.run_id != shorter.info.run_id]
    assert store.points(tracked) == list(enumerate(losses(longer), start=1))
    assert store.steps(tracked, "dev/accuracy") == [4, 8, 12, 14]


def test_each_finished_stage_is_filled_in_once_for_each_destination(project, store, mlflow):
    keys = project.staged(project.job(train__steps=2), first={}, second={"model": "@first"})
    run_jobs(jobs_from(keys), Recorder(), in_this_process)
    for experiment in ("run", "run", "other"):
        tracked = keys | {"trackers": {"mlflow": mlflow["mlflow"] | {"experiment_name": experiment}}}
        raytrain.run(tracked)
        found = [(each.info.run_name, each.info.status, store.steps(each)) for each in store.runs(experiment)]
        assert found == [("run/first", "FINISHED", [1, 2]), ("run/second", "FINISHED", [1, 2])]


_KILLED_DRIVER = """
import os, signal, sys
from mlflow.store.tracking.file_store import FileStore
from tests.rigs.trackers import made_up_run

def log(store, run, metric, real=FileStore._log_run_metric):
    if (metric.step, metric.key) == (7, "train/workers"):
        os.kill(os.getpid(), signal.SIGKILL)
    real(store, run, metric)

FileStore._log_run_metric = log
with made_up_run(sys.argv[1], {"mlflow": {"tracking_uri": sys.argv[2]}}) as made_up:
    made_up.steps(5)
    made_up.save()
    made_up.steps(9)
    made_up.writer.abandon("stopped", "")
"""


def test_a_driver_that_is_killed_in_the_middle_of_a_batch_leaves_no_gap_and_no_repeat(tmp_path, store, mlflow):
    command = [sys.executable, "-c", _KILLED_DRIVER, tmp_path, store.uri]
    assert subprocess.run(command, cwd=Path(__file__).parents[2]).returncode == -signal.SIGKILL
    record = locate(tmp_path) / "run/trackers/mlflow.json"
    record.write_json(record.read_json() | {"run_id": None})  # as if the kill had come before the id was stored
    with made_up_run(tmp_path, mlflow) as made_up:
        made_up.steps(12, loss=2.0)
        made_up.finish()
    (tracked,) = store.runs()
    assert store.points(tracked) == [(step, 1.0 if step <= 7 else 2.0) for step in range(1, 13)]
    assert store.steps(tracked, "train/workers") == list(range(1, 13))
    assert store.steps(tracked, "dev/recall_at_10") == [4, 8, 12] and "dev/loss" not in tracked.data.metrics


@pytest.mark.parametrize("where", ["disk", "s3"])
def test_steps_arrive_while_the_run_goes_on_and_so_does_a_late_evaluation(request, tmp_path, store, mlflow, where):
    with made_up_run(tmp_path if where == "disk" else request.getfixturevalue("bucket"), mlflow) as made_up:
        made_up.steps(4, evaluate_last=False)
        made_up.save()
        wait_for(lambda: b" 4\n" in content_of(store.folder), 30)
        made_up.evaluate()
        made_up.writer.abandon("failed", "it broke")
    (tracked,) = store.runs()
    assert (tracked.info.status, store.steps(tracked)) == ("FAILED", [1, 2, 3, 4])
    assert store.steps(tracked, "dev/recall_at_10") == [4]


@pytest.mark.parametrize(("rate", "expected"), [(1e-3, [[1, 1, 1, 2]]), (1e-4, [[1, 1, 1], [2, 2, 2, 2]])])
def test_a_run_with_no_checkpoint_keeps_its_tracker_run_unless_the_job_changes(tmp_path, store, mlflow, rate, expected):
    for loss, last, lr in [(1.0, 3, 1e-3), (2.0, 4, rate)]:
        with made_up_run(tmp_path, mlflow, overrides={"train.lr": lr}) as made_up:
            made_up.steps(last, loss)
            made_up.writer.abandon("failed", "")
    assert [[value for _, value in store.points(each)] for each in store.runs()] == expected


def test_rows_pass_over_lost_steps_and_come_in_batches(tmp_path):
    (tmp_path / "metrics.jsonl").write_text("".join(f'{{"step": {step}}}\n' for step in (1, 2, 3, 7, 8)))
    found = [[[row.step for row in rows] for rows in history.rows_from(locate(tmp_path), at, 2)] for at in (0, 3, 8)]
    assert found == [[[1, 2], [3]], [[3, 7], [8]], [[8]]]


def test_a_tracker_that_fails_warns_once_and_catches_up(tmp_path, store, mlflow, monkeypatch):
    def log_batch(*_, **__):
        failures.append(None)
        raise OSError("the disk is away")

    recorder, failures = Recorder(), []
    with made_up_run(tmp_path, mlflow, recorder) as made_up:
        with monkeypatch.context() as patch:
            patch.setattr("mlflow.MlflowClient.log_batch", log_batch)
            wait_for(lambda: len(failures) > 2, 30)
            made_up.steps(5)
        made_up.steps(8)
        made_up.finish()
    (warning,), (tracked,) = recorder.warnings, store.runs()
    assert "mlflow is behind: OSError: the disk is away." in warning and store.steps(tracked) == list(range(1, 9))


def test_a_server_that_never_answers_does_not_hold_the_run_up(tmp_path, store, monkeypatch):
    class Silent(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            asked.set()
            over.wait()
            self.send_error(400)

    asked, over, recorder = threading.Event(), threading.Event(), Recorder()
    monkeypatch.setattr(Tracker, "patience", 0)
    with serving(Silent) as url:
        with made_up_run(tmp_path, {"mlflow": {"tracking_uri": url}}, recorder) as made_up:
            assert asked.wait(60)
            made_up.steps(8)
            made_up.finish()
        over.set()
    (warning,) = recorder.warnings
    assert "has not answered" in warning and raytrain.status(tmp_path / "run").state == "finished"


def test_secrets_go_to_the_server_and_nowhere_else(project, store, monkeypatch, capfd):
    class Refusing(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            sent.append(self.headers["Authorization"])
            self.send_error(403, "hush-token is not valid")

        def log_message(self, *_):
            pass

    sent, recorder = [], Recorder()
    monkeypatch.setattr(os, "environ", os.environ.copy())
    with serving(Refusing) as url:
        for uri in (url, url.replace("://", "://me:hush-password@")):
            settings = {"tracking_uri": uri, "tracking_token": "hush-token"}
            job = project.job(rows=[8], train__steps=1, trackers={"mlflow": settings})
            run(job, recorder)
    assert sent[0] == "Bearer hush-token" and sum("mlflow is behind" in each for each in recorder.warnings) == 2
    shown = [*recorder.warnings, *capfd.readouterr(), repr(job), job.model_dump_json()]
    assert "hush" not in "".join(shown) and b"hush" not in content_of(job.storage)


def test_params_hide_passwords_signatures_and_keys():
    values = {"a": ["https://me:p@ss@host/x.csv?sig=1", "b"], "options.api_key": "k", "options.pad_token": "[PAD]"}
    expected = {"a": '["https://***@host/x.csv?***", "b"]', "options.api_key": "***", "options.pad_token": "[PAD]"}
    assert history.as_params(values) == expected


@pytest.mark.parametrize(
    ("trackers", "said"),
    [
        ({"mlfow": None}, "there is no tracker mlfow. Did you mean mlflow?"),
        ({"wandb": {"projekt": "hush"}}, "unknown key trackers.wandb.projekt. Did you mean trackers.wandb.project?"),
        ({"wandb": {"api_key": ["hush"]}}, "trackers.wandb.api_key"),
        ({"mlflow": "http://me:hush@host"}, "mlflow takes keys and values"),
        (["mlflow"], "trackers: expected a name for each tracker"),
    ],
)
def test_a_wrong_setting_is_named_and_never_quoted(project, trackers, said):
    with pytest.raises(raytrain.InputError) as raised:
        raytrain.check(project.job(), {"trackers": trackers})
    assert said in str(raised.value) and "hush" not in str(raised.value) and "?." not in str(raised.value)


@pytest.mark.parametrize("command", [raytrain.check, raytrain.run])
def test_a_missing_library_stops_the_job_before_its_first_stage(project, monkeypatch, command):
    monkeypatch.setitem(sys.modules, "wandb", None)
    keys = project.staged(project.job(), first={}, second={"trackers": {"wandb": None}})
    with pytest.raises(raytrain.InputError, match=r"Stage second: .*pip install 'raytrain\[wandb\]'"):
        command(keys)
    assert not (project.folder / "runs" / "run").exists()


def test_stages_inherit_trackers_and_may_turn_them_off(project):
    keys = project.staged(project.job(), a={}, b={"trackers": {"mlflow": False}}, c={"trackers": None})
    jobs = jobs_from(keys, ["trackers.mlflow=null"])
    assert [job.trackers for job in jobs] == [{"mlflow": None}, {"mlflow": False}, {}]
    assert job_from(jobs[0]).trackers == {"mlflow": None}


def test_wandb_goes_on_under_one_id_and_gets_no_files_or_secrets(tmp_path, offline):
    settings = {"api_key": "hush" * 10, "excludes": ["train/lr", "model"], "tags": ["law"], "upload_checkpoints": True}
    recorder = Recorder()
    with made_up_run(tmp_path, {"wandb": settings}, recorder) as made_up:
        made_up.steps(8, evaluate_last=False)
        made_up.save()
        made_up.writer.abandon("stopped", "")
    with made_up_run(tmp_path, {"wandb": settings}) as made_up:
        made_up.evaluate()
        made_up.steps(10)
        made_up.finish()
    stopped, finished = offline.sessions()
    assert recorder.warnings == ["trackers.wandb.upload_checkpoints has no effect, and can be removed."]
    assert stopped.run.run_id == finished.run.run_id and (finished.run.project, finished.run.tags) == ("run", ["law"])
    assert (stopped.summary["state"], stopped.steps()) == ("stopped", list(range(1, 8)))
    assert (finished.exit_code, finished.steps()) == (0, list(range(1, 11))) and "preempting" in stopped.kinds
    assert finished.steps("dev/recall@10") == [4, 8] and not finished.steps("train/lr")
    assert finished.summary["final/test/f1"] == 0.75 and "task" in finished.config and "model" not in finished.config
    assert not finished.kinds & {"files", "output", "output_raw", "artifact", "stats"}
    assert b"hush" not in content_of(tmp_path)


def test_wandb_is_sent_only_the_steps_that_its_server_lacks(tmp_path, offline, monkeypatch):
    monkeypatch.setattr(offline.wandb.Run, "step", 6)  # what a server that has step 5 says to a resumed run
    with made_up_run(tmp_path, {"wandb": None}) as made_up:
        made_up.steps(8)
        made_up.writer.abandon("failed", "")
    (session,) = offline.sessions()
    assert (session.steps(), session.exit_code) == ([6, 7, 8], 1)
