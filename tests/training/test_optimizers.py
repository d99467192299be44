"""Optimizers that are one file each: their updates are torch's own, and their state survives whatever befalls a run."""

import copy
import re
import sys
import textwrap
from pathlib import Path
from typing import get_args

import pytest
import torch
import transformers

import raytrain
from raytrain import InputError, Stopped
from raytrain.config.train import Train
from raytrain.pipeline.plan import make_plan, materialize
from raytrain.storage import locate
from raytrain.training import state as state_module
from raytrain.training.checkpoints import read_newest
from raytrain.training.local import LocalGroup
from raytrain.training.loop import Trainer
from raytrain.training.optim import registry
from raytrain.training.optim.adamw import AdamW
from raytrain.training.optim.model_optimizer import ModelOptimizer
from raytrain.training.optim.param_groups import depths_of
from raytrain.training.optim.schedules import SCHEDULES, learning_rate
from raytrain.training.progress import Progress
from tests.rigs.gang import Gang
from tests.rigs.project import assert_undisturbed, changed, events, folder_of, losses, run, sizes, stopping_when
from tests.rigs.threads import ThreadCluster, once, until_someone_joins
from tests.training.optimizers.lion import Lion, TorchLion
from tests.training.optimizers.sgd import SGD

EXAMPLES = {
    name.lower(): f"tests.training.optimizers.{name.lower()}:{name}"
    for name in ("SGD", "Lion", "Adafactor", "Muon", "NAdam")
}
EXAMPLES["torchs-muon"] = EXAMPLES.pop("muon")
EVERY = {name: name for name in registry.BUILT_IN} | EXAMPLES


def checkpoint_of(job):
    return read_newest(locate(folder_of(job)))[0].tensors


def trainer_for(job):
    return Trainer(materialize(make_plan(job))[0], torch.device("cpu"))


def torchs_own(name, model):
    """The optimizers that a user of plain torch would make. They make their own state."""

    def groups(wanted=lambda key, each: True):
        wanted_parameters = [each for key, each in model.named_parameters() if wanted(key, each)]
        return [{"params": [each], "weight_decay": 0.1 if each.ndim > 1 else 0} for each in wanted_parameters]

    def hidden(key, each):
        return ".layer." in key and each.ndim == 2

    if name.endswith("muon"):
        rest = torch.optim.AdamW(groups(lambda *named: not hidden(*named)), fused=True)
        return [torch.optim.Muon(groups(hidden), adjust_lr_fn="match_rms_adamw"), rest]
    if name == "adamw":
        return [torch.optim.AdamW(groups(), fused=True)]
    return [{"sgd": torch.optim.SGD, "adafactor": torch.optim.Adafactor, "nadam": torch.optim.NAdam}[name](groups())]


@pytest.mark.parametrize("unfreeze", [None, 2])
@pytest.mark.parametrize("name", ["adamw", "sgd", "adafactor", "muon", "torchs-muon", "nadam"])
def test_the_updates_are_torchs_own_on_the_same_gradients(models, name, unfreeze):
    torch.manual_seed(0)
    model = transformers.AutoModelForSequenceClassification.from_pretrained(models["bert"])
    twin, depths = copy.deepcopy(model), depths_of(model)
    train = Train(optimizer=EVERY[name], lr=1e-2, weight_decay=0.1, unfreeze=unfreeze)
    ours, theirs = ModelOptimizer(model, train), torchs_own(name, twin)
    ours.allocate_state()
    for step in range(1, 8):
        ours.prepare(step, 7, updates=step - 1)
        for (key, own), other in zip(model.named_parameters(), twin.parameters(), strict=True):
            frozen = step <= depths[key] * (unfreeze or 0)
            own.grad = torch.zeros_like(own) if frozen else torch.randn_like(own)
            other.grad = None if frozen else own.grad.clone()
        ours.step()
        for optimizer in theirs:
            for group in optimizer.param_groups:
                group["lr"] = learning_rate(train, step, 7)
            optimizer.step()
    # Torch's Muon iterates in bf16, and the built-in one in fp32. Its weights move by up to 0.04 here.
    torch.testing.assert_close(model.state_dict(), twin.state_dict(), rtol=0, atol=1e-3 if name == "muon" else 0)


