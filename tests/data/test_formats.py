import csv
import gzip
import io
import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from raytrain import InputError
from raytrain.config.data import ReadOptions
from raytrain.data.io.reading import ReadReport, read_records
from raytrain.data.io.sources import find_sources
from raytrain.tasks import task_class

ROWS = [("NA", "null"), ("007", "1.0"), ('He said "no", twice', "None"), ("1e5", "true"), ("naïve café", "01")]
OBJECTS = [{"text": text, "label": label} for text, label in ROWS]


def delimited(rows, **dialect):
    text = io.StringIO()
    csv.writer(text, **dialect).writerows(rows)
    return text.getvalue()


def parquet(rows):
    sink = io.BytesIO()
    pq.write_table(pa.Table.from_pylist(rows), sink)
    return sink.getvalue()


CSV = delimited([("text", "label"), *ROWS])


@pytest.fixture
def read(project):
    def read(name, content, task="classification", options=None, **keys):
        cls, reading, read.leftovers = task_class(task), ReadOptions(**keys), ReadReport()
        path = project.write(name, content) if content is not None else project.folder / name
        found = list(
            read_records(find_sources([str(path)]), cls(None, cls.Options(**options or {})), reading, read.leftovers)
        )
        read.leftovers.refuse_bad_rows(reading)
        return [(record.text, record.answer) for record, _ in found]

    return read


FORMS = {
    "clean.csv": CSV,
    "UPPER.CSV": CSV.replace("text,label", "Text , LABEL"),
    "bom.csv": "\ufeff" + CSV,
    "mac.csv": CSV.replace("\r\n", "\r"),
    "semicolons.csv": delimited([("text", "label"), *ROWS], delimiter=";"),
    "quoted.csv": delimited([("text", "label"), *ROWS], quoting=csv.QUOTE_ALL),
    "title.csv": "Clauses, March\r\n,\r\n" + CSV,
    "excel.csv": "sep=,\r\n" + CSV.replace("\r\n", ",,\r\n") + ",,,\r\n\r\n",
    "indexed.csv": delimited([("", "label", "text"), *((n, label, text) for n, (text, label) in enumerate(ROWS))]),
    "plain.tsv": "text\tlabel\n" + "\n".join(map("\t".join, ROWS)),
    "quoted.tsv": delimited([("text", "label"), *ROWS], delimiter="\t"),
    "packed.csv.gz": gzip.compress(CSV.encode(), mtime=0),
    "lines.jsonl": OBJECTS,
    "lines.json": OBJECTS,
    "array.json": json.dumps(OBJECTS),
    "wrapped.json": json.dumps({"version": 1, "data": OBJECTS}, indent=1),
    "keyed.json": json.dumps(dict(enumerate(OBJECTS))),
    "table.parquet": parquet(OBJECTS),
}


@pytest.mark.parametrize("name", FORMS)
def test_every_form_gives_the_cells_as_written(read, name):
    assert read(name, FORMS[name]) == ROWS


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.lists(st.text('ab ,;\t"\n', min_size=1).filter(str.strip), min_size=1, max_size=5), st.sampled_from(",;"))
def test_whatever_the_csv_module_writes_is_read_back(read, texts, separator):
    rows = [(text, "x") for text in texts]
    assert read("any.csv", delimited([("text", "label"), *rows], delimiter=separator)) == rows


def test_json_numbers_keep_their_spelling(read):
    assert read("a.jsonl", '{"text": 1.10, "label": 1e3}\n{"text": "a", "label": true}') == [
        ("1.10", "1e3"),
        ("a", "true"),
    ]


def test_quotes_are_text_in_a_tsv_that_does_not_quote(read):
    rows = [('"Never', "a"), ("plain", "b"), ('again," he said', "c"), ('"Whole"', "d")]
    assert read("a.tsv", "text\tlabel\n" + "\n".join(map("\t".join, rows))) == rows


