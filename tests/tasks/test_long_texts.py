"""A classifier or a regressor that reads whole documents."""

import json
import random

import numpy as np
import pytest
import torch
import transformers

import raytrain
from raytrain import InputError
from raytrain.data.records import Record
from raytrain.pipeline.plan import make_plan, materialize
from raytrain.tasks.core import long_texts
from raytrain.tasks.core.loading import build_model
from tests.rigs import corpora
from tests.rigs.endpoints import ask, running
from tests.rigs.project import Project, assert_undisturbed, changed, run
from tests.rigs.threads import ThreadCluster

WINDOWS = {"long_texts": "windows"}
TRAIN = {"steps": 110, "batch_size": 12, "micro_batch": 12, "lr": 1e-2, "schedule": "constant", "eval_every": 110}


def buried(rows, seed=0):
    """Each text gets filler around it, and starts beyond the first window."""
    rng = random.Random(seed)

    def filler(least, most):
        return " ".join(rng.choices(corpora.FILLERS, k=rng.randint(least, most)))

    return [row | {"text": f"{filler(32, 50)} {row['text']} {filler(0, 20)}"} for row in rows]


def job_for(project, task, count=240, **keys):
    rows = [buried(corpora.BY_TASK[task](size, seed), seed) for seed, size in enumerate((count, 24))]
    return project.job(task, rows, options=WINDOWS, **keys)


@pytest.fixture(scope="module")
def learnt(tmp_path_factory, models):
    job = job_for(Project(tmp_path_factory.mktemp("windows"), models), "classification", train=TRAIN)
    return job, run(job)


def test_windows_find_what_cutting_never_sees(learnt):
    job, result = learnt
    cut = run(changed(job, name="cut", options={}, train__steps=20))
    assert result.metrics["dev"]["accuracy"] > 0.9 and cut.metrics["dev"]["accuracy"] < 0.6
    check = raytrain.check(job)
    assert (check.windowed["train"], check.truncated["train"]) == (240, 0)


@pytest.mark.parametrize(("task", "goal"), [("multi_label", 0.8), ("regression", 0.8)])
def test_the_other_tasks_learn_and_name_their_passages(project, task, goal):
    result = run(job_for(project, task, train=TRAIN | {"batch_size": 24, "micro_batch": 24}))
    assert next(iter(result.metrics["dev"].values())) > goal
    text = "the old case " * 20 + "loan bank " + "of the year " * 20
    (answer,) = raytrain.load(result.model).predict([text])
    assert "loan bank" in (answer["passages"][0] if task == "multi_label" else answer["passage"])["text"]


def test_the_passage_is_the_one_with_the_evidence_wherever_the_model_runs(learnt, project):
    job, result = learnt
    text = "the old case " * 30 + "fever cough " + "of the year " * 10
    (answer,) = raytrain.load(result.model).predict([text])
    passage = answer["passage"]
    assert answer["label"] == "health" and "truncated" not in answer
    assert "fever cough" in passage["text"] == text[passage["start"] : passage["end"]]

    export = {
        "name": "small",
        "storage": job.storage,
        "task": job.task,
        "data": job.data.model_dump(exclude_unset=True),
    }
    exported = raytrain.run(export | {"export": {"model": result.model, "int8": False}})
    with running(project.folder / "shelf", {"it": exported.model}) as url:
        best = ask(url, "it", [text]).json()[0][0]
    assert (best["label"], best["passage"], best["score"]) == ("health", passage, pytest.approx(answer["score"], 1e-3))


def test_a_passage_has_its_offsets_in_the_file_as_it_is_stored(learnt, project):
    text = "the old case\r\n" * 30 + "fever cough"
    (answer,) = raytrain.load(learnt[1].model).stream(project.write("letters/a.txt", text.encode()).parent)
    assert answer["passage"]["end"] == len(text) and "\r\n" in answer["passage"]["text"]


def test_plain_transformers_gives_the_same_score_from_the_same_windows(learnt):
    folder, text = learnt[1].model, " ".join(random.Random(0).choices(corpora.WORDS, k=84))  # three whole windows
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    inputs = tokenizer(text, truncation=True, max_length=32, stride=3, return_overflowing_tokens=True)["input_ids"]
    logits = transformers.AutoModelForSequenceClassification.from_pretrained(folder)(torch.tensor(inputs)).logits
    expected = logits.exp().mean(dim=0).log().softmax(dim=0).max().item()
    assert raytrain.load(folder).predict([text])[0]["score"] == pytest.approx(expected, abs=1e-4)


