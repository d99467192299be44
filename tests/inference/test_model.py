import json
import shutil

import pytest
import transformers

import raytrain
from raytrain import InputError
from tests.rigs import corpora
from tests.rigs.project import Project, run

TEXTS = [row["text"] for row in corpora.classification(300, seed=9)]


@pytest.fixture(scope="module")
def trained(tmp_path_factory, models):
    return run(Project(tmp_path_factory.mktemp("trained"), models).job()).model


@pytest.fixture(scope="module")
def model(trained):
    return raytrain.load(trained)


def test_the_folder_is_a_plain_hugging_face_model(trained, model):
    expected = transformers.pipeline("text-classification", trained)(TEXTS[:20])
    assert model.predict(TEXTS[:20]) == [pytest.approx(answer, abs=1e-5) for answer in expected]


def test_a_model_from_elsewhere_loads(trained, model, tmp_path):
    shutil.copytree(trained, tmp_path / "other", ignore=shutil.ignore_patterns("raytrain.json"))
    assert raytrain.load(tmp_path / "other").predict(TEXTS[:3]) == model.predict(TEXTS[:3])


def test_one_line_for_each_record_in_order(model, project):
    texts = [*TEXTS, ""]
    file = project.write("in.csv", "ID;Text\n" + "".join(f"{n};{text}\n" for n, text in enumerate(texts)))
    assert model.predict_file(file, project.folder / "out.jsonl") == len(texts)
    written = list(map(json.loads, (project.folder / "out.jsonl").read_text().splitlines()))
    assert written[::25] == [pytest.approx(model.predict([text])[0], abs=1e-5) for text in texts[::25]]


def test_chosen_columns_are_carried_through(model, project):
    file = project.write("in.csv", "ID,text,label\n" + "".join(f"{n:05},{text},x\n" for n, text in enumerate(TEXTS)))
    answers = list(model.stream(file, keep=["id", "label"]))
    assert [answer["id"] for answer in answers] == [f"{n:05}" for n in range(len(TEXTS))]
    assert answers[-1]["input_label"] == "x" and answers[-1]["label"] == model.predict(TEXTS[-1:])[0]["label"]
    with pytest.raises(InputError, match="no 'key'"):
        list(model.stream(file, keep=["key"]))


def test_a_text_that_is_cut_is_flagged(model):
    assert ["truncated" in answer for answer in model.predict(["the " * n for n in (30, 31, 20_000)])] == [0, 1, 1]


def test_a_bad_row_leaves_the_old_output_alone(model, project):
    file, output = project.write("in.jsonl", '{"text": "a"}\n{"txt": "b"}\n'), project.write("out.jsonl", "old")
    with pytest.raises(InputError, match=r"in\.jsonl:2"):
        model.predict_file(file, output)
    with pytest.raises(InputError, match="is the input itself"):
        model.predict_file(file, file)
    assert output.read_text() == "old" and len(list(project.folder.iterdir())) == 2


def test_labels_are_matched_by_name(model, project):
    answers = model.predict(TEXTS[:4])
    rows = [{"text": text, "label": answer["label"]} for text, answer in zip(TEXTS, answers, strict=False)]
    found = model.evaluate(project.write("a.jsonl", [*rows, {"text": "the", "label": "sport"}]))
    assert found.metrics["accuracy"] == 0.8 and "'sport'" in found.warnings[0]


def test_pairs(project):
    rows = [row | {"second": "the case"} for row in corpora.classification(16)]
    model = raytrain.load(run(project.job(rows=[rows], data__text_pair="second")).folder)
    assert model.predict([("a loan", "the case")]) == model.predict([{"text": "a loan", "second": "the case"}])
    with pytest.raises(InputError, match="takes text and second"):
        model.predict(["a loan"])


def test_entities_in_raw_text_words_and_nothing(project):
    model = raytrain.load(run(project.job("ner", [48], train__steps=40, train__lr=1e-2)).model)
    text = "the case of Alice, in Oslo. " * 30
    raw, words, empty = model.predict([text, ["in", "oslo"], ""])
    assert [text[entity["start"] : entity["end"]] for entity in raw["entities"]].count("Oslo") == 30
    assert (words["tags"], empty) == (["O", "B-LOC"], {"entities": []})


def test_another_file_is_read_as_in_training_but_for_what_is_overridden(project):
    rows = "".join(f'"{row["text"]},{row["label"]},law\n' for row in corpora.classification(12))
    file = project.write("rows.csv", "text,kind,other\n" + rows)
    model = raytrain.load(run(project.job(rows=[], data__train=file, data__quoting=False, data__target="kind")).model)
    assert model.evaluate(file).per_label["law"]["support"] < 12
    assert model.evaluate(file, {"data.label": "other"}).per_label["law"]["support"] == 12
