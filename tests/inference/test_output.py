"""What `predict` writes, read back by the libraries that its users read it with."""

import csv
import gzip
import io
import json
import os
import subprocess
import sys
import tracemalloc

import pyarrow.parquet as pq
import pytest
import torch
import transformers

import raytrain
from raytrain import InputError
from raytrain.commands import predict
from raytrain.data.spreadsheets import escape_formula
from raytrain.inference import tables
from raytrain.inference.label_studio import PreAnnotations
from raytrain.inference.output import Output
from tests.rigs import corpora

TEXTS = [row["text"] for row in corpora.classification(5, seed=9)] + ["the " * 100]
ROWS = [{"id": f"{number:03}", "text": text} for number, text in enumerate(TEXTS)]


@pytest.fixture(scope="module")
def model(trained):
    return raytrain.load(trained("classification"))


def table_in(file, separator=","):
    content = gzip.decompress(file.read_bytes()) if file.suffix == ".gz" else file.read_bytes()
    return list(csv.DictReader(io.StringIO(content.decode(), newline=""), delimiter=separator))


@pytest.mark.parametrize(("name", "separator"), [("out.csv", ","), ("OUT.TSV", "\t"), ("out.csv.gz", ",")])
def test_a_table_has_a_column_that_only_its_last_row_fills(model, project, name, separator):
    file, output = project.write("in.jsonl", ROWS), project.folder / name
    assert model.predict_file(file, output, keep=["id"], probabilities=True) == len(ROWS)
    assert table_in(output, separator) == [
        {"id": row["id"], "label": answer["label"], "score": str(answer["score"])}
        | {f"probabilities.{label}": str(chance) for label, chance in answer["probabilities"].items()}
        | {"truncated": "True" if row is ROWS[-1] else ""}
        for row, answer in zip(ROWS, model.predict(TEXTS, probabilities=True), strict=True)
    ]


def test_parquet_keeps_the_types_of_rows_that_come_late(trained, project, monkeypatch):
    monkeypatch.setattr(tables, "_GROUP_BYTES", 1)
    rows = [{"text": "the case", "n": None}, {"text": "of alice", "n": "a"}, {"text": ["in", "lima"], "n": ["b"]}]
    model, output = raytrain.load(trained("ner")), project.folder / "out.parquet"
    model.predict_file(project.write("in.jsonl", rows), output, keep=["n"])
    expected = model.predict([row["text"] for row in rows])
    assert [len(answer["entities"]) for answer in expected] == [0, 1, 1]
    assert pq.read_table(output).to_pylist() == [
        {"n": kept, "tags": None} | answer for kept, answer in zip([None, "a", '["b"]'], expected, strict=True)
    ]


@pytest.mark.parametrize("name", ["out.jsonl", "out.csv", "out.parquet", "out.json"])
def test_memory_does_not_grow_with_the_file_and_no_records_are_no_fault(project, monkeypatch, name):
    monkeypatch.setattr(tables, "_GROUP_BYTES", 100_000)
    output = Output.named(project.folder / name, None, "in.csv", "model", "label", "text")
    assert output.write([]) == 0 and output.write([{"label": "a"}]) == 1
    tracemalloc.start()
    try:
        assert output.write({"label": "a" * 10_000 + str(number)} for number in range(1000)) == 1000
        assert tracemalloc.get_traced_memory()[1] < 2_000_000
    finally:
        tracemalloc.stop()
    assert [file.name for file in project.folder.iterdir()] == [name]


def test_the_name_says_the_format_unless_one_is_chosen(model, project):
    file, expected = project.write("in/in.jsonl", ROWS), model.predict(TEXTS)
    for name, chosen in [("out", None), ("out.txt", None), ("out.ndjson", None), ("out.json", "jsonl")]:
        model.predict_file(file, project.folder / name, format=chosen)
        assert list(map(json.loads, (project.folder / name).read_text().splitlines())) == expected
    for name, chosen, said in [
        ("new.xlsx", None, r"cannot write a \.xlsx file"),
        ("new.csv.zip", None, r"cannot write a \.zip file"),
        ("new.parquet.gz", None, "compresses itself"),
        ("new.csv", "excel", "Choose from jsonl"),
    ]:
        with pytest.raises(InputError, match=said):
            model.predict_file(file, project.folder / name, format=chosen)
    assert not list(project.folder.glob("new*"))
    with pytest.raises(InputError, match="in the input folder"):
        model.predict_file(file.parent, file)


