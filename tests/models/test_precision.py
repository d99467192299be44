"""Weights in 16 bits: all of them under ZeRO, and the frozen ones under LoRA. And no cache while training."""

import shutil

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load, load_file, save_file

import raytrain
from raytrain.inference.batching import outcomes_for
from raytrain.pipeline.plan import make_plan, materialize
from raytrain.tasks.core import capabilities
from raytrain.tasks.core.loading import build_model
from raytrain.training.device import tune_model
from raytrain.training.final_model import save_final_model
from tests.rigs import corpora
from tests.rigs.project import changed, examples_in, losses, run, weights


def built(job):
    plan = make_plan(job)
    run_spec = materialize(plan)[0]
    return plan.model_spec.task, build_model(plan.job, plan.model_spec.task, run_spec.model.fetch()), run_spec


def dev_batch(task, run_spec):
    items = run_spec.data.open()["dev"].chunk(0)
    return task.collate(examples_in(task, items), np.random.default_rng(0))


@pytest.mark.parametrize("name", corpora.BY_TASK)
def test_a_task_learns_and_answers_with_bf16_weights_and_no_autocast(project, name):
    task, model, run_spec = built(project.job(name, (8, 2)))
    expected = task.loss(model.eval(), batch := dev_batch(task, run_spec)).item()
    for parameter in model.parameters():
        parameter.data = parameter.data.bfloat16()
    (loss := task.loss(model, batch)).backward()
    assert loss.dtype == torch.float32 and loss.item() == pytest.approx(expected, rel=0.05)
    outcomes = outcomes_for(task, model, run_spec.data.open()["dev"].chunk(0), 4)
    assert task.metrics[0] in task.score(capabilities.settle(task, outcomes)).metrics


@pytest.mark.parametrize("name", ["classification", "completion", "translation"])
def test_frozen_matrices_in_the_compute_type_change_no_bit(project, monkeypatch, name):
    job = project.job(name, (16, 2), lora={}, train__precision="bf16", train__exact=True, train__steps=3)
    _, model, _ = built(job)
    small = {key for key, value in model.named_parameters() if value.dtype == torch.bfloat16}
    assert small == {key for key, _ in model.named_parameters() if key.endswith("base_layer.weight")} != set()
    run(job)
    monkeypatch.setattr("raytrain.tasks.core.loading.matrices_of", lambda model: {})
    monkeypatch.setattr("raytrain.models.frozen.matrices_of", lambda model: {})
    run(wide := changed(job, name="wide"))
    assert losses(job) == losses(wide) and weights(job) == weights(wide)


def test_a_bf16_base_is_saved_in_bf16_with_its_new_head_in_float32(project):
    base = shutil.copytree(project.models["bert"], project.folder / "base")
    stored = {key: value.bfloat16() for key, value in load_file(base / "model.safetensors").items()}
    save_file(stored, base / "model.safetensors", {"format": "pt"})
    job = changed(project.job(rows=(48, 9), lora={"targets": "value"}, train__lr=3e-2), model=str(base))
    result = run(job)
    saved = load(weights(job))
    assert {value.dtype for key, value in saved.items() if key not in stored} == {torch.float32}
    assert {value.dtype for key, value in saved.items() if key in stored} == {torch.bfloat16}
    (moved,) = (key for key in saved.keys() & stored.keys() if not saved[key].equal(stored[key]))
    assert moved.endswith("value.weight")
    loss = raytrain.load(result.model).evaluate(project.folder / "dev.jsonl").metrics["loss"]
    assert loss == pytest.approx(result.metrics["dev"]["loss"], abs=0.01)
    assert transformers.AutoModelForSequenceClassification.from_pretrained(result.model).dtype == torch.bfloat16


def test_an_export_takes_buffers_too(project):
    task, model, run_spec = built(project.job("summarization", [8]))
    bias = torch.full_like(model.final_logits_bias, 2)
    draft = save_final_model(run_spec, task, {"final_logits_bias": bias}, 1, {})
    assert load((run_spec.run / draft / "model.safetensors").read())["final_logits_bias"].equal(bias)


@pytest.mark.parametrize("name", ["classification", "ner"])
def test_a_decoder_keeps_no_cache_while_it_trains(project, name):
    """With one, each layer would be compiled by itself, until the compiler gave up."""
    job = project.job(name, (8, 2), "gpt2", weights="random", config={"n_layer": 3})
    task, model, run_spec = built(job)
    tune_model(model.train(), job.train, torch.device("cpu"))
    caches = []
    model.base_model.h[0].attn.register_forward_pre_hook(
        lambda _, given, named: caches.extend([*given, *named.values()]), with_kwargs=True
    )
    task.loss(model, dev_batch(task, run_spec))
    assert caches and not any(isinstance(each, transformers.Cache) for each in caches)
