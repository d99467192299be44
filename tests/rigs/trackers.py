"""Reading back what MLflow and Weights & Biases were given, and runs of made-up steps to give them."""

import json
import struct
from contextlib import closing, contextmanager

import pytest

from raytrain.config.loading import job_from
from raytrain.runs import events, manifest
from raytrain.runs.callbacks import Callback
from raytrain.runs.result import FinalScores, RunSummary
from raytrain.runs.tracking.callback import with_trackers
from raytrain.runs.writer import RunWriter
from raytrain.storage import locate


class MlflowStore:
    """MLflow's file store, in a folder."""

    def __init__(self, folder, monkeypatch):
        for name in ("TRACKING_URI", "TRACKING_TOKEN", "EXPERIMENT_ID", "EXPERIMENT_NAME"):
            monkeypatch.delenv(f"MLFLOW_{name}", raising=False)
        monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
        monkeypatch.setenv("MLFLOW_ALLOW_FILE_STORE", "true")
        monkeypatch.setattr("raytrain.runs.tracking.sync.SYNC_SECONDS", 0.02)
        from mlflow import MlflowClient

        self.folder, self.uri = folder, folder.as_uri()
        self.client = MlflowClient(self.uri)

    def runs(self, experiment="run"):
        found = self.client.get_experiment_by_name(experiment)
        return self.client.search_runs([found.experiment_id], order_by=["start_time"]) if found else []

    def points(self, run, key="train/loss"):
        return [(point.step, point.value) for point in self.client.get_metric_history(run.info.run_id, key)]

    def steps(self, run, key="train/loss"):
        return [step for step, _ in self.points(run, key)]


class WandbFolder:
    """Weights & Biases offline, with a home of its own."""

    def __init__(self, folder, monkeypatch):
        folder.mkdir()
        monkeypatch.setenv("WANDB_MODE", "offline")
        monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
        for name in ("DIR", "CONFIG_DIR", "CACHE_DIR", "DATA_DIR"):
            monkeypatch.setenv(f"WANDB_{name}", str(folder))
        monkeypatch.setattr("raytrain.runs.tracking.sync.SYNC_SECONDS", 0.02)
        self.folder, self.wandb = folder, pytest.importorskip("wandb")

    def sessions(self):
        """The records of each offline folder, oldest first."""
        self.wandb.teardown()
        files = sorted(self.folder.glob("wandb/offline-run-*/*.wandb"), key=lambda file: file.stat().st_mtime_ns)
        return [WandbSession(file) for file in files]


class WandbSession:
    def __init__(self, file):
        from wandb.proto.wandb_internal_pb2 import Record

        records = [Record.FromString(each) for each in _leveldb_records(file.read_bytes())]
        self.kinds = {record.WhichOneof("record_type") for record in records}
        self.run = next(record.run for record in records if record.HasField("run"))
        self.config = _values(self.run.config.update)
        self.history = [_values(record.history.item) for record in records if record.HasField("history")]
        self.summary = _values(item for record in records for item in record.summary.update)
        self.exit_code = next(record.exit.exit_code for record in records if record.HasField("exit"))

    def steps(self, key="train/loss"):
        return [row["_step"] for row in self.history if key in row]


def _values(items):
    return {item.key or ".".join(item.nested_key): json.loads(item.value_json) for item in items}


def _leveldb_records(content, block=32768, header=7):
    """A `.wandb` file is a LevelDB log behind a header of 7 bytes."""
    at, record = header, b""
    while at + header <= len(content):
        if block - at % block < header:
            at += block - at % block
            continue
        _, length, kind = struct.unpack_from("<IHB", content, at)
        record += content[at + header : at + header + length]
        at += header + length
        if kind in (1, 4):  # a whole record, or the last part of one
            yield record
            record = b""


class MadeUpRun:
    """Feeds a run's writer as a driver does. Every fourth step is evaluated."""

    def __init__(self, writer, folder):
        self.writer, self.folder = writer, folder

    def steps(self, last, loss=1.0, evaluate_last=True):
        for step in range(self.writer.status.step + 1, last + 1):
            self.writer.record(events.StepMetrics(step=step, loss=loss, time=1e9 + loss * 1000 + step, workers=1))
            if step % 4 == 0 and (evaluate_last or step < last):
                self.evaluate()
            self.writer.update("training", 1)

    def evaluate(self):
        self.writer.record(events.Evaluated(metrics={"recall@10": 0.5, "loss": float("nan")}))

    def save(self):
        name = manifest.new_folder(self.writer.status.step)
        (self.folder / "checkpoints" / name / "weights").write(b"")
        self.writer.publish(manifest.PendingCheckpoint(name, self.writer.status.step, {"weights": ""}))

    def finish(self):
        (self.folder / "draft" / "weights").write(b"")
        unscored = {"confusions": {}, "scale": None, "lower_is_better": [], "per_label": {}, "scoring": None}
        scores = FinalScores(metrics={"test": {"f1": 0.75}}, **unscored)
        summary = RunSummary(steps=self.writer.status.step, scores=scores)
        self.writer.record(events.OutputReady(draft="draft", summary=summary))
        self.writer.complete({})


@contextmanager
def made_up_run(storage, trackers, callback=None, overrides=()):
    """One driver's turn at a run, which goes on from its last checkpoint."""
    keys = {"name": "run", "storage": str(storage), "task": "classification", "model": "bert", "trackers": trackers}
    job, folder = job_from(keys | {"data": {"train": "train.csv"}}, overrides), locate(storage) / "run"
    with closing(RunWriter(job, folder, 100, with_trackers(job, callback or Callback()))) as writer:
        writer.start()
        writer.record(events.Resumed(step=writer.status.checkpoint_step))
        yield MadeUpRun(writer, folder)