def test_a_step_may_put_a_new_tensor_in_place_of_its_state():
    model = torch.nn.Linear(3, 2, bias=False)
    lion = ModelOptimizer(model, Train(optimizer=EXAMPLES["lion"], betas=(0.9, 0.5)))
    lion.allocate_state()
    momentum = lion.saved_state(model.weight)["momentum"]
    model.weight.grad = torch.ones(2, 3)
    lion.step(), lion.step()
    assert momentum.eq(0.75).all()


@pytest.mark.parametrize(
    ("name", "keys"),
    [
        *((name, {}) for name in EVERY),
        ("nadam", {"train__unfreeze": 2}),
        ("muon", {"lora": {}, "train__unfreeze": 3}),
    ],
    ids=[*EVERY, "unfreezing", "lora"],
)
def test_a_newcomer_a_stop_and_another_worker_count_leave_the_same_bytes(project, name, keys):
    train = {"steps": 8, "batch_size": 6, "micro_batch": 2, "lr": 3e-3, "exact": True, "eval_every": 2}
    job = project.job(rows=(24, 3), train=train | {"optimizer": EVERY[name]}, cluster__workers=[1, 3], **keys)
    with pytest.raises(Stopped):
        run(job, launcher=ThreadCluster(1, until_someone_joins(2), stop_at=4))
    result = run(job)
    assert sizes(job) == [1, 2, 1] and not events(job, "diverged")
    assert_undisturbed(job, result)
    ours, alone = checkpoint_of(job), checkpoint_of(changed(job, name="alone"))
    torch.testing.assert_close(ours, alone, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("name", "of_a_hidden_matrix", "of_a_bias"),
    [
        ("sgd", {}, {}),
        ("adamw", {"exp_avg": (32, 32), "exp_avg_sq": (32, 32)}, {"exp_avg": (32,), "exp_avg_sq": (32,)}),
        ("adafactor", {"row_var": (32, 1), "col_var": (1, 32)}, {"variance": (32,)}),
        ("muon", {"momentum_buffer": (32, 32)}, {"exp_avg": (32,), "exp_avg_sq": (32,)}),
    ],
    ids=["sgd", "adamw", "adafactor", "muon"],
)
def test_a_checkpoint_holds_what_was_declared_and_the_host_has_room_for_it(
    project, monkeypatch, name, of_a_hidden_matrix, of_a_bias
):
    asked, host_memory = [], state_module.HostMemory
    monkeypatch.setattr(
        state_module, "HostMemory", lambda size, **more: asked.append(size) or host_memory(size, **more)
    )
    run(job := project.job(rows=[8], train__steps=1, train__optimizer=EVERY[name]))
    stored = checkpoint_of(job)
    size = {kind: sum(each.nbytes for each in tensors.values()) for kind, tensors in stored.items()}
    assert asked == [sum(size.values()) + 2 * size["weights"]]
    del stored["weights"]
    assert stored.keys() == {*of_a_hidden_matrix, *of_a_bias}
    for part, expected in (("weight", of_a_hidden_matrix), ("bias", of_a_bias)):
        key = f"bert.encoder.layer.0.attention.self.query.{part}"
        assert {kind: tensors[key].shape for kind, tensors in stored.items() if key in tensors} == expected


def test_a_flipped_bit_in_declared_state_is_outvoted(project):
    job = project.job(rows=[24], train__steps=4, train__exact=True, train__optimizer=EXAMPLES["adafactor"])
    job = changed(job, cluster__workers=[1, 3], checkpoint__every=2)
    flip = once("after exchange", lambda worker: worker.corrupt("row_var"), rank=1, step=1)
    run(job, launcher=ThreadCluster(3, flip))
    assert [len(line["nodes"]) for line in events(job, "diverged")] == [1]


