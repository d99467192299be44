"""A decoder classifies a text at its last token, whatever its config and its tokenizer say of padding."""

import json
from pathlib import Path

import pytest
import transformers

import raytrain
from tests.models.test_families import ROWS, STILL, TEXTS, alone_and_together, chances, in_plain_transformers
from tests.rigs import families
from tests.rigs.project import changed, losses, run

CLASSIFIER = "AutoModelForSequenceClassification"
PERCENT = families.FAMILIES["gpt2"][0]().convert_tokens_to_ids("%")
CASES = {
    "an ordinary token": ("gpt2", {}, PERCENT),
    "none": ("gpt2", {}, None),
    "not the tokenizer's": ("qwen2", {}, 1),
    "none, and each text ends in the end token": ("llama", {"add_eos_token": True}, None),
    "out of range, and each text ends in the end token": ("llama", {"add_eos_token": True}, -1),
    "the end token, in which each text ends": ("llama", {"add_eos_token": True}, 2),
}


def classifier(project, case):
    family, settings, pad_id = CASES[case]
    tokenizer = families.FAMILIES[family][0]()
    for name, value in settings.items():
        setattr(tokenizer, name, value)
    names = dict(enumerate(["finance", "health", "law"]))
    return families.make(family, project.folder / "start", CLASSIFIER, tokenizer, pad_token_id=pad_id, id2label=names)


@pytest.mark.parametrize("case", CASES)
def test_a_model_trained_elsewhere_answers_as_it_does_alone_in_transformers(project, case):
    start, texts = classifier(project, case), [*TEXTS, "bank<|endoftext|>", "bank</s>"]
    expected = [in_plain_transformers(start, [text], split_special_tokens=True)[0] for text in texts]
    assert alone_and_together(start, texts) == [expected, expected]


@pytest.mark.parametrize("case", CASES)
def test_training_reads_what_the_model_read_alone_and_saves_it_so(project, case):
    start, rows = classifier(project, case), ROWS[:4]
    dropouts = dict.fromkeys(("attn_pdrop", "embd_pdrop", "resid_pdrop"), 0.0) if CASES[case][0] == "gpt2" else {}
    job = changed(project.job(rows=[rows], train=STILL, config=dropouts), model=start)
    model = run(job).model
    assert losses(job) == [pytest.approx(raytrain.load(start).evaluate(project.folder / "train.jsonl").metrics["loss"])]
    expected = in_plain_transformers(model, TEXTS)
    assert alone_and_together(model, TEXTS) == [expected, expected]
    assert chances(start, TEXTS[:2]) == expected[:2]


def test_an_export_of_a_model_trained_elsewhere(project):
    start = classifier(project, "an ordinary token")
    exported = run(project.job(rows=[ROWS, ROWS[:2]], export={"model": str(start), "int8": False})).model
    assert chances(exported, TEXTS[:3]) == [in_plain_transformers(start, [text])[0] for text in TEXTS[:3]]


def test_a_teacher_is_not_misled_by_its_students_padding(project):
    """The student is a copy of it with another pad token, and so has nothing to learn."""
    start, dropouts = str(classifier(project, "an ordinary token")), ("attn_pdrop", "embd_pdrop", "resid_pdrop")
    distill = {"teacher": start, "hidden": 1, "gold": 0}
    job = project.job(rows=[ROWS], train=STILL, config=dict.fromkeys(dropouts, 0.0), distill=distill)
    run(job := changed(job, model=start))
    assert losses(job) == [pytest.approx(0, abs=1e-5)]


def test_a_pad_id_of_the_jobs_own_that_cannot_be_used(project):
    warnings = raytrain.check(project.job(model="gpt2", config={"pad_token_id": PERCENT})).warnings
    assert "config.pad_token_id is no special token, so 0 is used in its place." in warnings


def test_the_first_rules_train_as_they_did_and_say_so(project, caplog):
    job = changed(project.job(rows=[ROWS], train=STILL, data__rules=1), model=classifier(project, "an ordinary token"))
    assert any("different pad tokens" in warning for warning in raytrain.check(job).warnings)
    model = run(job).model
    assert json.loads(Path(model, "config.json").read_text())["pad_token_id"] == PERCENT
    assert transformers.AutoTokenizer.from_pretrained(model).pad_token_id == 0
    expected = [in_plain_transformers(model, [text])[0] for text in TEXTS]
    assert alone_and_together(model, TEXTS) == [expected, expected]
    assert "different pad tokens" in caplog.text
