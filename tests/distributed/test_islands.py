"""`train.islands`: its arithmetic against plain torch, and the promise at any worker count and through faults."""

import copy
import dataclasses
import itertools
import json
from pathlib import Path

import pytest
import torch
from safetensors.torch import load

import raytrain
from raytrain import InputError, Stopped
from raytrain.pipeline.plan import make_plan, materialize
from raytrain.training.data_loader import StepLoader, phases_of
from raytrain.training.distill import training_examples
from raytrain.training.engines.islands import IslandEngine
from raytrain.training.loop import Trainer
from tests.rigs.project import assert_undisturbed, changed, events, lines, losses, run, sizes, stopping_when, weights
from tests.rigs.sweeps import sweep_of, tune
from tests.rigs.threads import ThreadCluster, Worker, once, together, until_someone_joins


def on_islands(project, task="classification", **keys):
    own = {"train__islands": {"count": 3, "steps": 4}, "train__steps": 18, "train__batch_size": 9, "train__exact": True}
    return project.job(task, (46, 9, 9), **own | {"train__eval_every": 6, "cluster__workers": [1, 3]} | keys)


@pytest.mark.parametrize("exact", [False, True])
def test_the_weights_are_those_of_diloco_in_plain_torch(project, exact):
    quiet = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
    keys = {"schedule": "constant", "warmup": 0, "weight_decay": 0, "eps": 1e-5, "keep_best": False, "exact": exact}
    keys |= {"islands": {"count": 3, "steps": 2, "outer_lr": 0.7, "outer_momentum": 0.9}, "steps": 5}
    job = on_islands(project, config=quiet, **{f"train__{key}": value for key, value in keys.items()})
    plan = make_plan(job)
    run_spec = materialize(plan)[0]
    model = Trainer(run_spec, torch.device("cpu")).state.engine.model
    (phase,) = phases_of(run_spec, plan.task, training_examples(run_spec, run_spec.data.open()))
    outer = torch.optim.SGD(model.parameters(), lr=0.7, momentum=0.9, nesterov=True)
    squares = [torch.zeros_like(each) for each in model.parameters()]
    for steps in ([1, 2], [3, 4], [5]):
        ends, roots = [], []
        for island in range(3):
            own = copy.deepcopy(model)
            inner = torch.optim.AdamW(own.parameters(), lr=3e-3, eps=1e-5, weight_decay=0)
            for each, square in zip(own.parameters(), squares, strict=True):
                moments = {"exp_avg": torch.zeros_like(each), "exp_avg_sq": square.clone()}
                inner.state[each] = moments | {"step": torch.tensor(steps[0] - 1.0)}
            for step in steps:
                batch = plan.task.collate(phase.examples.take(phase.sampler.indices(step)[island::3]), None)
                for each in own.parameters():
                    each.grad = torch.zeros_like(each)
                (plan.task.loss(own, batch) / batch.targets).backward()
                torch.nn.utils.clip_grad_norm_(own.parameters(), 1.0)
                inner.step()
            ends.append([each.detach() for each in own.parameters()])
            roots.append([inner.state[each]["exp_avg_sq"].sqrt() for each in own.parameters()])
        for each, theirs in zip(model.parameters(), zip(*ends, strict=True), strict=True):
            each.grad = each.detach() - sum(theirs) / 3
        squares = [(sum(theirs) / 3) ** 2 for theirs in zip(*roots, strict=True)]
        outer.step()
    run(job)
    torch.testing.assert_close(load(weights(job)), dict(model.state_dict()), atol=2e-5, rtol=0)


def test_the_islands_share_out_each_batch_and_draw_their_own_masks(project):
    plan = make_plan(on_islands(project, "mlm"))
    run_spec = materialize(plan)[0]
    loader = StepLoader(plan.task, phases_of(run_spec, plan.task, None), seed=0)
    parts = [loader.make(1, island, 3) for island in range(3)]
    assert sum(part.tokens for part in parts) == loader.make(1).tokens
    assert len({part.key for part in parts} | {loader.make(1).key}) == 4


@pytest.mark.parametrize(
    ("task", "workers", "keys"),
    [
        ("classification", 2, {}),
        ("mlm", 3, {"train__optimizer": "muon"}),
        ("retrieval", 2, {}),
        ("ner", 3, {"train__unfreeze": 3}),
        ("clm", 2, {"lora": {}}),
    ],
)
def test_any_number_of_workers_gives_the_same_bytes(project, task, workers, keys):
    """The sixth step ends an epoch with one example, so two islands have none."""
    job = on_islands(project, task, cluster__workers=workers, **keys)
    assert_undisturbed(job, run(job, launcher=ThreadCluster(workers)))
    assert sizes(job) == [workers]
    assert [line["step"] for line in lines(job)] == list(range(1, 19))
    assert [line["step"] for line in events(job, "evaluated")] == [8, 12, 18]


@pytest.mark.parametrize("point", ["work", "before exchange", "after exchange"])
def test_a_lost_worker_and_a_newcomer_leave_the_same_bytes(project, point):
    job = on_islands(project, cluster__workers=[1, 3], train__steps=30)
    script = together(once(point, Worker.die, rank=0, step=4, size=2), until_someone_joins(12))
    assert_undisturbed(job, run(job, launcher=ThreadCluster(2, script, pace=0.2)))
    assert sizes(job)[-2:] == [1, 2]


