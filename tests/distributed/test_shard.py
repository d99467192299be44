"""`train.shard`, on real processes: FSDP2 within a replica, and live membership across replicas."""

import math
import os
import signal
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import raytrain
from raytrain import InputError, Stopped
from raytrain.distributed.messages import Heartbeat
from raytrain.distributed.replica_membership import _as_one
from tests.rigs.gang import Replicas
from tests.rigs.project import changed, events, folder_of, losses, run, sizes


def sharded(project, task="chat", workers=4, **keys):
    job = project.job(task, (40, 6, 6), cluster__workers=[2, workers], cluster__replica=2, train__shard=True)
    return changed(job, **{"train__steps": 8, "train__batch_size": 10, "train__eval_every": 4} | keys)


def assert_as_unsharded(job, result, tolerance=1e-4):
    alone = changed(job, name="alone", train__shard=False, cluster__workers=1, cluster__replica=1)
    expected = run(alone)
    assert losses(job) == pytest.approx(losses(alone), abs=tolerance)
    assert result.steps_redone == 0
    for split, metrics in expected.metrics.items():
        assert result.metrics[split] == pytest.approx(metrics, rel=10 * tolerance, abs=10 * tolerance)
    ours, theirs = (load_file(Path(each.model, "model.safetensors")) for each in (result, expected))
    torch.testing.assert_close(ours, theirs, atol=30 * tolerance, rtol=0)


class LoseAndRegain:
    """Kills a replica's workers, or some of them, and starts another. The survivors are held until it has come."""

    def __init__(self, replica, victims=slice(None)):
        self._replica, self._victims, self._held = replica, victims, None

    def __call__(self, cluster, heartbeat):
        survivors = cluster.processes_of(3 - self._replica)
        if cluster.started == 2 and heartbeat.step >= 2 and self._held is None:
            self._held = False
            for process in cluster.processes_of(self._replica)[self._victims]:
                process.kill()
        elif cluster.started == 2 and self._held is False and cluster.run_writer.status.workers == 2:
            if heartbeat.step >= 12:
                self._held = True
                os.kill(survivors[1].pid, signal.SIGSTOP)
                cluster.add()
        elif self._held and heartbeat.replica == "-3" and heartbeat.phase == "ready":
            self._held = False
            os.kill(survivors[1].pid, signal.SIGCONT)


def test_a_replica_is_lost_and_another_joins(project):
    job = sharded(project, train__steps=90, train__eval_every=10, train__lr=1e-3, checkpoint__every=7)
    result = run(job, launcher=Replicas(2, script=LoseAndRegain(1)))
    assert (sizes(job)[0], sizes(job)[-1]) == (4, 4) and 2 in sizes(job)
    assert [event["workers"] for event in events(job, "joined")][-1] == 4
    assert_as_unsharded(job, result)


def test_a_checkpoint_is_the_same_with_and_without_shards(project):
    """Three shards do not divide the model's rows evenly."""
    job = sharded(project, "classification", cluster__workers=3, cluster__replica=3, train__steps=60)
    job = changed(job, config={"hidden_dropout_prob": 0.2}, train__eval_every=10, train__lr=1e-3)
    with pytest.raises(Stopped):
        run(job, launcher=Replicas(1, 3, stop_at=11))
    (checkpoint,) = (folder_of(job) / "checkpoints").iterdir()
    assert {file.stem for file in checkpoint.glob("*.safetensors")} == {"weights", "best", "exp_avg", "exp_avg_sq"}
    assert raytrain.load(checkpoint).predict(["loan"])[0]["label"]
    job = changed(job, cluster__workers=2, cluster__replica=2)
    assert_as_unsharded(job, run(job, launcher=Replicas(1)))


@pytest.mark.parametrize(
    ("task", "keys", "tolerance"),
    [
        ("preference", {"lora": {"rank": 3}, "train__activation_checkpointing": True}, 1e-4),
        ("clm", {"weights": "random", "config": {"n_inner": 1024}}, 1e-4),
        ("completion", {"train__precision": "bf16", "train__lr": 1e-3}, 2e-2),
    ],
)
def test_other_kinds_of_job(project, task, keys, tolerance):
    job = sharded(project, task, 2, **keys)
    assert_as_unsharded(job, run(job, launcher=Replicas(1)), tolerance)


def test_the_reference_is_rounded_as_the_model_that_learns(project):
    job = sharded(project, "preference", 2, train__precision="bf16", train__steps=1)
    run(job, launcher=Replicas(1))
    assert losses(job)[0] == pytest.approx(math.log(2), abs=1e-6)


def test_a_replica_is_busy_with_storage_while_any_of_its_workers_is():
    workers = [Heartbeat("first", activity="step"), Heartbeat("second", activity="storage")]
    assert _as_one(workers).activity == "storage"


@pytest.mark.parametrize(
    ("task", "keys", "said"),
    [
        ("chat", {"cluster__replica": 1}, "set cluster.replica"),
        ("chat", {"train__exact": True}, "train.exact cannot"),
        ("chat", {"train__optimizer": "lamb"}, "remove train.shard"),
        ("chat", {"lora": {"bits": 4}}, "lora.bits cannot"),
        ("summarization", {"config": {"encoder_layerdrop": 0.1}}, "Set config.encoder_layerdrop: 0"),
        ("back_translation", {}, "cannot keep in step"),
        ("retrieval", {}, "compares all the texts"),
    ],
)
def test_what_cannot_be_sharded(project, task, keys, said):
    with pytest.raises(InputError, match=said):
        raytrain.check(sharded(project, task, **keys))
