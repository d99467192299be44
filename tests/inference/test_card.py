"""The card's code gives raytrain's answers, and nobody's name breaks out of it."""

import re
import shutil
from pathlib import Path

import pytest
from markdown_it import MarkdownIt

import raytrain
from tests.rigs import corpora, families
from tests.rigs.project import changed, run

SHORT = ["the bank", "Alice in Oslo,", "bruno's\u200b co-op"]
LONG = "the court of appeal in oslo, and bruno's  lease of a new clinic. " * 5
HOSTILE = "x` <img src=a onerror=b> [c](d) | *e* _f_ \n\n# g\n```\n\x1b\u202e'\"\\ $room %s"


def parsed(folder):
    return MarkdownIt().enable("table").parse(Path(folder, "README.md").read_text(encoding="utf-8"))


def predictor(folder, monkeypatch):
    (code,) = [token.content for token in parsed(folder) if token.type == "fence"]
    assert "raytrain" not in re.sub(r'".*"', "", code)
    monkeypatch.chdir(folder)
    exec(code, names := {})
    return names["predict"]


def close(value):
    if isinstance(value, dict):
        return {key: close(each) for key, each in value.items() if key not in ("truncated", "passage")}
    if isinstance(value, list):
        return [close(each) for each in value]
    return pytest.approx(value, abs=1e-5) if isinstance(value, float) else value


def briefly_trained(project, task, family, rows=(8,), **keys):
    job = project.job(task, rows, train={"steps": 1, "lr": 1e-4}, **keys)
    return run(changed(job, model=families.make(family, project.folder / "start"))).model


def assert_the_same_answers(folder, monkeypatch, inputs):
    expected, predict = raytrain.load(folder).predict(inputs), predictor(folder, monkeypatch)
    assert [predict(*each) if isinstance(each, tuple) else predict(each) for each in inputs] == close(expected)
    assert len({str(each) for each in expected}) > 1


@pytest.mark.parametrize(
    ("task", "family", "options", "inputs"),
    [
        ("classification", "llama", {}, [*SHORT, LONG, "a</s>"]),
        ("multi_label", "deberta-v2", {"threshold": 0.4}, [*SHORT, LONG]),
        ("regression", "t5", {}, [*SHORT, LONG]),
        ("retrieval", "bert", {}, [*SHORT, LONG]),
        ("retrieval", "modernbert", {"pooling": "cls"}, SHORT),
        ("multiple_choice", "bert", {"count_from": 0}, [(text, ["a loan ", "the new court", "x"]) for text in SHORT]),
        ("question_answering", "bert", {"null_margin": -1}, [("the first", text) for text in (*SHORT, LONG)]),
        ("question_answering", "roberta", {"unanswerable": False, "max_answer_length": 3}, [("a", LONG), ("b", "c d")]),
        ("ner", "bert", {}, [*SHORT, LONG, "", "東京 and Ελλάδα"]),
        ("ner", "roberta", {"overlap": 0.5}, [*SHORT, LONG]),
        ("ner", "xlm-roberta", {}, [*SHORT, LONG]),
        ("domain_ner", "bert", {}, [(LONG, "news"), (LONG, "Travel")]),
        ("summarization", "bart", {"max_new_tokens": 5, "min_new_tokens": 3, "template": "sum: {text}"}, SHORT),
        ("completion", "gpt2", {"max_new_tokens": 6, "template": "{text}:", "stop": ["e"]}, SHORT),
        ("completion", "llama", {"max_new_tokens": 6, "num_beams": 2}, SHORT),
        ("prompted", "gpt2", {"template": "{text}:", "labels": {"law": "the court"}}, SHORT),
    ],
)
def test_the_code_gives_raytrains_answers(project, monkeypatch, task, family, options, inputs):
    assert_the_same_answers(briefly_trained(project, task, family, options=options), monkeypatch, inputs)


def test_a_t5_that_has_learnt_where_to_stop(trained, monkeypatch):
    assert_the_same_answers(trained("translation"), monkeypatch, ["the bank loan", "a fever and a cough", "court"])


def test_pairs_are_cut_alike(project, monkeypatch):
    rows = [row | {"second": "the case"} for row in corpora.classification(6)]
    folder = briefly_trained(project, "classification", "bert", [rows], data__text_pair="second")
    assert_the_same_answers(folder, monkeypatch, [("a", "b"), (LONG, "b"), (LONG, LONG[4:]), (LONG[4:], LONG)])


def test_the_code_refuses_a_prompt_that_it_would_not_cut_alike(project, monkeypatch):
    with pytest.raises(ValueError, match="too long"):
        predictor(briefly_trained(project, "completion", "gpt2"), monkeypatch)(LONG)


def test_a_task_with_no_short_way_says_so(project):
    folder = briefly_trained(project, "extractive_summarization", "bert")
    assert "has no code that gives the same answers" in Path(folder, "README.md").read_text()
    assert not [token for token in parsed(folder) if token.type == "fence"]


def test_names_stay_text(project):
    start = shutil.copytree(project.models["bert"], project.folder / HOSTILE)
    rows = [row | {"domain": HOSTILE} for row in corpora.ner(8)]
    job = changed(project.job("domain_ner", [rows, rows], train={"steps": 1}), model=start, name="_a_ (b)")
    tokens = parsed(run(job).model)
    inside = [child for token in tokens for child in token.children or ()]
    assert {child.type for child in inside} <= {"text", "code_inline", "softbreak"}
    assert [token.tag for token in tokens if token.type == "heading_open"].count("h1") == 1
    shown = HOSTILE.replace("\n", r"\n").replace("\x1b", r"\x1b").replace("\u202e", r"\u202e")
    texts = [child.content for child in inside]
    assert "_a_ (b)" in texts and f"{shown}_f1" in texts and any(f"from {shown}." in text for text in texts)


def test_labels_and_templates_stay_literals(project, monkeypatch):
    rows = [{"text": "a", "label": label} for label in ("plain", HOSTILE)]
    options = {"template": "```\n'\"$room %s {x} {text}:", "labels": {HOSTILE: "`'"}}
    folder = briefly_trained(project, "prompted", "gpt2", [rows], options=options, data__max_length=64)
    assert Path(folder, "README.md").read_text().count("```") == 2
    assert_the_same_answers(folder, monkeypatch, ["a", "the {text_pair} \\1"])


def test_a_reader_of_only_the_best_windows_has_no_code(project):
    folder = run(project.job("question_answering", [8], train__steps=1, options__best_windows=1)).model
    assert "has no code that gives the same answers" in Path(folder, "README.md").read_text()
