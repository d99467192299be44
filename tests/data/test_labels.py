"""Labels, choices and answers as data frames, spreadsheets and `datasets` save them."""

import unicodedata

import pytest
from datasets import ClassLabel, Dataset, Features, List, Value

import raytrain
from raytrain import InputError
from raytrain.pipeline.plan import make_plan
from tests.rigs.files import Reader, labelled_table, table
from tests.rigs.project import changed, run

NAMES = ("law", "finance", "health")


@pytest.fixture
def read(project):
    return Reader(project)


def plan_for(project, *contents, task="classification", **keys):
    files = [project.write(f"{number}.csv", content).name for number, content in enumerate(contents)]
    return make_plan(project.job(task, rows=(), data__train=files, **keys))


@pytest.mark.parametrize(
    "cell",
    [
        "['a' 'b, c']",
        "['a'\n 'b, c']",
        "array(['a', 'b, c'], dtype=object)",
        "{'b, c', 'a'}",
        "{'a': 1, 'b, c': 1.0, 'd': 0}",
    ],
)
def test_several_labels_in_a_cell(read, cell):
    assert read.answers("a.csv", labelled_table(cell, "[]", ""), "multi_label") == [["a", "b, c"], [], []]


def test_the_first_rules_read_lists_and_vectors_as_they_did(read):
    content = labelled_table("['a' 'b']", "[0, 1, 0]", "a;b")
    assert read.answers("a.csv", content, "multi_label", rules=1) == [["ab"], ["0", "1"], ["a", "b"]]
    assert read.answers("a.csv", content, rules=1) == ["['a' 'b']", "[0, 1, 0]", "a;b"]


@pytest.mark.parametrize(
    "cells",
    [
        ("[0, 1, 1]", "[0, 0, 0]", "[1, 0, 0]"),
        ("[0. 1. 1.]", "[0. 0. 0.]", "[1. 0. 0.]"),
        ("[False  True  True]", "", "[true, false, false]"),
        ("0,1,1", "0,0,0", "1 0 0"),
    ],
)
def test_a_vector_has_a_place_for_each_label(read, cells):
    assert read.answers("a.csv", labelled_table(*cells), "multi_label") == [["1", "2"], [], ["0"]]
    assert len(read.notes) == 1 and "data.labels" in read.notes[0]
    assert read.answers("a.csv", None, "multi_label", labels=NAMES) == [["finance", "health"], [], ["law"]]
    assert not read.notes


@pytest.mark.parametrize(
    ("cells", "names", "labels"),
    [
        ([[0, 1], [1, 0], [1, 1]], (), [["1"], ["0"], ["0", "1"]]),
        ([[0, 1], [1, 0]], ("a", "b"), [["b"], ["a"]]),
        ([[0, 1], [1], []], ("a", "b"), [["a", "b"], ["b"], []]),
        ([[0, 1], [0, 27]], (), [["0", "1"], ["0", "27"]]),
        ([[0, 1]], NAMES, [["finance", "law"]]),
        (["0;2", "1.0", ["law"]], NAMES, [["health", "law"], ["finance"], ["law"]]),
    ],
)
def test_the_rest_of_a_file_tells_a_vector_of_two_from_two_numbers(read, cells, names, labels):
    rows = [{"text": "t", "labels": cell} for cell in cells]
    assert read.answers("a.jsonl", rows, "multi_label", labels=names) == labels


@pytest.mark.parametrize(
    ("task", "cells", "names", "message"),
    [
        ("multi_label", ["[0, 0, 1]", "[0, 1]"], (), r"a\.csv:3: the labels are not a vector of 3"),
        ("multi_label", ["[2]", "[0, 0, 1]"], (), r"a\.csv:3: the labels are a vector"),
        ("multi_label", ["[0, 0, 0, 1]"], NAMES, "a vector of 4, and there are 3 names"),
        ("multi_label", ["[0.2, 0.8, 0.0]"], (), "scores between 0 and 1"),
        ("multi_label", ["[a, b]"], (), "not a list of quoted names"),
        ("classification", ["3"], NAMES, "not from 0 to 2"),
        ("classification", ["-1"], NAMES, "no label"),
        ("classification", ["['a' 'b']"], (), "multi_label"),
        ("classification", ["[0, 1, 1]"], (), "2 labels are set"),
    ],
)
def test_labels_that_cannot_be_meant_are_refused(read, task, cells, names, message):
    with pytest.raises(InputError, match=message):
        read("a.csv", labelled_table(*cells), task, labels=names)


