"""Where a written text ends, here and in plain transformers, and how much is written at a time."""

import dataclasses
import json
import shutil
from pathlib import Path

import pytest
import torch
import transformers

import raytrain
from raytrain.data.records import Record
from raytrain.inference.saved_model import SavedModel
from raytrain.tasks.core import generation_budget
from tests.rigs.project import changed, run

TEXTS = ["the loan was", "a fever in the city", "court"]


def copy_of(project, kind, **settings):
    folder = Path(shutil.copytree(project.models[kind], project.folder / "start", dirs_exist_ok=True))
    file = folder / "generation_config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | settings | {"_from_model_config": False}))
    return folder


def plainly(folder, causal, **settings):
    head = transformers.AutoModelForCausalLM if causal else transformers.AutoModelForSeq2SeqLM
    model, tokenizer, rows = head.from_pretrained(folder), transformers.AutoTokenizer.from_pretrained(folder), []
    for text in TEXTS:
        ids = tokenizer(text, return_tensors="pt").input_ids
        rows.append(model.generate(ids, **settings)[0, ids.shape[1] if causal else 1 :].tolist())
    return rows, tokenizer


def saved(folder):
    return json.loads(Path(folder, "generation_config.json").read_text())


def test_a_model_from_elsewhere_stops_at_each_of_its_ends(project):
    rows, _ = plainly(copy_of(project, "gpt2", no_repeat_ngram_size=1), True, max_new_tokens=8)
    folder = copy_of(project, "gpt2", no_repeat_ngram_size=1, eos_token_id=[0, *(row[3] for row in rows)])
    rows, tokenizer = plainly(folder, True, max_new_tokens=8)
    found = raytrain.load(folder, overrides={"task": "completion"}).predict(TEXTS)
    assert [each["output"] for each in found] == [tokenizer.decode(row[:-1]).strip() for row in rows]
    assert max(map(len, rows)) == 4


def test_the_search_of_a_model_from_elsewhere_gives_way_to_options(project):
    settings = {"num_beams": 2, "no_repeat_ngram_size": 2, "min_length": 5, "num_return_sequences": 2}
    folder = copy_of(project, "bart", **settings)
    rows, tokenizer = plainly(folder, False, max_new_tokens=9)
    found = raytrain.load(folder, overrides={"options.max_new_tokens": 9}).predict(TEXTS)
    assert [each["output"] for each in found] == [each.strip() for each in tokenizer.decode(rows, True)]
    folder = copy_of(project, "bart", **settings, stop_strings=["a"], repetition_penalty=99.0)
    options = SavedModel.find(str(folder), {"options.num_beams": 3}).task.options
    assert (options.num_beams, options.min_new_tokens, options.stop, options.repetition_penalty) == (3, 4, ("a",), 1)


@pytest.mark.parametrize(("task", "kind"), [("completion", "gpt2"), ("translation", "t5")])
def test_a_trained_model_stops_in_transformers_at_the_end_that_it_learnt(project, task, kind):
    tokenizer = transformers.AutoTokenizer.from_pretrained(project.models[kind])
    (loan,) = tokenizer(" loan", add_special_tokens=False).input_ids
    start, rows = copy_of(project, kind, eos_token_id=loan), [{"text": text, "target": "loan bank"} for text in TEXTS]
    job = project.job(task, [rows * 8, rows], train__steps=25, train__lr=1e-2, train__micro_batch=8)
    result = run(changed(job, model=str(start), train__eval_every=25))
    assert saved(result.model)["eos_token_id"] == tokenizer.eos_token_id and "max_new_tokens" not in saved(result.model)
    written, _ = plainly(result.model, task == "completion")
    assert written == [[*tokenizer(" loan bank", add_special_tokens=False).input_ids, tokenizer.eos_token_id]] * 3
    assert [each["output"] for each in raytrain.load(result.model).predict(TEXTS)] == ["loan bank"] * 3


@pytest.mark.parametrize(
    ("task", "kind", "named", "rules", "ends"),
    [
        ("summarization", "bart", [4, 70], 2, [2, 4]),
        ("summarization", "bart", [4, 70], 1, 2),
        ("clm", "gpt2", 70, 2, 0),
        ("span_corruption", "t5", 70, 2, 1),
    ],
)
def test_only_special_tokens_stay_ends_through_training(project, task, kind, named, rules, ends):
    job = project.job(task, [16], train__steps=1, data__rules=rules)
    folder = run(changed(job, model=str(copy_of(project, kind, eos_token_id=named)))).model
    assert saved(folder)["eos_token_id"] == ends


def test_a_model_of_the_first_rules_stops_only_at_its_trained_end_and_says_so(project):
    trained = SavedModel.find(str(copy_of(project, "gpt2", eos_token_id=70, num_beams=2)), {"task": "completion"})
    task = dataclasses.replace(trained.task, data_rules=1, options=trained.task.Options())
    task = task.in_folder(trained.folder, trained.config)
    assert (task.ends(70), task.options.num_beams, trained.task.ends(70)) == ([0], 1, [0, 70])
    assert task.faults_of_the_first_rules() == ["In plain transformers it stops only if you pass eos_token_id=0."]


@pytest.mark.parametrize(("kind", "name"), [("gpt2", "completion"), ("bart", "seq2seq"), ("gpt2", "prompted")])
def test_rows_times_beams_times_tokens_stay_within_the_budget(project, monkeypatch, kind, name):
    options = {"labels": ["a b", "b c", "c d", "d e"]} if name == "prompted" else {"num_beams": 4, "max_new_tokens": 3}
    trained = SavedModel.find(str(project.models[kind]), {"task": name, "options": options})
    task, model, rows = trained.task, trained.module("cpu"), []
    items = task.encode([Record(text) for text in TEXTS * 3])

    def answers():
        with torch.no_grad():
            outputs = task.infer(model, [item.examples[0] for item in items])
        return [next(iter(task.decode(item, [own]).values())) for item, own in zip(items, outputs, strict=True)]

    at_once = answers()
    monkeypatch.setattr(generation_budget, "TOKENS_ON_A_CPU", 2 * 4 * 64)
    model.base_model.register_forward_hook(lambda _, __, output: rows.append(len(output.last_hidden_state)))
    assert answers() == at_once and max(rows) == 2 * 4