def test_after_half_a_transfer_the_state_starts_again_from_its_initial_values(project):
    state = trainer_for(project.job(rows=[8], train__optimizer=EXAMPLES["nadam"])).state
    with pytest.raises(ConnectionError), state.receiving(Progress(step=3), in_place=True) as take:
        for key in state.engine.layout["mu_product"]:
            take("mu_product", key, torch.tensor(0.5))
        raise ConnectionError
    state.restore(LocalGroup(None))
    assert {each.item() for _, each in state.engine.tensors("mu_product")} == {1}


@pytest.mark.parametrize(
    "state",
    [lambda self, each: {"velocity": torch.zeros_like(each)}, lambda self, each: {"momentum": torch.zeros(1)}],
    ids=["name", "shape"],
)
def test_a_checkpoint_with_other_state_is_refused(project, monkeypatch, state):
    job = project.job(rows=[8], train__optimizer=EXAMPLES["lion"])
    with pytest.raises(Stopped):
        run(job, launcher=stopping_when(lambda status: status.step >= 1))
    monkeypatch.setattr(Lion, "initial_state", state)
    with pytest.raises(InputError, match=r"does not have the state that train\.optimizer now declares.*in momentum"):
        run(job)


@pytest.mark.skipif(sys.platform != "linux", reason="DeepSpeed is installed on Linux only")
@pytest.mark.parametrize(("name", "stage"), [("sgd", 3), ("lion", 2)])
def test_a_shardable_optimizer_goes_on_under_zero(project, name, stage):
    train = {"steps": 5, "batch_size": 8, "micro_batch": 2, "lr": 1e-3, "optimizer": EXAMPLES[name]}
    job = project.job(rows=[24], train=train)
    run(plain := changed(job, name="plain"))
    with pytest.raises(Stopped):
        run(job, launcher=stopping_when(lambda status: status.step >= 1))
    run(changed(job, train__zero=stage, cluster__workers=2), launcher=Gang(2))
    assert losses(job) == pytest.approx(losses(plain), abs=1e-4)
    ours, theirs = checkpoint_of(job), checkpoint_of(plain)
    # The sign of a gradient that is only rounding error can differ, and Lion makes a whole step of it.
    torch.testing.assert_close(ours.pop("weights"), theirs.pop("weights"), rtol=0, atol=1e-2 if ours else 1e-6)
    torch.testing.assert_close(ours, theirs, rtol=0, atol=1e-6)


class Undeclared(SGD):
    def build(self, groups):
        return torch.optim.SGD(groups, momentum=0.9)


class HalfDeclared(AdamW):
    def initial_state(self, parameter):
        return {"step": torch.zeros(()), "exp_avg": torch.zeros_like(parameter)}


class Unfinished(raytrain.Optimizer):
    def build(self, groups):
        return torch.optim.SGD(groups)


class Regrouping(SGD):
    def build(self, groups):
        return torch.optim.SGD([each for group in groups for each in group["params"]])


class HalfSharded(SGD):
    def optimizer_for(self, model, name, parameter):
        return HalfSharded if parameter.ndim > 1 else AdamW


def one_step(name):
    model = torch.nn.Linear(3, 2)
    optimizer = ModelOptimizer(model, Train(optimizer=name))
    optimizer.allocate_state()
    model(torch.ones(3)).sum().backward()
    optimizer.step()


def test_a_run_stops_at_the_first_step_that_keeps_undeclared_state(project):
    job = project.job(rows=[8], train__optimizer=f"{__name__}:Undeclared")
    with pytest.raises(InputError, match="Undeclared keeps the state 'momentum_buffer', which its initial_state"):
        run(job)
    assert not losses(job)


@pytest.mark.parametrize(
    ("name", "message"),
    [("HalfDeclared", "reads the state 'exp_avg_sq'"), ("Regrouping", "with the groups that it was given")],
)
def test_a_wrapper_that_does_not_fit_its_torch_optimizer_is_refused(name, message):
    with pytest.raises(InputError, match=message):
        one_step(f"{__name__}:{name}")