def test_one_class_as_a_number_a_vector_or_a_column(read):
    assert read.answers("a.csv", labelled_table("2", "0.0", "law"), labels=NAMES) == ["health", "law", "law"]
    assert read.answers("a.csv", labelled_table("[0 0 1]", "[1 0 0]"), labels=NAMES) == ["health", "law"]
    assert read.answers("a.csv", "text,a,b\nx,0,1\ny,1,0\n", label_columns=["a", "b"]) == ["b", "a"]


def test_tag_numbers_take_their_names_from_the_job(read):
    files = {
        "a.jsonl": [{"tokens": ["to", "New", "York"], "tags": [0, 1, 2]}],
        "b.jsonl": [{"text": "to New York", "entities": [{"start": 3, "end": 11, "label": "LOC"}]}],
        "a.csv": "tokens,tags\nto New York,0 1 2\n",
        "a.conll": "to 0\nNew 1\nYork 2\n",
    }
    for name, content in files.items():
        assert read.answers(name, content, "ner", labels=("O", "B-LOC", "I-LOC")) == [[[3, 11, "LOC"]]]


def test_a_column_for_each_label_is_suggested_and_read(read):
    content = "id,text,Toxic,threat,seen\n1,a,1,0,0\n2,b,1.0,TRUE,0\n3,c,,no,0\nTotal,,2,1,0\n"
    with pytest.raises(InputError, match=r"no 'labels' column.*data\.label_columns: 'Toxic', 'threat'\."):
        read("a.csv", content, "multi_label")
    found = read.answers("a.csv", None, "multi_label", label_columns=["toxic", "threat"])
    assert found == [["toxic"], ["threat", "toxic"], []]
    with pytest.raises(InputError, match=r"a\.csv:3: a label's own cell"):
        read("a.csv", None, "multi_label", label_columns=["id", "threat"])


def test_a_file_with_no_labels_or_only_0_and_1_is_noted(read):
    read("a.csv", "text,topics\na,law\n", "multi_label")
    assert "none has a label" in read.notes[0]
    read("a.csv", "text,label,other\na,0,1\nb,1,1\n", "multi_label")
    assert "data.label_columns: 'label', 'other'" in read.notes[0]


def test_a_model_keeps_the_columns_that_it_was_trained_with(project):
    rows = [{"text": f"case {n}", "late": n % 2, "paid": n % 3 == 0} for n in range(12)]
    job = project.job("multi_label", (rows, rows), data__label_columns=["late", "paid"], train__steps=1)
    model = raytrain.load(run(job).model)
    scores = model.evaluate(project.folder / "dev.jsonl").per_label
    assert {label: each["support"] for label, each in scores.items()} == {"late": 6, "paid": 4}


def saved(project, name, features, **columns):
    Dataset.from_dict(columns, Features(features)).to_parquet(project.folder / name)
    return name


def test_a_parquet_file_names_its_own_classes(read, project):
    features = {"text": Value("string"), "label": ClassLabel(names=list(NAMES))}
    name = saved(project, "a.parquet", features, text=["a", "b", "c"], label=[2, 0, -1])
    with pytest.raises(InputError, match="row 3: the label is -1"):
        read(name)
    assert read.answers(name, bad_rows="skip") == ["health", "law"]
    assert read.answers(name, bad_rows="skip", labels=sorted(NAMES)) == ["health", "law"]
    assert read.answers(name, bad_rows="skip", labels=list("xyz")) == ["z", "x"]
    assert read.answers(name, None, "regression", bad_rows="skip") == [2, 0]
    assert read.answers(name, rules=1) == ["2", "0", "-1"]
    assert len(read(name, labelled=False, keep=["label"])) == 3 and read.kept == [["health"], ["law"], [None]]