def test_text_stays_text_in_a_spreadsheet(model, project):
    formulas = ["=1+1", "+a1", "-2+3", "@SUM(A1)", " \n=1", "\t1", "\uff1d1"]
    plain = ["-1", "-0.25", "a=b", 'two\r\nlines, "quoted"']
    file = project.write("in.jsonl", [{"text": text, "=note": text} for text in formulas + plain])
    for name, separator in [("out.csv", ","), ("out.tsv", "\t")]:
        model.predict_file(file, project.folder / name, keep=["=note"])
        found = [row["'=note"] for row in table_in(project.folder / name, separator)]
        assert found == [f"'{text}" for text in formulas] + plain
    assert escape_formula(-1.5e-7) == -1.5e-7


@pytest.mark.parametrize("task", ["classification", "multi_label"])
def test_every_labels_probability_is_that_of_transformers(trained, task):
    model, expected = raytrain.load(trained(task)), transformers.pipeline("text-classification", trained(task))
    for text, answer in zip(TEXTS[:5], model.predict(TEXTS[:5], probabilities=True), strict=True):
        theirs = {each["label"]: each["score"] for each in expected(text, top_k=None)}
        assert tuple(answer["probabilities"]) == model.labels
        assert answer["probabilities"] == pytest.approx(theirs, abs=1e-5)


def test_probabilities_on_a_worker_and_from_a_model_that_has_none(trained, model, project, command):
    answer = predict._answerer(trained("classification"), {}, True, torch.get_num_threads())
    assert answer([raytrain.Record(TEXTS[0])]) == model.predict(TEXTS[:1], probabilities=True)
    status, _, error = command("predict", trained("ner"), project.write("in.jsonl", ROWS), "--probabilities")
    assert status == 2 and "has a probability for each" in error


def test_each_document_of_a_folder_is_named(model, project):
    for name, text in {"a.txt": "a loan", "b.txt": "", "c.txt": "the court\r\nof appeal"}.items():
        project.write(f"docs/{name}", text)
    project.write("docs/d/e.csv", "text\nfever\ncough\n")
    for place in (project.folder / "docs", project.folder / "docs" / "**" / "*"):
        assert [answer["file"] for answer in model.stream(place)] == ["a.txt", "b.txt", "c.txt", "d/e.csv", "d/e.csv"]
    assert "file" not in next(model.stream(project.folder / "docs" / "a.txt"))


@pytest.mark.parametrize("keep", [[], ["folder"], ["file"]])
def test_entities_of_a_folder_are_at_their_places_in_its_files(trained, project, keep):
    files = {"a/1.txt": "the case\r\nof Alice\r\nin Oslo", "b/1.txt": "", "c.txt": "the report\r\n\r\nin Lima"}
    for name, text in files.items():
        project.write(f"docs/{name}", text)
    answers = raytrain.load(trained("ner")).stream(project.folder / "docs", keep=keep)
    found = {each["file"]: [files[each["file"]][e["start"] : e["end"]] for e in each["entities"]] for each in answers}
    assert found == {"a/1.txt": ["Alice", "Oslo"], "b/1.txt": [], "c.txt": ["Lima"]}


def test_a_file_name_that_is_not_utf_8(model, project):
    project.write(os.fsdecode(b"docs/caf\xe9.txt"), "a loan")
    for name in ("out.jsonl", "out.csv", "out.json", "out.parquet"):
        assert model.predict_file(project.folder / "docs", project.folder / name) == 1
    assert pq.read_table(project.folder / "out.parquet")["file"].to_pylist() == ["caf\\udce9.txt"]


def pre_annotated(model, project, rows, **keys):
    model.predict_file(project.write("in.jsonl", rows), project.folder / "out.json", **keys)
    return json.loads((project.folder / "out.json").read_text())


