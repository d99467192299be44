"""A run's logs and status, fed with made-up steps."""

import dataclasses
import json
import os
import tracemalloc
from contextlib import closing
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import raytrain
from raytrain.config.loading import job_from
from raytrain.report import figures
from raytrain.report.history import history_of
from raytrain.runs import events, jsonl, manifest
from raytrain.runs.writer import RunWriter
from raytrain.storage import locate
from raytrain.storage.growing import GrowingFile
from tests.rigs.project import Killed, Recorder, folder_of, run
from tests.rigs.scripted import scripted

JOB = job_from({"name": "run", "task": "classification", "model": "bert", "data": {"train": "train.csv"}})


def step(number, **values):
    line = {"step": number, "loss": 1 / number, "time": 1000.0 + number, "workers": 2, "lr": 0.1, "grad_norm": 1.0}
    return events.StepMetrics(**line | {"tokens": 10} | values)


def opened(folder, callback=None):
    return closing(RunWriter(JOB, folder, 100_000, callback or Recorder()))


def save(run_writer, folder, number):
    name = manifest.new_folder(number)
    (folder / "checkpoints" / name / "weights").write(b"")
    run_writer.publish(manifest.PendingCheckpoint(name, number, {"weights": ""}))


def as_released(folder, steps):
    """The files of the first release, whose events carry no totals. Every tenth step followed a pause of 0.5 s."""
    made = (step(n, **({} if n % 10 else {"paused": 0.5, "workers": 1})) for n in range(1, steps + 1))
    (folder / "metrics.jsonl").write("".join(json.dumps(line.to_json()) + "\n" for line in made).encode())
    lines = [{"event": "lost", "step": 5}, {"event": "saved", "step": steps - 20}]
    (folder / "events.jsonl").write("".join(json.dumps(line) + "\n" for line in lines).encode())
    stored = steps - 15
    (folder / "status.json").write_json({"step": stored, "goodput": 1 - 0.5 * (stored // 10) / (stored - 1)})


@pytest.fixture(params=["disk", "s3"])
def folder(request, tmp_path):
    return locate(tmp_path if request.param == "disk" else request.getfixturevalue("bucket"))


@given(st.lists(st.integers(0, 40) | st.sampled_from([b"\0" * 3, b"\0" * 99, b'{"st\0', b"{\n", b"\xff\n", b"[]\n"])))
def test_both_directions_find_the_same_whole_lines_at_any_block_boundary(tmp_path_factory, parts):
    whole = {n: {"step": n, "text": "x" * part} for n, part in enumerate(parts) if isinstance(part, int)}
    written = [json.dumps(whole[n]).encode() + b"\n" if n in whole else part for n, part in enumerate(parts)]
    (path := tmp_path_factory.getbasetemp() / "log").write_bytes(b"".join(written) + b'{"step": 99}')
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(jsonl, "_FIRST_BLOCK_BYTES", 70)
        patch.setattr(jsonl, "_BLOCK_BYTES", 70)
        assert list(jsonl.each_line(locate(path))) == list(whole.values())
        ends = [(len(b"".join(written[: n + 1])), line) for n, line in whole.items()]
        assert list(jsonl.backwards(GrowingFile(locate(path)))) == ends[::-1]


def test_a_new_driver_counts_what_the_last_one_did(folder):
    recorder = Recorder()
    with opened(folder, recorder) as run_writer:
        for number in range(1, 21):
            if number in (5, 15):
                run_writer.record(events.WorkerHung() if number == 5 else events.WorkerLost())
                run_writer.record(events.GroupChanged())
            run_writer.record(step(number))
            if number == 10:
                run_writer.record(events.Evaluated(metrics={"f1": 0.5}))
                save(run_writer, folder, 10)
        for kind in ("spike", "diverged", "dropped", "cannot_connect", "audit_failed"):
            run_writer.record(events.parse_event({"event": kind, "detail": 1}))
            assert recorder.events[-1]["event"] == kind
        run_writer.record(events.Resumed(step=10))  # while the run goes on
        for number in (11, 12):
            run_writer.record(step(number, time=1020.0 + number, loss=7.0))
        run_writer.record(events.WorkerLeft())
        run_writer.abandon("stopped", "")
        before = run_writer.status
    assert (before.preemptions, before.steps_redone, before.checkpoint_step) == (3, 10, 10)
    assert before.goodput == pytest.approx(1 - (1 + 21) / 31)
    assert [line["step"] for line in jsonl.each_line(folder / "metrics.jsonl")] == list(range(1, 13))
    with opened(folder) as run_writer:
        passing = {"state": "stopped", "updated": before.updated, "tokens_per_second": 10, "seconds_left": 99_988}
        assert dataclasses.replace(run_writer.status, **passing) == before
    curve = EventAccumulator(str((folder / "tensorboard").fetch())).Reload().Scalars("train/loss")
    assert [(point.step, point.value) for point in curve[9:]] == [(10, pytest.approx(0.1)), (11, 7), (12, 7)]


def test_a_resume_reads_no_more_of_a_long_log_than_of_a_short_one(folder, monkeypatch):
    def counting(read):
        def counted(self, *span):
            content = read(self, *span)
            moved.append(len(content or b""))
            return content

        return counted

    as_released(folder, 45_000)
    for name in ("read", "read_part"):
        monkeypatch.setattr(type(folder), name, counting(getattr(type(folder), name)))
    for _ in ("as the release left it", "with totals"):
        moved = []
        with opened(folder) as run_writer:
            run_writer.record(events.Resumed(step=44_980))
            assert run_writer.status.goodput == pytest.approx(1 - 0.5 * 4_498 / 44_979, abs=1e-9)
            assert (run_writer.status.step, run_writer.status.preemptions, run_writer.status.steps_redone) == (
                44_980,
                1,
                20,
            )
            run_writer.abandon("stopped", "")
        assert sum(moved) < 600_000 < (folder / "metrics.jsonl").version().size / 8
        (folder / "status.json").delete()


def test_a_report_holds_a_few_blocks_of_the_log_and_keeps_what_stands_out(tmp_path, monkeypatch):
    monkeypatch.setattr(jsonl, "_BLOCK_BYTES", 1 << 16)
    as_released(folder := locate(tmp_path), 12_000)
    with (tmp_path / "events.jsonl").open("a") as log:
        for kind, number in [
            ("hung", 70),
            ("diverged", 900),
            ("spike", 950),
            *(("evaluated", n) for n in range(3_000)),
        ]:
            print(json.dumps({"event": kind, "step": number, "metrics": {"f1": number}}), file=log)
    tracemalloc.start()
    history = history_of(folder, "f1")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < (tmp_path / "metrics.jsonl").stat().st_size
    assert len(history.loss) == 600 and history.loss[40] == pytest.approx(sum(1 / n for n in range(21, 41)) / 20)
    assert len(history.dev) == 150 and history.dev[2_999] == 2_999 and history.workers[11_990] == 1
    marks = figures.progress(history, "f1").data[-1]
    assert dict(zip(marks.x, marks.text, strict=True)) == {
        5: "worker lost",
        70: "worker hung",
        900: "workers' weights differed",
    }


def test_the_logs_are_on_the_disk_before_the_manifest(tmp_path, monkeypatch):
    def fsync(descriptor):
        if not any(tmp_path.glob("checkpoints/*/manifest.json")):
            synced[os.fstat(descriptor).st_ino] = os.fstat(descriptor).st_size

    synced = {}
    with opened(locate(tmp_path)) as run_writer:
        run_writer.record(events.WorkerJoined())
        run_writer.record(step(1))
        logs = [*tmp_path.glob("*.jsonl"), *tmp_path.glob("tensorboard/*"), tmp_path]
        expected = {file.stat().st_ino: file.stat().st_size for file in logs[:-1]}
        monkeypatch.setattr(os, "fsync", fsync)
        save(run_writer, locate(tmp_path), 1)
    assert len(expected) == 3 and expected.items() <= synced.items() and tmp_path.stat().st_ino in synced


def test_a_run_has_finished_once_its_result_is_there_and_shows_its_models_score(project, monkeypatch):
    def update(run_writer, state, *rest):
        if state in ("finished", "failed"):
            raise Killed
        real(run_writer, state, *rest)

    job, real = (
        scripted(project.job(rows=(16, 6), train={"steps": 2, "eval_every": 1}), scores=[0.9, 0.1]),
        RunWriter.update,
    )
    with monkeypatch.context() as patch, pytest.raises(Killed):
        patch.setattr(RunWriter, "update", update)
        run(job)
    assert json.loads(Path(folder_of(job), "status.json").read_text())["state"] == "training"
    status = raytrain.status(folder_of(job))
    assert (status.state, status.step, status.dev) == ("finished", 2, {"accuracy": 0.9})
