import gzip
import re
import textwrap
from unittest import mock

import pytest

import raytrain
from raytrain import InputError
from raytrain.config.data import ReadOptions
from raytrain.data.corpus.partitions import partition_sources
from raytrain.data.io import formats
from raytrain.data.io.formats import limits
from raytrain.data.io.formats.registry import FORMAT_OF_SUFFIX, FORMATS, LINE_END, Format, register
from raytrain.data.io.reading import PlainText, ReadReport, read_records
from raytrain.data.io.sources import find_sources
from raytrain.data.records import Row
from raytrain.pipeline.plan import make_plan
from tests.rigs import corpora
from tests.rigs.project import changed, run, weights

ROWS = corpora.BY_TASK["classification"](48, 0)
LINES = "".join(f"__label__{row['label']} {row['text']}\n" for row in ROWS)


@pytest.fixture(autouse=True)
def fasttext():
    """Registers the format that the package's docstring teaches, from the docstring's own code."""
    code = re.search(r"\n\n(    def read_fasttext.*?)\n\nThen", formats.__doc__, re.DOTALL)[1]
    module = {"Format": Format, "LINE_END": LINE_END, "Row": Row, "limits": limits}
    exec(textwrap.dedent(code), module)
    with mock.patch.dict(FORMATS), mock.patch.dict(FORMAT_OF_SUFFIX):
        register(module["FASTTEXT"])
        yield module["FASTTEXT"]


def test_a_new_format_trains_the_same_model_as_json_lines(project):
    usual = project.job(rows=[ROWS], train__steps=3)
    new = changed(usual, name="new", data__train=project.write("train.ft", LINES).name)
    run(usual)
    model = raytrain.load(run(new).model)
    assert weights(new) == weights(usual)
    assert model.evaluate(project.write("test.ft.gz", gzip.compress(LINES.encode()))).examples == len(ROWS)


def test_a_job_can_name_a_new_format_and_its_bad_rows_are_listed(project):
    file = project.write("train.dat", LINES + "no label here\n")
    job = project.job(rows=[], data__train=file.name, data__format="FastText")
    with pytest.raises(InputError, match=r"train\.dat:49: the line does not start with __label__"):
        make_plan(job)
    assert make_plan(changed(job, data__bad_rows="skip")).data.summary.splits["train"].records == len(ROWS)


def test_a_format_that_declares_its_record_end_is_split_by_byte_range(project, monkeypatch):
    monkeypatch.setattr("raytrain.data.corpus.partitions.PARTITION_BYTES", 200)
    partitions = partition_sources(find_sources([str(project.write("corpus.ft", LINES))]), ReadOptions())
    texts = [text for partition in partitions for text, _ in partition.documents(ReadReport())]
    assert len(partitions) > 3 and texts == [row["text"] for row in ROWS]

    register(Format("whole", FORMATS["fasttext"].read, suffixes=(".whole",)))
    assert len(partition_sources(find_sources([str(project.write("corpus.whole", LINES))]), ReadOptions())) == 1


def test_a_format_can_recognise_a_file_by_its_content(project, fasttext):
    sources = find_sources([str(project.write("no-extension", LINES))])
    with pytest.raises(InputError, match=r"Cannot tell the format .* pubtator, fasttext"):
        list(read_records(sources, PlainText(), ReadOptions(), ReadReport()))
    register(
        Format("sniffed", fasttext.read, recognizes=lambda source: source.path.read_text().startswith("__label__"))
    )
    assert len(list(read_records(sources, PlainText(), ReadOptions(), ReadReport()))) == len(ROWS)


@pytest.mark.parametrize(("name", "suffixes", "taken"), [("csv", (), "csv"), ("other", (".new", ".tab"), ".tab")])
def test_a_name_or_a_suffix_has_one_format(fasttext, name, suffixes, taken):
    with pytest.raises(ValueError, match=f"another format has {taken}"):
        register(Format(name, fasttext.read, suffixes))
    assert "other" not in FORMATS and ".new" not in FORMAT_OF_SUFFIX


@pytest.mark.parametrize(
    ("task", "data", "key"),
    [
        ("classification", {"train": "absent", "format": "parket"}, "data.format"),
        ("mlm", {"mix": {"web": {"weight": 1, "train": "absent", "format": "parket"}}}, "data.mix.web.format"),
        (
            "retrieval",
            {"train": "absent", "collection": {"corpus": "absent", "queries": "absent", "format": "parket"}},
            "data.collection.format",
        ),
    ],
)
def test_an_unknown_format_is_refused_before_any_file_is_looked_for(project, task, data, key):
    with pytest.raises(InputError, match=rf"{key}: unknown format 'parket'\. Did you mean parquet\? Choose from csv"):
        make_plan(project.job(task, rows=[], data=data))


def test_an_unknown_format_is_refused_outside_a_job_too(project):
    sources = find_sources([str(project.write("a.txt", "a"))])
    with pytest.raises(InputError, match=r"Did you mean jsonl\?"):
        list(read_records(sources, PlainText(), ReadOptions(format="jsonlines"), ReadReport()))
