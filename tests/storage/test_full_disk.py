"""Writes that the kernel refuses, by a limit on the size of files or at /dev/full. The trial has a real full disk."""

import os
import resource
import sys
from contextlib import contextmanager

import pytest

import raytrain
from raytrain import StorageError
from raytrain.cli.live import ConsoleCallback, live_console
from raytrain.runs.lease import Lease
from raytrain.storage import locate
from tests.rigs.project import Recorder, changed, folder_of, lines, losses, run, weights
from tests.rigs.sweeps import sweep_of, tune

UNLIMITED = resource.getrlimit(resource.RLIMIT_FSIZE)


@pytest.fixture(autouse=True)
def _no_bytecode(monkeypatch):
    """Under the limit, Python 3.11 would store the cut-off bytecode of whatever it imports."""
    monkeypatch.setattr(sys, "dont_write_bytecode", True)


def limit_files_to(size):
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, UNLIMITED[1]))


@contextmanager
def running_out_of_room(match):
    try:
        with pytest.raises(StorageError, match=match):
            yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, UNLIMITED)


class Filler(Recorder):
    def __init__(self, when, size):
        super().__init__()
        self.on_status = lambda status: when(status) and limit_files_to(size)


def test_a_run_that_runs_out_of_room_again_and_again_ends_as_if_unbroken(project):
    job, advice = project.job(checkpoint__every=4, train__eval_every=4), "Free some space, and repeat the command"
    for size, folder in [(2_000, "data"), (30_000, "models")]:
        with running_out_of_room(rf"write .*\.cache/{folder}.*\nThere is no checkpoint yet. {advice}"):
            limit_files_to(size)
            run(job)
    with running_out_of_room(r"write .*checkpoints/step-0+8.*\nThe last checkpoint is at step 4"):
        run(job, Filler(lambda status: status.checkpoint_step == 4, 20_000))
    assert raytrain.status(folder_of(job)).state == "failed"
    with running_out_of_room(r"write .*metrics.jsonl: File too large.\nThe last checkpoint is at step 4"):
        run(job, Filler(lambda status: status.step == 5 and status.state == "training", 1_300))
    with running_out_of_room(r"write .*\nThe last checkpoint is at step (8|12)"):
        run(job, Filler(lambda status: status.step == 12, 20_000))
    assert not list(folder_of(job).parent.rglob("*.tmp")) + list(folder_of(job).parent.rglob("*.draft"))
    unbroken = changed(job, name="unbroken")
    assert run(job).metrics == run(unbroken).metrics and lines(job, "events")[-1]["event"] == "finished"
    assert losses(job) == losses(unbroken) and weights(job) == weights(unbroken)

    export = changed(job, name="export", export={"model": str(folder_of(job)), "max_drop": 1})
    for when in ("converting to ONNX", "scoring"):
        with running_out_of_room(advice):
            run(export, Filler(lambda status, when=when: status.message == when, 600))
    assert run(export).comparison


def test_a_corpus_that_finds_no_room(project):
    with running_out_of_room("Cannot write .*raytrain-.*File too large"):
        job = project.job("mlm", (200,))
        limit_files_to(1_000)
        run(job)


def test_no_room_for_the_curves_is_an_error_and_not_a_hang(project, monkeypatch):
    job = project.job(rows=(16,))
    folder_of(job).mkdir(parents=True)
    (folder_of(job) / "full").symlink_to("/dev/full")
    monkeypatch.setattr("raytrain.runs.tensorboard.new_file_name", lambda: "full")
    with pytest.raises(StorageError, match="full: No space left on device"):
        run(job)


def test_no_room_for_what_is_printed_does_not_hide_the_error(project, monkeypatch, capfd):
    class Chatty(ConsoleCallback):
        def on_event(self, event):
            print("a worker's chatter")
            print("and more of it", flush=True)

    job = project.job(rows=(16,))
    folder_of(job).mkdir(parents=True)
    (folder_of(job) / "ray.log").symlink_to("/dev/full")
    with open(1, "w", closefd=False) as buffered, monkeypatch.context() as patch:
        for name in ("stdout", "__stdout__"):
            patch.setattr(sys, name, buffered)
        with pytest.raises(StorageError, match=r"left on device\.\nThere is no"), live_console(Chatty) as callback:
            run(job, callback)
    os.write(1, b"the terminal is back")
    assert capfd.readouterr().out.endswith("starting, step 0/12, 0 workers\nthe terminal is back")


def test_a_lease_that_finds_no_room_holds_nobody_up(tmp_path):
    with running_out_of_room("lease/1"):
        limit_files_to(30)
        Lease(locate(tmp_path)).__enter__()
    with Lease(locate(tmp_path), on_wait=pytest.fail):
        pass


def test_a_sweep_stops_rather_than_fail_its_trials(project):
    sweep = sweep_of(project, project.job(train__steps=2), space={"train.lr": {"grid": [1e-6, 1e-2]}})
    with running_out_of_room("002-s0: Cannot write .*\n.*Free some space"):
        tune(sweep, on_report=lambda controller, report: report.ending and limit_files_to(20_000))
    assert [trial["status"] for trial in raytrain.status(project.folder / "runs/sweep").trials] == [
        "finished",
        "pending",
    ]
    assert [trial["status"] for trial in tune(sweep).trials] == ["finished"] * 2
