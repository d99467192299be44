"""Documents to be answered one by one, and files whose text is stored in a way of its own."""

import gzip
import unicodedata

import pytest

from raytrain import InputError
from raytrain.config.data import ReadOptions
from raytrain.data.preparation.encoding import DistillData
from raytrain.data.preparation.labelled import prepare
from raytrain.pipeline.plan import make_plan
from raytrain.storage import locate
from tests.rigs.files import Reader

DOCUMENTS = {
    "a/empty.txt": "",
    "a/note.txt": "Ann left.\r\n\r\nBob came to Oslo.\r\n",
    "b/names.txt": "Ann\r\nBob\r\n",
    "b/note.txt": "Takes vitamin B\nBlood group O\nand has hepatitis",
    "short.txt": "Blood group O",
}


@pytest.fixture
def read(project):
    for name, text in DOCUMENTS.items():
        project.write(f"docs/{name}", text)
    return Reader(project)


@pytest.mark.parametrize("rules", [1, 2])
@pytest.mark.parametrize("address", ["docs", "docs/**/*.txt"])
def test_each_document_is_named_and_tagged_as_it_is_stored(read, address, rules):
    records = read(address, None, "ner", rules, labelled=False, keep=["file"])
    assert [(name, record.text) for (name,), record in zip(read.kept, records, strict=True)] == [*DOCUMENTS.items()]


def test_line_ends_make_no_difference_to_a_task_that_gives_no_offsets(read):
    assert [each.text for each in read("docs", labelled=False)] == [
        each.replace("\r", "") for each in DOCUMENTS.values()
    ]


def test_a_pool_under_the_first_rules_has_line_feeds(project):
    plan = make_plan(project.job("ner", [8], data__rules=1))
    contents = set()
    for folder, end in {"unix": "\n", "windows": "\r\n"}.items():
        project.write(f"{folder}/a.txt", f"Ann left.{end}Bob came home.")
        data = prepare(
            plan.job.data, plan.model_spec.task, locate(plan.job.storage), DistillData((folder,), ReadOptions(), True)
        )
        assert data.summary.pool["kept"] == 1
        contents.add(data.summary.splits["train"].content)
    assert len(contents) == 1


def test_a_job_knows_a_file_by_its_bare_name(read):
    assert read.answers("docs/b", label="file") == read.answers("docs/[b]/*", label="file") == ["names.txt", "note.txt"]


def test_tagged_files_in_a_folder_are_still_conll(read, project):
    project.write("tagged/a.txt", "Ann B-PER\nleft O\n\nBob B-PER\n")
    assert [each.text for each in read("tagged", None, "ner", labelled=False, keep=["file"])] == ["Ann left", "Bob"]


def test_running_text_for_a_model_with_domains(read):
    (record,) = read("docs/a/n*.txt", None, "domain_ner", labelled=False)
    assert (record.text, record.pair) == (DOCUMENTS["a/note.txt"], "a")


@pytest.mark.parametrize(("name", "end"), [("a.csv", "\n"), ("a.csv", "\r"), ("a.csv.gz", "\r\n"), ("a.jsonl", "\n")])
@pytest.mark.parametrize("last", [b"\xf1a,b", b"a,b\xc3"])
def test_an_encoding_error_names_its_line(read, name, end, last):
    row = '{"text": "né", "label": "x"}' if name == "a.jsonl" else "né,x"
    content = end.join([row if name == "a.jsonl" else "text,label", *[row] * 11_999, ""]).encode() + last
    with pytest.raises(InputError, match=rf"{name}:12001: .* is not utf-8 text\. Set data\.encoding"):
        read(name, gzip.compress(content) if name.endswith(".gz") else content)


def test_an_encoding_error_names_the_side_that_has_it(read, project):
    project.write("a.de", "eins\nzwei\n")
    project.write("a.fr", "un\ndeuxième\n".encode("latin-1"))
    with pytest.raises(InputError, match=r"a\.fr:2: "):
        read("a.{de,fr}", None, "translation")


def test_accents_that_are_stored_apart_from_their_letters(read, project):
    apart = unicodedata.normalize("NFD", "catégorie")
    assert read.answers("a.csv", f"text,{apart}\na,x\n", label="catégorie") == ["x"]
    assert [project.job(name=name).name for name in (apart, "हिन्दी")] == ["catégorie", "हिन्दी"]
    with pytest.raises(InputError, match="start with a letter"):
        project.job(name="\u0301a")
