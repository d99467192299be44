"""Students that learn from a teacher alone: their own data has wrong answers, or none."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

import raytrain
from raytrain import InputError, Stopped
from tests.rigs import corpora
from tests.rigs.project import assert_undisturbed, changed, events, losses, run, stopping_when

LONGER = {"train": {"steps": 120, "batch_size": 32, "micro_batch": 32, "lr": 5e-3, "eval_every": 120}}


def pool_of(project, task, count=200):
    rows = corpora.BY_TASK[task](count, 5)
    if task == "retrieval":  # whose queries and passages are all just texts
        rows = [{"query": text} for row in rows for text in row.values()]
    return project.write("pool.jsonl", [{k: v for k, v in row.items() if k not in corpora.ANSWERS} for row in rows])


@pytest.mark.parametrize(
    "task", ["classification", "multi_label", "regression", "ner", "question_answering", "retrieval", "summarization"]
)
def test_a_student_with_another_tokenizer_learns_from_the_pool(project, trained, task):
    effort = {"multi_label": 4, "retrieval": 2}.get(task, 1)  # two heads are slow to learn several things at once
    distill = {"teacher": trained(task), "unlabeled": str(pool_of(project, task, 200 * effort)), "gold": 0}
    student = "t5" if task == "summarization" else "roberta"
    job = project.job(task, (6, 40), student, distill=distill, data__max_length=16 if task == "ner" else 32, **LONGER)
    scores = run(changed(job, train__steps=120 * effort)).metrics["dev"]
    metric, teachers = next(iter(raytrain.load(trained(task)).evaluate(project.folder / "dev.jsonl").metrics.items()))
    assert scores[metric] > 0.9 * teachers > 0.6


def test_a_t5_tagger_teaches_a_small_one(project, trained):
    distill = {"teacher": trained("sentscore"), "unlabeled": str(pool_of(project, "sentscore")), "gold": 0}
    job = project.job("ner", (corpora.short_ner(6), corpora.short_ner(40, 1)), distill=distill, **LONGER)
    assert run(job).metrics["dev"]["f1"] > 0.7


def test_labels_are_aligned_by_name(project, trained):
    teacher = Path(shutil.copytree(trained("classification"), project.folder / "teacher"))
    tensors, config = load_file(teacher / "model.safetensors"), json.loads((teacher / "config.json").read_text())
    save_file(
        {k: v.roll(1, 0) if k.startswith("classifier") else v for k, v in tensors.items()},
        teacher / "model.safetensors",
    )
    names = ["LAW", "money", "health"]
    config |= {"id2label": dict(enumerate(names)), "label2id": {name: n for n, name in enumerate(names)}}
    (teacher / "config.json").write_text(json.dumps(config))
    two_of_three = [row for row in corpora.classification(30, 1) if row["label"] != "health"]
    job = project.job(rows=(96, two_of_three), distill={"teacher": str(teacher), "gold": 0}, **LONGER)
    with pytest.raises(InputError, match="only the teacher has 'money'; only the data has 'finance'"):
        run(job)
    student = run(changed(job, distill__labels={"money": "finance"}))
    export = run(project.job(rows=(96, two_of_three), name="export", export={"model": student.model, "max_drop": 1}))
    assert student.metrics["dev"]["accuracy"] == export.comparison["teacher"]["score"] == 1


def test_held_out_texts_leave_the_pool_however_they_are_written(project, trained):
    rows = corpora.classification(60)
    project.write("pool.txt", "".join(f"  {row['text'].upper()}\n" for row in rows) + "a new text\n" * 2)
    distill = {"teacher": trained("classification"), "unlabeled": "pool.txt"}
    found = raytrain.check(project.job(rows=[rows], distill=distill, data__split={"dev": 0.1, "test": 0.2}))
    assert found.pool == {"kept": 1, "held_out": 18, "repeated": 43} and found.examples["train"] == 42


def test_labelling_goes_on_from_the_blocks_that_are_stored(project, trained, monkeypatch):
    monkeypatch.setattr("raytrain.data.preparation.encoding.EVALUATION_CHUNK", (4, 1000))
    distill = {"teacher": trained("classification"), "unlabeled": str(pool_of(project, "classification", 80))}
    job = project.job(distill=distill, train__exact=True)
    with pytest.raises(Stopped):
        run(job, launcher=stopping_when(lambda status: status.message == "1 of 4 blocks"))
    result = run(job)
    assert [(line["blocks"], line["reused"]) for line in events(job, "labelled")] == [(3, 1)]
    run(again := changed(job, name="again", distill__temperature=4))
    assert not events(again, "labelled")
    shutil.rmtree(Path(job.storage, ".cache", "labelled"))
    assert_undisturbed(job, result)


def test_a_teacher_asked_at_each_step_teaches_the_same(project, trained):
    job = project.job("ner", distill={"teacher": trained("ner")})
    asked, matched = (changed(job, name=f"hidden-{weight}", distill__hidden=weight) for weight in (1e-9, 1))
    run(job), run(asked), run(matched)
    assert losses(asked) == pytest.approx(losses(job), abs=1e-3) and losses(matched)[0] > losses(job)[0] + 0.01


@pytest.mark.parametrize("task", ["mlm", "clm"])
def test_a_language_model_moves_towards_its_teacher(project, trained, task):
    job = project.job(
        task, distill={"teacher": trained(task), "gold": 0, "hidden": 0.1}, train__steps=40, train__lr=1e-2
    )
    run(job)
    assert sum(losses(job)[-5:]) < sum(losses(job)[:5]) / 2


def test_vocabularies_of_one_size_are_not_taken_for_the_same(project, trained):
    student = Path(shutil.copytree(project.models["bert"], project.folder / "student"))
    text = (student / "tokenizer.json").read_text()
    (student / "tokenizer.json").write_text(
        text.replace('"loan"', '"x_"').replace('"bank"', '"loan"').replace('"x_"', '"bank"')
    )
    with pytest.raises(InputError, match="needs a student with the teacher's tokenizer"):
        raytrain.check(changed(project.job("mlm", distill={"teacher": trained("mlm")}), model=str(student)))
    with pytest.raises(InputError, match="a model for mlm, not for classification"):
        raytrain.check(project.job(distill={"teacher": trained("mlm")}))
    reader = {"teacher": trained("question_answering")}
    with pytest.raises(InputError, match="empty_windows: null"):
        raytrain.check(project.job("question_answering", distill=reader, options__empty_windows=1))


def test_a_causal_model_that_samples_by_default_teaches_completion(project):
    teacher = Path(shutil.copytree(project.models["gpt2"], project.folder / "teacher"))
    (teacher / "generation_config.json").write_text(json.dumps({"do_sample": True, "temperature": 0.7, "top_p": 0.9}))
    job = project.job("completion", [8], distill={"teacher": str(teacher)}, train__steps=2)
    assert run(job).steps == 2 and events(job, "labelled")


@pytest.mark.parametrize(("task", "stack"), [("classification", "bert.encoder.layer"), ("clm", "transformer.h")])
def test_a_student_of_chosen_layers(project, task, stack):
    deep = run(project.job(task, name="deep", weights="random", config={"num_hidden_layers": 3}, train__steps=1)).model
    job = changed(
        project.job(task, layers=[0, 2], train__lr=1e-30, train__steps=1), model=deep, distill={"teacher": deep}
    )
    theirs, ours = (load_file(Path(folder, "model.safetensors")) for folder in (deep, run(job).model))
    assert not any(name.startswith(f"{stack}.2.") for name in ours)
    assert all(
        torch.allclose(value, theirs[name.replace(f"{stack}.1.", f"{stack}.2.")]) for name, value in ours.items()
    )
    with pytest.raises(InputError, match="from 0 to 2"):
        raytrain.check(changed(job, layers=[3]))
