"""Whole runs in this process."""

import math

import pytest
import torch
import transformers
from safetensors.torch import load
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import raytrain
from raytrain.config.train import Train
from raytrain.data.samplers import ShuffleSampler
from raytrain.pipeline.plan import make_plan, materialize
from raytrain.training.data_loader import StepLoader, phases_of
from raytrain.training.optim.schedules import learning_rate
from tests.rigs import corpora
from tests.rigs.project import changed, events, folder_of, lines, losses, run, weights

NO_DROPOUT = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}


@pytest.mark.parametrize(
    ("task", "model", "metric"),
    [
        ("classification", "gpt2", "accuracy"),
        ("classification", "albert", "accuracy"),
        ("multi_label", "distilbert", "micro_f1"),
        ("ner", "roberta", "f1"),
    ],
)
def test_a_labelled_task_is_learnt_and_evaluate_agrees(project, task, model, metric):
    result = run(project.job(task, (240, 30, 30), model, train={"steps": 120, "lr": 5e-3, "micro_batch": 32}))
    assert result.metrics["test"][metric] > 0.85
    for split, scores in result.metrics.items():
        assert raytrain.load(result.model).evaluate(project.folder / f"{split}.jsonl").metrics == pytest.approx(
            scores, abs=1e-5
        )


@pytest.mark.parametrize("task", ["mlm", "clm"])
def test_a_language_model_lowers_held_out_loss(project, task):
    job = project.job(task, (240, 30, 30), train={"steps": 60, "lr": 1e-2, "batch_size": 16, "micro_batch": 16})
    before, after = raytrain.load(job.model).evaluate(project.folder / "test.jsonl").metrics, run(job).metrics["test"]
    assert after["loss"] < 0.85 * before["loss"]
    assert after["perplexity"] == pytest.approx(math.exp(after["loss"]))


def test_the_loop_is_a_plain_pytorch_loop(project):
    """Sorting, micro-batches, sparse gradients and the flat buffer against none of them."""
    rows = corpora.classification(20)
    start = run(project.job(rows=[rows], name="start", config=NO_DROPOUT)).model
    train = {"steps": 7, "batch_size": 8, "micro_batch": 3, "lr": 1e-2, "clip": 0.2, "warmup": 0, "weight_decay": 0.1}
    job = changed(project.job(rows=[rows], train=train), model=start)
    run(job)

    model = transformers.AutoModelForSequenceClassification.from_pretrained(start)
    tokenizer = transformers.AutoTokenizer.from_pretrained(start)
    decayed = {name: "bias" not in name and "LayerNorm" not in name for name, _ in model.named_parameters()}
    groups = [{"params": [p], "weight_decay": 0.1 * decayed[name]} for name, p in model.named_parameters()]
    optimizer = torch.optim.AdamW(groups, lr=1e-2)
    schedule = transformers.get_linear_schedule_with_warmup(optimizer, 0, 7)
    for line in lines(job):
        batch = [rows[index] for index in ShuffleSampler(20, 8, 0).indices(line["step"])]
        labels = torch.tensor([model.config.label2id[row["label"]] for row in batch])
        loss = model(**tokenizer([row["text"] for row in batch], padding=True, return_tensors="pt"), labels=labels).loss
        loss.backward()
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 0.2)
        expected = [loss.item(), norm.item(), schedule.get_last_lr()[0]]
        assert [line["loss"], line["grad_norm"], line["lr"]] == pytest.approx(expected, rel=1e-3)
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
    assert line["step"] == 7


def test_the_loss_is_a_mean_over_targets_not_over_micro_batches(project):
    """The gradient's norm is taken before Adam, which would hide a wrong scale."""
    rows = [{"tokens": ["alice", "oslo"], "tags": ["B-PER", "B-LOC"]}, {"tokens": ["the"] * 18, "tags": ["O"] * 18}]
    start = run(project.job("ner", [rows[1:] + rows], name="start", config=NO_DROPOUT, train__steps=3)).model
    job = changed(project.job("ner", [rows], train={"steps": 1, "batch_size": 2, "micro_batch": 1}), model=start)
    run(job)
    model = transformers.AutoModelForTokenClassification.from_pretrained(start)
    tokenizer, each = transformers.AutoTokenizer.from_pretrained(start), []
    for row in rows:
        labels = torch.tensor([[-100, *map(model.config.label2id.get, row["tags"]), -100]])
        each.append(model(**tokenizer(" ".join(row["tokens"]), return_tensors="pt"), labels=labels).loss)
    loss = (2 * each[0] + 18 * each[1]) / 20
    loss.backward()
    norm = torch.nn.utils.get_total_norm([parameter.grad for parameter in model.parameters()])
    assert [lines(job)[0][key] for key in ("loss", "grad_norm")] == pytest.approx([loss.item(), norm.item()], rel=1e-4)
    assert abs(loss - sum(each) / 2) > 0.05