def test_parquet_classes_in_lists_and_objects(read, project):
    features = {
        "tokens": List(Value("string")),
        "text": Value("string"),
        "tags": List(ClassLabel(names=["O", "B-LOC"])),
        "spans": List({"start": Value("int32"), "end": Value("int32"), "label": ClassLabel(names=["PER", "LOC"])}),
        "labels": List(ClassLabel(names=list(NAMES))),
        "choices": List(Value("string")),
        "label": ClassLabel(names=["first", "second"]),
    }
    row = {"tokens": ["to", "Oslo"], "text": "to Oslo", "tags": [0, 1], "labels": [0, 1], "choices": ["a", "b"]}
    row |= {"spans": [{"start": 3, "end": 7, "label": 1}], "label": 1}
    name = saved(project, "a.parquet", features, **{key: [value] for key, value in row.items()})
    assert read.answers(name, None, "ner") == read.answers(name, None, "ner", text="text", label="spans")
    assert read.answers(name, None, "ner") == [[[3, 7, "LOC"]]]
    assert read.answers(name, None, "multi_label") == [["finance", "law"]]
    assert read.answers(name, None, "multiple_choice") == [1]


CONTEXT = "Ann met Ann [12] there."


@pytest.mark.parametrize(
    ("task", "rows"),
    [
        ("classification", [{"text": ["It's late.", "Pay."], "label": "a"}, {"text": ["[1]"], "label": "b"}]),
        ("regression", [{"text": ["One.", "Two."], "target": 0.5}]),
        ("multi_label", [{"text": "t", "labels": [f"label {n}" for n in range(30)]}, {"text": "u", "labels": []}]),
        ("multiple_choice", [{"text": "q", "choices": ["it's", 'a "b"'], "label": 1.0}]),
        ("multiple_choice", [{"text": "q", "choices": {"text": ["x", "y"], "label": ["A", "B"]}, "label": "B"}]),
        (
            "question_answering",
            [{"question": "q", "context": CONTEXT, "answer": ["Ann", "met"], "answer_start": [8, 4]}],
        ),
        (
            "question_answering",
            [{"question": "q", "context": CONTEXT, "answers": [{"text": "Ann", "answer_start": 8}]}],
        ),
        ("question_answering", [{"question": "q", "context": CONTEXT, "answer": "[12]"}]),
        (
            "question_answering",
            [
                {"question": "q", "context": CONTEXT, "answers": {"text": ["Ann"], "answer_start": [8]}},
                {"question": "q", "context": CONTEXT, "answers": {"text": [], "answer_start": []}},
            ],
        ),
        ("retrieval", [{"query": "q", "positive": ["a", "b"], "negatives": ["c", "d"]}]),
    ],
)
def test_a_csv_file_gives_the_records_that_json_does(read, project, task, rows):
    expected = read("a.jsonl", rows, task)
    Dataset.from_list(rows).to_csv(project.folder / "datasets.csv")
    assert read("datasets.csv", None, task) == expected
    assert read("python.csv", table(rows[0], *(row.values() for row in rows)), task) == expected
    if task == "question_answering":
        assert expected[0].answer["span"] in ([8, 11], [12, 16])


def test_an_answer_with_no_text_is_not_taken_for_no_answer(read):
    rows = [{"question": "q", "context": CONTEXT, "answers": [{"value": "Ann"}]}]
    with pytest.raises(InputError, match="an object with no 'text'"):
        read("a.jsonl", rows, "question_answering")
    assert read.answers("a.jsonl", rows, "question_answering", rules=1) == [{"texts": [], "span": None}]