def test_entities_for_label_studio(trained, project):
    rows = [{"text": "the case\r\nof Alice in Oslo", "id": "7"}, {"text": "the case", "id": "8"}]
    found, nothing = pre_annotated(raytrain.load(trained("ner")), project, rows, keep=["id", "text"], from_name="ner")
    (prediction,) = found["predictions"]
    assert (found["data"], prediction["model_version"], nothing["predictions"][0]["result"]) == (rows[0], "run", [])
    assert [each["value"] for each in prediction["result"]] == [
        {"start": 13, "end": 18, "text": "Alice", "labels": ["PER"]},
        {"start": 22, "end": 26, "text": "Oslo", "labels": ["LOC"]},
    ]
    assert {(each["from_name"], each["to_name"], each["type"]) for each in prediction["result"]} == {
        ("ner", "text", "labels")
    }
    assert len({each["id"] for each in prediction["result"]}) == 2 and 0.5 < prediction["score"] <= 1


@pytest.mark.parametrize(
    ("task", "row", "kind", "value"),
    [
        ("classification", {"text": "a loan of the bank"}, "choices", {"choices": ["finance"]}),
        ("multi_label", {"text": "the fever and the cough"}, "choices", {"choices": ["health"]}),
        (
            "question_answering",
            {"question": "the first", "context": "the old case of alice in the new report"},
            "labels",
            {"start": 16, "end": 21, "text": "alice", "labels": ["Answer"]},
        ),
    ],
)
def test_other_answers_for_label_studio(trained, project, task, row, kind, value):
    (found,) = pre_annotated(raytrain.load(trained(task)), project, [row])
    (result,) = found["predictions"][0]["result"]
    assert (result["type"], result["value"], found["data"]["text"]) == (kind, value, row.get("context") or row["text"])


def test_written_text_and_numbers_for_label_studio(trained, project):
    model = raytrain.load(trained("completion"))
    (result,) = pre_annotated(model, project, ROWS[:1])[0]["predictions"][0]["result"]
    assert (result["type"], result["value"]) == ("textarea", {"text": [model.predict(TEXTS[:1])[0]["output"]]})
    model = raytrain.load(trained("regression"))
    (result,) = pre_annotated(model, project, ROWS[:1])[0]["predictions"][0]["result"]
    assert (result["type"], result["value"]) == ("number", {"number": model.predict(TEXTS[:1])[0]["value"]})


@pytest.mark.parametrize("sides", [{"head": 1, "tail": 0}, {"head_concept": "D2", "tail_concept": "D1"}])
def test_relations_for_label_studio(sides):
    marked = [[0, 5, "Sign", ["D1"]], [11, 15, "Drug", ["D2"]], [17, 22, "Sign", ["D1"]]]
    record, answer = raytrain.Record("fever from dose, fever", extra=marked), sides | {"label": "causes", "score": 0.75}
    task = PreAnnotations("m", "label", "text").task_for(record, {}, {"relations": [answer]})
    *spans, arrow = task["predictions"][0]["result"]
    starts = {span["id"]: span["value"]["start"] for span in spans}
    assert (starts[arrow["from_id"]], starts[arrow["to_id"]], arrow["labels"], len(starts)) == (11, 0, ["causes"], 3)


def test_what_label_studio_cannot_show_is_refused(models, project):
    with pytest.raises(InputError, match="--format jsonl"):
        pre_annotated(raytrain.load(models["gpt2"]), project, ROWS)
    assert not (project.folder / "out.json").exists()


def test_a_terminal_is_shown_control_characters_and_a_pipe_gets_them(trained, project, command, monkeypatch):
    note = "a\x1b[2J\x9b31m\x7f\u202e\u2028\rb"
    arguments = "predict", trained("classification"), project.write("in.jsonl", [{"text": "a", "n": note}]), "--keep=n"
    line = command(*arguments)[1]
    assert line.isascii() and line[:-1].isprintable() and json.loads(line)["n"] == note
    assert note in command(*arguments, "--format=csv")[1]
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    shown = command(*arguments, "--format=tsv")[1]
    assert shown.startswith("n\tlabel\tscore\n") and not set(shown) & set("\x1b\x9b\x7f\u202e\r")
    status, _, error = command(*arguments, "--format=parquet")
    assert status == 2 and "-o out.parquet" in error


def test_a_template_is_taken_as_typed_whatever_has_been_imported():
    code = "from raytrain.config.overrides import parse_overrides as f; print(f(['options.template=Say: {text}']))"
    said = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True)
    assert said.stdout.strip() == str({"options.template": "Say: {text}"})