HIDING_PLACES = {
    "its attribute count": lambda self, state: setattr(self, "count", 1),
    "its attribute defaults": lambda self, state: self.defaults.update(betas=(0.5, 0.5)),
    "param_groups[0]['k']": lambda self, state: self.param_groups[0].update(k=1),
    "belongs to no parameter": lambda self, state: self.state["shared"].update(k=1),
    "shape or type of the state 'momentum'": lambda self, state: state.update(momentum=torch.zeros(7)),
    "removes the state 'momentum'": lambda self, state: state.clear(),
}


@pytest.mark.parametrize("message", HIDING_PLACES)
def test_state_that_is_kept_anywhere_else_is_found(monkeypatch, message):
    monkeypatch.setattr(TorchLion, "step", lambda self: HIDING_PLACES[message](self, next(iter(self.state.values()))))
    with pytest.raises(InputError, match=re.escape(message)):
        one_step(EXAMPLES["lion"])


@pytest.mark.parametrize(
    ("state", "message"),
    [
        ({"weights": torch.zeros(1)}, "neither weights nor best"),
        ({"a/b": torch.zeros(1)}, "letters, digits and underscores"),
        ({"step": 0}, "'step' is of type int"),
        ({"step": torch.zeros(2)}, "a scalar for 'step'"),
    ],
)
def test_state_that_a_checkpoint_cannot_hold_is_refused(monkeypatch, state, message):
    monkeypatch.setattr(SGD, "initial_state", lambda self, parameter: state)
    with pytest.raises(InputError, match=message):
        one_step(EXAMPLES["sgd"])


@pytest.mark.parametrize(
    ("train", "message"),
    [
        ({"optimizer": "adam"}, "unknown optimizer 'adam'. Did you mean adamw\\? Choose from .*lamb"),
        ({"optimizer": "nowhere.at_all:Lion"}, "Cannot import the optimizer nowhere.at_all:Lion"),
        ({"optimizer": f"{__name__}:Nothing"}, "has no 'Nothing'"),
        ({"optimizer": "torch.optim:SGD"}, "not a subclass of raytrain.Optimizer. A torch optimizer needs"),
        ({"optimizer": f"{__name__}:Unfinished"}, "must define initial_state"),
        ({"optimizer": "lamb", "zero": 1}, "lamb needs each tensor whole.*cannot be used with train.zero"),
        ({"optimizer": "muon", "zero": 3}, "muon needs each tensor whole"),
    ],
)
def test_check_refuses_a_wrong_optimizer(project, train, message):
    with pytest.raises(InputError, match=message):
        raytrain.check(project.job(rows=[8], train=train))


def test_a_wrong_claim_to_be_shardable_is_refused(monkeypatch):
    model = torch.nn.Linear(3, 2)
    with pytest.raises(InputError, match="leaves parameters to another optimizer"):
        ModelOptimizer(model, Train(optimizer=f"{__name__}:HalfSharded", zero=1)).for_sharding()
    with pytest.raises(InputError, match="'mu_product' in another shape"):
        ModelOptimizer(model, Train(optimizer=EXAMPLES["nadam"])).allocate_sharded_state([torch.zeros(8)])


@pytest.mark.parametrize("source", ["registry", "manual"])
def test_the_printed_example_works_from_beside_the_job_file(project, monkeypatch, source):
    if source == "registry":
        code = textwrap.dedent(re.search(r"\n\n(    from .*?)\n\n\S", registry.__doc__, re.DOTALL)[1])
    else:
        page = Path(__file__).parents[2] / "docs" / "pretraining.md"
        code = re.search(r"```python\n(.*?)```", page.read_text(), re.DOTALL)[1]
    monkeypatch.setattr(sys, "path", list(sys.path))
    project.write(f"sgd_of_the_{source}.py", code)
    job = project.job(rows=[8], train__steps=2)
    file = project.job_file(job.with_values("train", optimizer=f"sgd_of_the_{source}:SGD"))
    run(job := changed(file))
    assert job.has_users_code and checkpoint_of(job).keys() == {"weights", "momentum_buffer"}


def test_a_job_file_can_name_every_schedule_and_no_other():
    assert set(get_args(Train.model_fields["schedule"].annotation)) == set(SCHEDULES)
