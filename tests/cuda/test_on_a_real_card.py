"""What a simulated card cannot show: CUDA's kernels, the compiler, NCCL and DeepSpeed."""

import psutil
import pytest
import torch

import raytrain
from raytrain.distributed.process_group import AbortableProcessGroup
from raytrain.distributed.rendezvous import RendezvousStore
from raytrain.pipeline.launchers import on_ray
from tests.rigs.background import RayRun
from tests.rigs.project import assert_undisturbed, changed, lines, losses, run, sizes
from tests.rigs.scripted import scripted

pytestmark = pytest.mark.usefixtures("real_card")

NO_DROPOUT = {"hidden_dropout_prob": 0, "attention_probs_dropout_prob": 0}


def on_cpu(job):
    twin = changed(job, name="cpu", cluster={"gpus": 0}, train__precision="fp32", train__compile=False)
    run(changed(twin, train__zero=0, train__offload="none"))
    return losses(twin)


@pytest.mark.parametrize("task", ["classification", "multi_label", "regression", "ner", "mlm", "clm"])
@pytest.mark.parametrize(("precision", "tolerance"), [("fp32", 1e-3), ("auto", 0.1), ("fp16", 0.05)])
def test_the_losses_of_a_cpu(project, task, precision, tolerance):
    config = {"resid_pdrop": 0, "embd_pdrop": 0, "attn_pdrop": 0} if task == "clm" else NO_DROPOUT
    job = project.job(task, config=config, train__precision=precision, train__lr=1e-3)
    result = run(job)
    assert not result.steps_skipped and losses(job) == pytest.approx(on_cpu(job), abs=tolerance)
    scores = raytrain.load(result.model).evaluate(project.folder / "test.jsonl").metrics
    assert scores["loss"] == pytest.approx(result.metrics["test"]["loss"], abs=tolerance)


def test_fp16_lowers_its_scale_until_the_gradient_fits(project):
    rows = [{"text": f"case {number}", "target": 200 + number} for number in range(48)]
    job = project.job("regression", [rows], train__precision="fp16", train__steps=40)
    assert 0 < run(job).steps_skipped < 20 and lines(job)[-1]["loss"] < lines(job)[0]["loss"]


@pytest.mark.parametrize("how", [True, "graphs"])
def test_compiled(project, how):
    job = project.job(config=NO_DROPOUT, train__compile=how, train__precision="fp32")
    run(job)
    assert losses(job) == pytest.approx(on_cpu(job), abs=1e-3)


def test_an_nccl_link_is_made_used_and_given_up_twice():
    meeting, card = RendezvousStore("127.0.0.1"), torch.device("cuda:0")
    for generation in (1, 2):
        link = AbortableProcessGroup("nccl", card, meeting.host, check=lambda: None)
        link.connect(meeting.address, generation, rank=0, size=1)
        assert link.all_gather_object({"view": generation}) == [{"view": generation}]
        assert link.broadcast(torch.arange(3)).tolist() == [0, 1, 2]
        link.close()


def test_two_ray_workers_share_the_card_and_one_is_killed(project):
    slow = project.write("slow", "")
    job = project.job(train__steps=300, train__exact=True, cluster__workers=[1, 2])
    job = scripted(job, slow_while=str(slow))
    with RayRun(job) as running:
        running.steps_on(2)
        next(child for child in psutil.Process().children(True) if "RayTrainWorker" in "".join(child.cmdline())).kill()
        running.steps_on(1)
        running.steps_on(2)
        slow.unlink()
        result = running.future.result()
    assert sizes(job)[-3:] == [2, 1, 2] and result.provenance["gpus"] == 0.5
    assert_undisturbed(job, result)


@pytest.mark.parametrize(
    ("zero", "offload", "precision", "workers"),
    [(1, "none", "fp16", 1), (2, "optimizer", "bf16", 1), (3, "all", "bf16", 1), (2, "none", "bf16", 2)],
)
def test_zero_on_ray(project, zero, offload, precision, workers):
    train = {"steps": 12, "batch_size": 8, "lr": 1e-3, "zero": zero, "offload": offload, "precision": precision}
    job = project.job(config=NO_DROPOUT, train=train, cluster__workers=workers)
    assert run(job, launcher=on_ray).provenance["gpus"] == 1 / workers
    assert losses(job) == pytest.approx(on_cpu(job), abs=0.1)