def test_on_a_corpus_too_although_no_worker_knows_all_the_targets(project):
    job = project.job("mlm", [48], config=NO_DROPOUT, train__steps=1)
    run(job)
    plan, model = make_plan(job), transformers.AutoModelForMaskedLM.from_pretrained(job.model)
    step = StepLoader(plan.model_spec.task, phases_of(materialize(plan)[0], plan.model_spec.task, None), 0).make(1)
    batches = [*map(step.micro_batch, range(4))]
    logits = [model(**each.inputs).logits.flatten(0, 1)[each.answers["positions"]] for each in batches]
    loss = torch.nn.functional.cross_entropy(torch.cat(logits), torch.cat([each.answers["labels"] for each in batches]))
    loss.backward()
    norm = torch.nn.utils.get_total_norm([parameter.grad for parameter in model.parameters()])
    assert [lines(job)[0][key] for key in ("loss", "grad_norm")] == pytest.approx([loss.item(), norm.item()], rel=1e-4)


def test_recomputed_activations_drop_the_same_values_out(project):
    plain, other = project.job(name="plain"), project.job(train__activation_checkpointing=True)
    run(plain)
    run(other)
    assert losses(other) == pytest.approx(losses(plain), abs=1e-6)


def test_a_task_says_which_of_its_own_metrics_should_fall(project):
    job = changed(project.job(train__eval_every=2), task="tests.rigs.scripted:CountingErrors")
    result = run(job)
    errors = [line["metrics"]["errors"] for line in events(job, "evaluated")]
    assert result.metrics["dev"]["errors"] == min(errors) < max(errors) and result.lower_is_better == ["errors"]


def test_a_batch_with_nothing_masked_adds_zero(project):
    job = project.job("mlm", [48], options={"mask_rate": 0.002})
    assert run(job).steps_skipped == 0
    assert 0 in losses(job) and any(losses(job))


def test_the_seed_decides_the_run(project):
    jobs = [project.job(name=name, train__seed=seed) for name, seed in (("a", 0), ("b", 0), ("c", 1))]
    for job in jobs:
        run(job)
    assert weights(jobs[0]) == weights(jobs[1]) != weights(jobs[2])


@pytest.mark.parametrize(
    ("keys", "tolerance"),
    [
        ({"train__exact": True}, 1e-4),
        ({"train__precision": "bf16"}, 2e-2),
        ({"train__precision": "fp16"}, 2e-2),
    ],
)
def test_other_means_reach_the_same_end(project, keys, tolerance):
    plain, other = project.job(name="plain", config=NO_DROPOUT), project.job(config=NO_DROPOUT, **keys)
    run(plain)
    run(other)
    assert losses(other) == pytest.approx(losses(plain), abs=tolerance)
    assert {tensor.dtype for tensor in load(weights(other)).values()} == {torch.float32}


def test_tensorboard_reads_the_curves(project):
    job = project.job()
    run(job)
    board = EventAccumulator(str(folder_of(job) / "tensorboard")).Reload()
    assert [point.value for point in board.Scalars("train/loss")] == pytest.approx(losses(job))
    assert [point.step for point in board.Scalars("dev/accuracy")] == [e["step"] for e in events(job, "evaluated")]


@pytest.mark.parametrize("schedule", ["linear", "cosine", "constant", "inverse_sqrt"])
def test_schedules_follow_transformers(schedule):
    """Its rate for the first step is 0, so its warm-up is one step behind."""
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=1)
    name = "constant_with_warmup" if schedule == "constant" else schedule
    [factor] = transformers.get_scheduler(name, optimizer, 10, 100).lr_lambdas
    found = [learning_rate(Train(lr=1, schedule=schedule, warmup=0.1), step, 100) for step in range(1, 101)]
    expected = [factor(step if step <= 10 or schedule == "inverse_sqrt" else step - 1) for step in range(1, 101)]
    assert found == pytest.approx(expected)