def test_a_file_with_no_header_and_its_own_separator(read):
    content = 'Profit rose 5 % in Jyväskylä .@positive\r\n"Flat" , he said .@neutral\r\n'.encode("latin-1")
    found = read("a.txt", content, separator="@", columns=("text", "label"), encoding="latin-1")
    assert found == [("Profit rose 5 % in Jyväskylä .", "positive"), ('"Flat" , he said .', "neutral")]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", "text,label\ncafé,x\n".encode("latin-1"), r"a\.csv is not utf-8 text\. Set data\.encoding"),
        ("a.csv", "sentence,label\na,x\n", r"no 'text' among sentence, label.*data\.text"),
        ("a.csv", "text,label,Label\na,x,y\n", "two columns are called 'label'"),
        ("a.csv", 'text,label\na,x\n"open,y\nb,z\n', r"a\.csv:3: broken quoting"),
        ("a.csv", "text,label\na,x\nb,c,y\n", r"a\.csv:3: 3 cells where 2"),
        ("a.csv", 'text,label\n"a\nb",x\nc,\n', r"a\.csv:4: the label is empty"),
        ("a.jsonl", '{"text": "a", "label": "x"}\n{"text": \n', r"a\.jsonl:2: not valid JSON"),
        ("a.jsonl", '{"text": "a", "label": ["x", "y"]}', "multi_label"),
        ("a.jsonl", '{"text": "\\ud83d", "label": "x"}', "surrogate"),
        ("a.jsonl", "[]", "JSON array"),
        ("a.json", '{"a": 1}', r"data\.records"),
        ("a.parquet", "text,label", "not a readable Parquet"),
        ("a.csv.gz", gzip.compress(CSV.encode(), mtime=0)[:-12], r"Cannot read .*a\.csv\.gz"),
        ("a.docx", "PK", r"data\.format"),
    ],
)
def test_faults_name_the_file_and_the_cause(read, name, content, message):
    with pytest.raises(InputError, match=message):
        read(name, content)


def test_skipped_rows_are_counted_and_their_text_stays_out_of_messages(read):
    assert read("a.csv", "Title\ntext,label\na,x\nJane Roe has flu,\nb,c,d\n", bad_rows="skip") == [("a", "x")]
    assert read.leftovers.bad_count == 2 and "Jane" not in read.leftovers.listing()
    assert "a.csv:1: passed over" in read.leftovers.notes[0]


def test_plain_text_by_line_paragraph_and_file(read):
    content = "one\ntwo\n \nthree\n"
    found = {
        unit: [text for text, _ in read("a.txt", content, "mlm", unit=unit)] for unit in (None, "paragraph", "file")
    }
    assert found == {None: ["one", "two", "three"], "paragraph": ["one\ntwo", "three"], "file": [content]}


def test_a_folder_of_documents_is_labelled_by_its_subfolders(read, project):
    for name in ("lease/a, b.txt", "loan/c.TXT", "loan/.DS_Store", "README.md"):
        project.write(f"docs/{name}", "first\nsecond")
    assert read("docs", None) == [("first\nsecond", "lease"), ("first\nsecond", "loan")]


def entities(found):
    return [(text, [(text[start:end], kind) for start, end, kind in spans]) for text, spans in found]


def test_conll_as_it_is_found(read):
    content = '\ufeff-DOCSTART- -X- O O\r\n# NN O O\r\n" NN O O\r\nOslo NN O I-LOC\r\n\r\n\r\nAl NN O B-PER'
    assert entities(read("a.txt", content, "ner")) == [('# " Oslo', [("Oslo", "LOC")]), ("Al", [("Al", "PER")])]


def test_a_conll_row_with_no_tag(read):
    with pytest.raises(InputError, match=r"a\.conll:2: a token with no tag"):
        read("a.conll", "a\tO\nb\nc\tO\n", "ner")


@pytest.mark.parametrize(
    ("tags", "kind"),
    [
        ("B-a-b I-a-b B-a-b O B-a-b", "a-b"),
        ("I-X I-X B-X O I-X", "X"),
        ("B-X E-X S-X O S-X", "X"),
        ("B-X L-X U-X O U-X", "X"),
        ("B I B O B", "ENTITY"),
    ],
)
def test_every_tagging_scheme_gives_the_same_entities(read, tags, kind):
    content = "".join(f"{word}\t{tag}\n" for word, tag in zip("abcde", tags.split(), strict=True))
    assert entities(read("a.tsv", content, "ner")) == [("a b c d e", [("a b", kind), ("c", kind), ("e", kind)])]


@pytest.mark.parametrize("cell", ["b;a", "a | b", "['a', 'b']", '["b", "a"]', ["a", "b", "a"]])
def test_several_labels_in_a_cell(read, cell):
    assert read("a.jsonl", [{"text": "t", "labels": cell}, {"text": "u"}], "multi_label") == [
        ("t", ["a", "b"]),
        ("u", []),
    ]


@pytest.mark.parametrize("cell", ["1,5", "nan", "12%", "1e99"])
def test_a_target_is_never_guessed(read, cell):
    with pytest.raises(InputError, match=r"a\.jsonl:1: the target"):
        read("a.jsonl", [{"text": "t", "target": cell}], "regression")


QUESTIONS = [
    {"id": "q1", "question": "Who?", "answers": [{"text": "Ann", "answer_start": 0}, {"text": "Ann Lee"}]},
    {"id": "q2", "question": "Why?", "answers": [], "is_impossible": True, "plausible_answers": [{"text": "left"}]},
]