def test_a_stop_waits_for_the_round_and_a_longer_run_is_the_one_that_was_asked_for_at_first(project):
    job = on_islands(project, train__schedule="wsd", train__warmup=2)
    with pytest.raises(Stopped):
        run(job, launcher=stopping_when(lambda status: status.step >= 3))
    assert len(lines(job)) % 4 == 0
    run(job)
    longer = changed(job, train__steps=26)
    run(longer)
    at_once = changed(longer, name="at-once")
    run(at_once)
    assert (losses(longer), weights(longer)) == (losses(at_once), weights(at_once))


def test_it_learns_and_rounding_the_exchange_changes_little(project):
    keys = {"train__exact": False, "train__steps": 96, "train__lr": 5e-3, "train__eval_every": 96}
    job = on_islands(project, train__exchange="bf16", cluster__workers=2, train__batch_size=24, **keys)
    result = run(job, launcher=ThreadCluster(2))
    alone = changed(job, name="alone", cluster__workers=1)
    run(alone)
    assert result.metrics["dev"]["accuracy"] > 0.8
    assert losses(job)[:12] == pytest.approx(losses(alone)[:12], abs=1e-2)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"train__skip_spikes": 4}, "skip_spikes cannot be used with train.islands"),
        ({"train__batch_size": 2}, "a batch of 2 cannot be split among 3 islands"),
        ({"train__optimizer": "tests.training.optimizers.sgd:SGD"}, "Set `second_moments`"),
    ],
)
def test_what_islands_cannot_do_is_refused(project, keys, message):
    with pytest.raises(InputError, match=message):
        raytrain.check(on_islands(project, **keys))


def test_overflows_on_several_islands_halve_the_loss_scale_once(project, monkeypatch):
    """Each of the three islands overflows in another step of the first round."""
    calls, update, scales = itertools.count(), IslandEngine.update, []
    accumulate = Trainer._accumulate

    def overflowing(*args, **kwargs):
        return dataclasses.replace(update(*args, **kwargs), finite=next(calls) not in (0, 5, 10))

    monkeypatch.setattr(IslandEngine, "update", overflowing)
    monkeypatch.setattr(Trainer, "_accumulate", lambda *args: scales.append(args[2]) or accumulate(*args))
    run(on_islands(project, train__precision="fp16", train__exact=False, train__steps=5))
    assert scales[12:] == [scales[0] / 2] * 3


def test_a_task_that_compares_texts_is_told_that_it_sees_only_an_islands(project):
    job = project.job("retrieval", train__islands={"count": 2}, train__batch_size=8)
    assert any("compares only the 4 examples of one island" in text for text in raytrain.check(job).warnings)
    with pytest.raises(InputError, match="needs 2 examples on each island"):
        raytrain.check(changed(job, train__islands__count=8))


def test_a_child_of_pbt_goes_on_from_the_round_that_was_scored(project):
    job = on_islands(project, train__steps=8, train__eval_every=None, train__schedule="constant", cluster__workers=1)
    space = {"train.lr": {"loguniform": [1e-5, 2e-2]}}
    result = tune(sweep_of(project, job, space=space, trials=2, scheduler={"kind": "pbt", "every": 0.5}, metric="loss"))
    child = result.trials[-1]
    logs = (Path(result.folder, "trials", name, "metrics.jsonl") for name in (child["name"], child["parent"]))
    own, parents = ([json.loads(line)["lr"] for line in log.read_text().splitlines()] for log in logs)
    assert own[:4] == parents[:4]
    assert own[4:] == [child["values"]["train.lr"]] * 4 != parents[4:]


def test_rounds_that_keep_a_scheduler_from_comparing_trials_are_refused(project):
    job = on_islands(project, train__steps=20, train__islands__steps=20, train__eval_every=None, cluster__workers=1)
    with pytest.raises(InputError, match="compares trials at step 2, but one with rounds of 20 steps"):
        tune(sweep_of(project, job, space={"train.lr": {"grid": [1e-3, 1e-2]}}, scheduler="asha"))
    fits, late = tune(sweep_of(project, job, space={"train.islands.steps": {"grid": [2, 8]}}, scheduler="asha")).trials
    assert (fits["status"], late["status"]) == ("finished", "failed")
    assert "is not scored until step 8" in late["error"]


def test_check_says_when_a_link_would_bound_a_job_and_its_advice_helps(project):
    job = project.job("clm", (48, 4), cluster__workers=4)
    found = raytrain.check(job)
    flops = 6 * found.parameters * 8 * found.max_length
    ring_bits = 1.5 * 32 * found.parameters
    assert found.gigabits_needed == pytest.approx(4 * ring_bits / 1e9 / (flops / 40e9 / 4), rel=0.5)
    assert not raytrain.check(changed(job, cluster__gigabits=found.gigabits_needed)).warnings
    slow = changed(job, cluster__gigabits=found.gigabits_needed / 16)
    (warning,) = raytrain.check(slow).warnings
    assert "about 4.0 times as long" in warning
    assert "train.islands.count=4" in warning
    assert not raytrain.check(changed(slow, train__islands__count=4)).warnings
    assert raytrain.check(changed(job, cluster__workers=1)).gigabits_needed is None