def test_a_pass_holds_few_windows_and_the_gradient_is_that_of_one_pass(project, monkeypatch):
    rows = [{"text": "the old loan " * 200, "label": "a"}, {"text": "a fever", "label": "b"}]
    plan = make_plan(project.job(rows=[rows], options=WINDOWS))
    task, run_spec = plan.model_spec.task, materialize(plan)[0]
    model, passes = build_model(plan.job, task, run_spec.model.fetch()).eval(), []
    model.register_forward_pre_hook(lambda _, __, named: passes.append(len(named["input_ids"])), with_kwargs=True)
    batch = task.collate(run_spec.data.open()["train"].take([0, 1]), np.random.default_rng(0))

    def gradient():
        return torch.autograd.grad(task.loss(model, batch), model.bert.encoder.layer[0].output.dense.weight)[0]

    in_passes = gradient()
    assert max(passes) == 4 and len(batch.inputs["input_ids"]) > 20
    monkeypatch.setattr("raytrain.tasks.core.sequence._MIN_ROWS_IN_A_PASS", 100)
    assert torch.allclose(in_passes, gradient(), atol=1e-7) and in_passes.any()


def test_a_step_draws_at_most_max_windows_and_any_cluster_gives_the_same_bytes(project):
    job = job_for(project, "classification", 16, train__steps=4, train__exact=True, cluster__workers=[1, 2])
    job = changed(job, options__max_windows=2, options__overlap=0.5)
    plan = make_plan(job)
    examples = materialize(plan)[0].data.open()["train"].take([0])
    draws = [
        plan.model_spec.task.collate(examples, np.random.default_rng(seed)).inputs["input_ids"] for seed in range(6)
    ]
    assert {len(ids) for ids in draws} == {2} and len({json.dumps(ids.tolist()) for ids in draws}) > 1
    assert any("options.max_windows" in warning for warning in plan.warnings)
    assert_undisturbed(job, run(job, launcher=ThreadCluster(2)))


def test_a_student_learns_from_a_teacher_that_reads_windows(learnt, project):
    pool = project.write("pool.jsonl", buried(corpora.classification(240, seed=7)))
    distill = {"teacher": learnt[1].model, "unlabeled": str(pool), "gold": 0}
    assert run(job_for(project, "classification", 6, train=TRAIN, distill=distill)).metrics["dev"]["accuracy"] > 0.85


def test_of_a_pair_the_longer_text_is_windowed(make_task):
    task = make_task("classification", labels=["a", "b"], **WINDOWS)
    (item,) = task.encode([Record("court lease", "the old case " * 40)])
    question = task.tokenizer.encode(["court lease"])[0].tolist()
    assert len(item.examples) > 3 and all(each["input_ids"][1:3].tolist() == question for each in item.examples)
    outputs = [np.array([0, number == 2], dtype=np.float32) for number in range(len(item.examples))]
    passage = task.decode(item, outputs)["passage"]
    assert passage["in"] == "text_pair" and passage["start"] == item.examples[2]["passage"][1] > 0


def test_a_text_that_is_tokenized_in_stretches_has_the_same_windows(make_task, monkeypatch):
    task, text = make_task("regression", "gpt2", **WINDOWS), " ".join(corpora.WORDS * 3)
    whole = task.encode([Record(text), Record("")])
    monkeypatch.setattr(long_texts, "_CHARACTERS_AT_A_TIME", 50)
    for one, other in zip(whole, task.encode([Record(text), Record("")]), strict=True):
        np.testing.assert_equal(one.examples, other.examples)


@pytest.mark.parametrize(
    ("task", "keys", "said"), [("classification", {"train__zero": 3}, "train.zero"), ("prompted", {}, "long_texts")]
)
def test_what_cannot_read_windows_says_so(project, task, keys, said):
    with pytest.raises(InputError, match=said):
        raytrain.check(project.job(task, options__long_texts="windows", **keys))