def squad(questions):
    paragraphs = [{"context": "Ann Lee left.", "qas": questions}]
    return json.dumps({"version": "v2.0", "data": [{"title": "Ann", "paragraphs": paragraphs}]})


def test_squad_nested_or_flat(read):
    expected = [("Who?", {"texts": ["Ann", "Ann Lee"], "span": [0, 3]}), ("Why?", {"texts": [], "span": None})]
    flat = [question | {"context": "Ann Lee left."} for question in QUESTIONS]
    for name, content in {"a.json": squad(QUESTIONS), "b.json": json.dumps(flat), "c.jsonl": flat}.items():
        assert read(name, content, "question_answering") == expected
    with pytest.raises(InputError, match=r"record 1\.1\.1 \(id q1\): the answer is not in the context"):
        read("d.json", squad([QUESTIONS[0] | {"answers": [{"text": "Bob"}]}]), "question_answering")


def test_aligned_files_and_folders(project, read):
    for name, text in {"a.de": "eins\r\n\r\nzwei\u2028x\r\n\r\n", "a.en": "one\n\ntwo", "a.gb": "a\n\n\n"}.items():
        project.write(name, text)
    assert read("a.{de,en,gb}", None, "translation") == [("eins", ["one", "a"]), ("zwei\u2028x", ["two"])]
    project.write("a.short", "one\n")
    with pytest.raises(InputError, match=r"a\.short ends after 2 lines, and .*a\.de goes on"):
        read("a.{de,short}", None, "translation")

    for name in ("calls/1.txt", "calls/10.txt", "notes/1.txt", "notes/10.txt"):
        project.write(name, f"From\n{name}")
    expected = [(f"From\ncalls/{n}.txt", [f"From\nnotes/{n}.txt"]) for n in (1, 10)]
    assert read("{calls,notes}", None, "summarization") == expected
    project.write("calls/2.txt", "alone")
    with pytest.raises(InputError, match=r"calls/2\.txt has no partner"):
        read("{calls,notes}", None, "summarization")


@pytest.mark.parametrize(
    "judged",
    [
        "1 7 2\n1 8 0\n",
        "1 0 7 2\r\n",
        "query-id\tcorpus-id\tscore\n1\t007\t2\n",
        "Q;D;G\n\n1;7;2.0\n",
        "Run 3\nScore,Doc_ID,qid,remarks\n2E+00,7,1,checked\n",
    ],
)
def test_a_collection(project, read, judged):
    corpus = project.write("all", ".I 7\n.T\nWings\n.A\nLee\n.W\nThey  lift\nloads.\n.I 8\n.W\nOther.\n")
    collection = {"corpus": str(corpus), "queries": str(project.write("qry", ".I 005\n.W\nWhy?")), "format": "smart"}
    found = read("rel", judged, "retrieval", collection=collection | {"by_position": True, "gains": {2: 3}})
    assert found == [("Why?", [["Wings They lift loads.", 3]])]
    with pytest.raises(InputError, match="no query has this id; if judgements count"):
        read("rel", judged, "retrieval", collection=collection)
    with pytest.raises(InputError, match="rel:2: expected a query's id"):
        read("rel", "qid docid rel\n1 7 n/a\n", "retrieval", collection=collection)


def test_the_right_choice_by_number_letter_or_text(read):
    table = "question,a,b,c,answer\nq,yes,no,,1\nq,yes,no,maybe,C\nq,yes,no,,Yes\n"
    assert [answer for _, answer in read("a.csv", table, "multiple_choice", choices=["a", "b", "c"])] == [1, 2, 0]
    with pytest.raises(InputError, match=r"options\.count_from"):
        read("b.jsonl", [{"text": "q", "choices": ["yes", "no"], "label": 2}], "multiple_choice")


def test_choices_that_have_names_of_their_own(read):
    shapes = [
        {"text": ["2", "x"], "label": [2, 1]},
        [{"text": "2", "label": 2}, {"text": "x", "label": 1}],
        {2: "2", 1: "x"},
    ]
    rows = [{"question": "q", "choices": shape, "answerKey": label} for shape in shapes for label in (1, 2)]
    assert [answer for _, answer in read("a.jsonl", rows, "multiple_choice")] == [1, 0] * 3


def test_a_label_that_is_one_choices_place_and_anothers_text(read):
    rows = [{"text": "q", "choices": [2, 3, 4], "label": 2}, {"text": "q", "choices": ["the", "a"], "label": "a"}]
    with pytest.raises(InputError, match=r"(?s)2 bad rows.*options\.label_is"):
        read("a.jsonl", rows, "multiple_choice")
    for meant, answers in {"place": [2, 0], "text": [0, 1]}.items():
        assert [answer for _, answer in read("a.jsonl", rows, "multiple_choice", {"label_is": meant})] == answers
