"""What long pretraining runs use: phases, LAMB and T-Fixup."""

import copy

import pytest
import torch
import transformers

import raytrain
from raytrain import Stopped
from raytrain.config.train import Train
from raytrain.training.optim.model_optimizer import ModelOptimizer
from tests.rigs.project import Killed, Killer, assert_undisturbed, changed, events, folder_of, lines, run, sizes
from tests.rigs.threads import ThreadCluster

PHASES = [
    {"share": 0.6, "max_length": 12, "batch_size": 12, "lr": 1e-2, "warmup": 2},
    {"share": 0.4, "batch_size": 4, "lr": 2e-3, "warmup": 0},
]


def test_phases_under_lamb_resume_exactly_on_other_workers(project):
    train = {"steps": 10, "micro_batch": 2, "phases": PHASES, "optimizer": "lamb", "exact": True}
    job = project.job("mlm", (200, 9), train=train, cluster__workers=[1, 3])
    assert [phase["steps"] for phase in raytrain.check(job).phases] == [6, 4]
    with pytest.raises(Stopped):
        run(job, launcher=ThreadCluster(3, stop_at=5))
    result = run(job)
    assert sizes(job) == [3, 1]
    assert [line["examples"] for line in lines(job)] == [12] * 6 + [4] * 4
    assert [line["tokens"] for line in lines(job)] == pytest.approx([12 * 10] * 6 + [4 * 30] * 4, abs=29)
    rates = [5e-3, 1e-2, 1e-2, 7.5e-3, 5e-3, 2.5e-3, 2e-3, 1.5e-3, 1e-3, 5e-4]
    assert [line["lr"] for line in lines(job)] == pytest.approx(rates)
    assert_undisturbed(job, result)


def test_evaluation_masks_never_change(project):
    phases = [{"share": 0.5, "max_length": 12}, {"share": 0.5}]
    jobs = [
        project.job(
            "mlm",
            name=masking,
            options__masking=masking,
            train={"steps": 2, "lr": 1e-30, "eval_every": 1, "seed": seed, "phases": phases},
        )
        for seed, masking in enumerate(("token", "span"))
    ]
    for job in jobs:
        run(job)
    scores = [line["metrics"]["loss"] for job in jobs for line in events(job, "evaluated")]
    assert len(scores) == 4 and len(set(scores)) == 1


def test_lamb_goes_where_adamw_would_and_as_far_as_the_rate_says():
    torch.manual_seed(0)
    model = torch.nn.Linear(5, 4)
    twin = copy.deepcopy(model)
    lamb = ModelOptimizer(model, Train(optimizer="lamb", lr=0.1, weight_decay=0.3))
    lamb.allocate_state()
    adam = torch.optim.AdamW(
        [{"params": [twin.weight]}, {"params": [twin.bias], "weight_decay": 0}], 0.1, weight_decay=0.3
    )
    for _ in range(4):
        twin.load_state_dict(model.state_dict())
        before = model.weight.detach().clone()
        for ours, theirs in zip(model.parameters(), twin.parameters(), strict=True):
            ours.grad = theirs.grad = torch.randn_like(ours)
        lamb.step(), adam.step()
        direction = (twin.weight - before) / (twin.weight - before).norm()
        torch.testing.assert_close(model.weight, before + 0.1 * before.norm() * direction)
        torch.testing.assert_close(model.bias, twin.bias)


def test_t_fixup_starts_as_published_and_learns_with_no_norm_and_no_warm_up(project):
    keys = {"weights": "random", "init": "t-fixup", "config": {"num_hidden_layers": 4}}
    start = run(project.job("mlm", [48], name="start", train={"steps": 1, "lr": 1e-30}, **keys)).model
    encoder = transformers.AutoModel.from_pretrained(start)
    assert not any(isinstance(module, torch.nn.LayerNorm) for module in encoder.modules())
    layer, scale = encoder.encoder.layer[0], 0.67 * 4**-0.25
    parts = (
        layer.attention.self.query,
        layer.attention.self.value,
        layer.output.dense,
        encoder.embeddings.word_embeddings,
    )
    expected = [32**-0.5, scale * 32**-0.5, scale * (2 / 96) ** 0.5, 32**-0.5 * 36**-0.25]
    assert [part.weight.std().item() for part in parts] == pytest.approx(expected, rel=0.06)
    job = project.job(rows=(240, 30), train={"steps": 60, "lr": 3e-3, "warmup": 0, "micro_batch": 32})
    assert run(changed(job, model=start)).metrics["dev"]["accuracy"] > 0.9


def test_a_failed_run_with_phases_is_not_taken_over_by_another_kind_of_job(project):
    job = project.job("mlm", (200, 9), train={"steps": 10, "phases": PHASES}, checkpoint__every=2)
    with pytest.raises(Killed):
        run(job, Killer(7))
    assert raytrain.status(folder_of(job)).state == "failed"
    with pytest.raises(raytrain.InputError, match=r"run:\n  its kind was train and is now vocabulary\nUndo"):
        run(changed(job, vocabulary={"kind": "wordpiece", "size": 150}))
