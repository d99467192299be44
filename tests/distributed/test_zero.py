"""DeepSpeed on CPU workers, against the default mode on one."""

import sys

import pytest
import torch
from safetensors.torch import load

from raytrain import Stopped, TrainingError
from raytrain.storage import locate
from raytrain.training.checkpoints import read_newest
from tests.rigs.gang import Gang
from tests.rigs.project import changed, folder_of, lines, losses, run, sizes, stopping_when, weights
from tests.rigs.scripted import scripted

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="DeepSpeed is installed on Linux only")

# A large epsilon keeps Adam from turning rounding errors into whole steps, so that weights can be compared too.
TRAIN = {"steps": 7, "batch_size": 10, "micro_batch": 2, "lr": 3e-3, "eps": 1e-4, "eval_every": 4}


def assert_as_by_default(job, result):
    plain = changed(job, name="plain", cluster__workers=1, train__zero=0, train__offload="none")
    expected = run(plain)
    assert losses(job) == pytest.approx(losses(plain), abs=1e-4)
    norms = [[line["grad_norm"] for line in lines(each)] for each in (job, plain)]
    assert norms[0] == pytest.approx(norms[1], rel=1e-3)
    assert result.metrics["test"] == pytest.approx(expected.metrics["test"], rel=1e-3)
    torch.testing.assert_close(load(weights(job)), load(weights(plain)), atol=1e-4, rtol=0)
    ours, theirs = (read_newest(locate(folder_of(each)))[0] for each in (job, plain))
    assert ours.progress.updates == theirs.progress.updates
    torch.testing.assert_close(ours.tensors, theirs.tensors, atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("task", "keys"),
    [
        ("ner", {"zero": 1}),
        ("clm", {"zero": 2, "offload": "optimizer"}),
        ("mlm", {"zero": 3, "offload": "all", "activation_checkpointing": True}),
    ],
    ids=["1", "2", "3"],
)
def test_the_losses_and_weights_of_the_default_mode(project, task, keys):
    job = project.job(task, (31, 5, 5), train=TRAIN | keys, cluster__workers=2)
    assert_as_by_default(job, run(job, launcher=Gang(2)))


@pytest.mark.parametrize(("stage", "then"), [(1, 3), (2, 1), (3, 3)])
def test_saved_on_two_workers_and_resumed_on_another_count(project, stage, then):
    slow = project.write("slow", "")
    job = project.job(rows=(31, 5, 5), train=TRAIN | {"zero": stage}, cluster__workers=[1, 3])
    job = scripted(job, slow_while=str(slow))
    with pytest.raises(Stopped):
        run(job, launcher=Gang(2, stop_at=1))
    slow.unlink()
    result = run(job, launcher=Gang(then))
    assert sizes(job) == [2, then] and result.steps_redone == 0
    assert_as_by_default(job, result)


def test_a_checkpoint_of_the_default_mode_resumes_under_zero(project):
    job = project.job(rows=(31, 5, 5), train=TRAIN)
    with pytest.raises(Stopped):
        run(job, launcher=stopping_when(lambda status: status.step >= 3))
    job = changed(job, train__zero=3, cluster__workers=2)
    assert_as_by_default(job, run(job, launcher=Gang(2)))


@pytest.mark.parametrize(("stage", "precision"), [(1, "bf16"), (2, "fp32"), (3, "fp32")])
def test_nan_on_one_worker_skips_the_step_on_all(project, stage, precision):
    train = TRAIN | {"zero": stage, "precision": precision}
    job = scripted(project.job(train=train, cluster__workers=2), nan_at=[7])
    result = run(job, launcher=Gang(2))
    assert result.steps_skipped == 1 and all(losses(job)[3:]) and result.metrics["test"]["loss"] < 2


@pytest.mark.parametrize(("stage", "offload"), [(1, "none"), (2, "none"), (2, "optimizer"), (3, "none")])
def test_gradients_of_bf16_weights_are_summed_in_float32(project, stage, offload):
    """With these betas and no clipping, Adam's first moment is the gradient itself."""
    train = TRAIN | {"steps": 1, "betas": [0, 0.9], "clip": 0, "precision": "bf16"}
    job = project.job(rows=[31], train=train | {"zero": stage, "offload": offload}, cluster__workers=2)
    run(job, launcher=Gang(2))
    run(plain := project.job(rows=[31], name="plain", train=train))
    ours, theirs = (
        torch.cat([each.flatten() for each in read_newest(locate(folder_of(own)))[0].tensors["exp_avg"].values()])
        for own in (job, plain)
    )
    assert (ours - theirs).norm() < 0.05 * theirs.norm()
    assert (ours.bfloat16() == ours)[ours != 0].float().mean() < 0.5


def test_lora_on_a_sharded_base_in_bf16(project):
    job = project.job("completion", (31, 5), lora={}, train=TRAIN | {"zero": 3, "precision": "bf16"})
    run(changed(job, cluster__workers=2), launcher=Gang(2))
    run(plain := changed(job, name="plain", train__zero=0))
    assert losses(job) == pytest.approx(losses(plain), abs=0.05)


def test_an_explained_error_stops_the_gang(project):
    job = scripted(project.job(train=TRAIN | {"zero": 2}, cluster__workers=2), nan_at=list(range(99)))
    with pytest.raises(TrainingError, match="not finite in 7 steps"):
        run(job, launcher=Gang(2))