@pytest.mark.parametrize("task", ["classification", "multi_label"])
def test_spellings_of_a_label_train_as_a_clean_file_does(project, task):
    usual = ["2", "true", "café", "credit card", "2.5"] * 4
    other = ["2.0", "true", unicodedata.normalize("NFD", "café"), "credit\u00a0card\u200b", "2.5"] * 4
    clean, mixed = (
        plan_for(project, labelled_table(*usual, *cells), task=task, data__split__dev=0.25) for cells in (usual, other)
    )
    assert mixed.data.summary.label_counts == clean.data.summary.label_counts
    assert mixed.data.summary.splits == clean.data.summary.splits
    assert any(warning.startswith("Mended in 12 records") for warning in mixed.warnings)
    first = make_plan(changed(mixed.job, data__rules=1))
    assert len(first.data.summary.label_counts) == 8 and any("first release" in each for each in first.warnings)


def test_a_trained_model_knows_its_labels_in_another_spelling(project):
    rows = [{"text": f"case {n}", "label": label} for n, label in enumerate(["1.0", "False"] * 4)]
    model = raytrain.load(run(project.job(rows=[rows], train__steps=1)).model)
    scores = model.evaluate(project.write("a.csv", labelled_table("1", "FALSE", "1"))).per_label
    assert {label: each["support"] for label, each in scores.items()} == {"1.0": 2, "False": 1}


@pytest.mark.parametrize(
    ("labels", "warning"),
    [
        (["250.0", "250.00", "401.9"], "spellings of one another count as different labels: '250.0', '250.00'"),
        (["01", "1"], "spellings of one another"),
        (["0", "1", "True"], "spellings of one another"),
        (["credit card", "credit_card"], "spellings of one another"),
        (["billing", "billing.", "\uff42illing"], "'billing', 'billing.', '\uff42illing'"),
        (["a", "nan"], "mark an empty cell"),
    ],
)
def test_labels_that_may_differ_are_kept_with_a_warning(project, labels, warning):
    plan = plan_for(project, labelled_table(*labels))
    assert set(plan.data.summary.label_counts) == set(labels) and warning in " ".join(plan.warnings)


def test_a_group_is_one_group_however_its_number_is_written(project):
    rows = [
        {"text": f"case {n}{end}", "label": "ab"[n % 2], "patient": f"{n}{end}"}
        for n in range(40)
        for end in ("", ".0")
    ]
    dev = make_plan(project.job(rows=[rows], data__split={"dev": 0.5, "group": "patient"})).data.open()["dev"]
    texts = {item.record.text for item in dev.chunk(0)}
    assert texts and all({text.removesuffix(".0"), text.removesuffix(".0") + ".0"} <= texts for text in texts)


@pytest.mark.parametrize(
    ("task", "ending", "texts", "note"),
    [
        ("regression", "Total,8\n", "abc", "5: passed over"),
        ("regression", "Average:,2.67\n,\n", "abc", "5: passed over"),
        ("regression", "Subtotal,8\nd,1\ne,2\nSubtotal,3\nGrand Total,11\n", "abcde", "5: passed over"),
        ("regression", "Total,9\n", "abcT", "5: the last row looks like a total"),
        ("regression", "Yhteensä,8\n", "abcY", "5: the last row looks like a total"),
        ("regression", "total,0.3\nd,1\n", "abctd", None),
        ("classification", "Total,3\n", "abc", "5: passed over"),
        ("classification", "Total,\n", "abc", "5: passed over"),
        ("classification", "total,sums\n", "abct", None),
        ("multi_label", "TOTAL,\n", "abc", "5: passed over"),
    ],
)
def test_a_total_is_not_a_record(read, task, ending, texts, note):
    content = "text,label\na,1.5\nb,2.5\nc,4\n" + ending
    assert "".join(record.text[0] for record in read("a.csv", content, task)) == texts
    assert f"a.csv:{note}" in read.notes[0] if note else not read.notes


def test_a_split_whose_labels_are_all_hidden_is_noted(project):
    job = project.job(rows=[12, 0, [{"text": "a", "label": -1}]])
    assert any(warning.startswith("Every test record has the label -1") for warning in make_plan(job).warnings)


def test_the_first_rules_train_on_a_total(read):
    assert read.answers("a.csv", "text,label\na,1\nb,2\nTotal,3\n", "regression", rules=1) == [1, 2, 3]
