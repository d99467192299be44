"""A file that is past a limit is refused before much of it is held, by a message that names the limit."""

import csv
import gzip
import json
import re
import subprocess
import sys

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from raytrain import InputError
from raytrain.config.loading import job_from
from raytrain.data import cells
from raytrain.data.io.formats import limits
from tests.rigs.files import Reader, packed

HEADER, WIDE = "text,label\n", "\U0001f600"  # one such character makes Python keep four bytes for each

# A file's start, what then repeats and for how many megabytes, its end, the task, keys of `data`, and the message.
ENDLESS = {
    "cell.csv": (f"{HEADER}{WIDE}", "a", 60, ",x\n", "classification", {}, r":2: a cell .* {CELL_CHARACTERS}"),
    "line.csv": (f"{HEADER}{WIDE}", "a ", 3000, ",x\n", "classification", {}, r":2: a row .* {ROW_CHARACTERS}"),
    "header.csv": (WIDE, "a", 3000, "", "classification", {}, r":1: a row .* {ROW_CHARACTERS}"),
    "quoted.csv": (
        f'{HEADER}"',
        "a " * 40 + "\n",
        3000,
        '",x\n',
        "classification",
        {},
        r":2: a (cell|row) .*left open",
    ),
    "breaks.csv": (f'{HEADER}"', "\n", 3000, '",x\n', "classification", {}, r":2: a row .* {ROW_VALUES}"),
    "commas.csv": (HEADER, "ab,", 60, "\n", "classification", {}, r":2: a row .* {ROW_VALUES}"),
    "line.tsv": ("text\tlabel\n", "a", 3000, "\tx\n", "classification", {}, r":2: a row .* {ROW_CHARACTERS}"),
    "cell.jsonl": (f'{{"text": "{WIDE}', "a", 60, '"}', "classification", {}, r":1: a cell .* {CELL_CHARACTERS}"),
    "line.jsonl": (f'{{"text": "{WIDE}', "a ", 3000, '"}', "classification", {}, r":1: a row .* {ROW_CHARACTERS}"),
    "values.jsonl": ('{"text": [', "[],", 60, "[]]}", "classification", {}, r":1: a row .* {ROW_VALUES}"),
    "whole.json": (f'[{{"text": "{WIDE}', "a", 3000, '"}]', "classification", {}, r"the file .* MB.*JSON Lines"),
    "deep.json": ("", "[", 20, "", "classification", {}, r"limit is {DEPTH} levels"),
    "line.txt": (WIDE, "a", 3000, "", "mlm", {}, r":1: a line .* {DOCUMENT_CHARACTERS}"),
    "file.txt": (WIDE, "a\n", 3000, "", "mlm", {"unit": "file"}, r":1: a record .* {DOCUMENT_CHARACTERS}"),
    "paragraph.txt": ("\n", "a b\n", 3000, "", "mlm", {"unit": "paragraph"}, r":2: a record .* {DOCUMENT_CHARACTERS}"),
    "line.conll": ("", "a ", 3000, "", "ner", {}, r":1: a line .* {DOCUMENT_CHARACTERS}"),
    "tokens.conll": ("", "a O\n", 3000, "", "ner", {}, r":1: a sentence .* {SENTENCE_TOKENS}"),
    "words.conll": ("", "a" * 98 + " O\n", 3000, "", "ner", {}, r":1: a sentence .* {DOCUMENT_CHARACTERS}"),
    "smart.all": (
        ".I 1\n.W\n",
        "a b c d\n",
        3000,
        "",
        "mlm",
        {"format": "smart"},
        r":1: a record .* {DOCUMENT_CHARACTERS}",
    ),
}
LOWERED = {"CELL_CHARACTERS": 500, "ROW_CHARACTERS": 640, "ROW_VALUES": 50, "DOCUMENT_CHARACTERS": 1000}
LOWERED |= {"SENTENCE_TOKENS": 50, "JSON_BYTES": 2560}


def naming_limits(message):
    return message.format(**{name: f"{value:,}" for name, value in vars(limits).items() if isinstance(value, int)})


@pytest.fixture
def read(project, monkeypatch):
    for name, value in LOWERED.items():
        monkeypatch.setattr(limits, name, value)
    usual = csv.field_size_limit()
    yield Reader(project)
    csv.field_size_limit(usual)


@pytest.mark.parametrize("name", ENDLESS)
def test_a_reader_stops_at_its_limit(read, name):
    """The file breaks off far past the limit, so a reader that went on to its end would name another fault."""
    head, body, megabytes, tail, task, keys, message = ENDLESS[name]
    if name == "deep.json":
        content = gzip.compress(b"[" * 2000)
    elif megabytes < 100:
        content = gzip.compress((head + body * (600 // len(body)) + tail).encode())
    else:
        content = packed(head, body, 1)[:-30]
    with pytest.raises(InputError, match=naming_limits(message)):
        read(f"{name}.gz", content, task, **keys)


def test_what_is_at_the_limit_is_read(read):
    assert len(read("a.csv", f"{HEADER}{'a' * 500},x\n")[0].text) == 500
    assert len(read("a.jsonl", [{"text": "a" * 500, "label": "x"}])[0].text) == 500
    for unit in ("line", "paragraph"):
        assert [len(each.text) for each in read("a.txt", f"{'a' * 1000}\r\n\r\nb", "mlm", unit=unit)] == [1000, 1]


def test_aligned_files_and_judgements_have_the_limit_of_a_line(read, project):
    project.write("a.de", "eins\n")
    project.write("a.en", "a" * 1001)
    with pytest.raises(InputError, match=r"a\.en:1: a line .* 1,000"):
        read("a.{de,en}", None, "translation")
    texts = str(project.write("texts.jsonl", [{"id": 1, "text": "a"}]))
    with pytest.raises(InputError, match=r"a\.en:1: a line .* 1,000"):
        read("a.en", None, "retrieval", collection={"corpus": texts, "queries": texts})


@pytest.mark.parametrize(
    ("texts", "message"),
    [(["a" * 501], "row 1: a cell .* 500"), (["a" * 5000], "row group 1: a cell .* 500"), ([["a"] * 51], "50 values")],
)
def test_parquet_has_the_same_limits(read, project, texts, message):
    pq.write_table(pa.table({"text": texts, "label": ["x"]}), project.folder / "a.parquet", write_statistics=False)
    with pytest.raises(InputError, match=message):
        read("a.parquet")


@pytest.mark.parametrize("depth", [101, 600, 100_000])
@pytest.mark.parametrize(("name", "form"), [("a.jsonl", "{}"), ("a.json", "[{}]")])
def test_json_that_is_nested_too_deeply(project, name, form, depth):
    content = form.format(f'{{"text": "a", "label": "x", "more": {"[" * depth}{"]" * depth}}}')
    with pytest.raises(InputError, match="nested too deeply; the limit is 100 levels"):
        Reader(project)(name, content)


def test_a_list_in_a_cell_has_a_limit(project, monkeypatch):
    monkeypatch.setattr(cells, "MAX_LIST_CHARACTERS", 20)
    with pytest.raises(InputError, match=r"a\.csv:2: a list in a cell is over the limit of 20"):
        Reader(project)("a.csv", f"{HEADER}a,[{'2 ' * 20}]", "multi_label")


def aliases(form, count):
    return "a0: &a0 [x]\n" + "".join(f"a{n + 1}: &a{n + 1} {form.replace('*', f'*a{n}')}\n" for n in range(count))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("options: " + "[" * 5000, "line 1: .* 50 levels"),
        ("".join(f"{' ' * n}a:\n" for n in range(600)), "line 50: .* 50 levels"),
        ("options: &a [*a]", "50 levels"),
        (aliases("[*]", 600), "50 levels"),
        (aliases("[*, *, *, *]", 30), "200,000 values"),
        ("train: {steps: " + "1" * 5000 + "}", "cannot be read as its type"),
    ],
    ids=["brackets", "indents", "itself", "chain", "copies", "digits"],
)
def test_a_job_file_has_limits(project, content, message):
    with pytest.raises(InputError, match=message):
        job_from(project.write("job.yaml", content))


_CAPPED = """
import json, resource, sys, time
resource.setrlimit(resource.RLIMIT_DATA, (2_000_000_000, 2_000_000_000))
import raytrain
for number, job in enumerate(json.load(sys.stdin)):
    start = time.process_time()
    try:
        raytrain.check(job)
    except raytrain.InputError as error:
        print(json.dumps([str(error), time.process_time() - start if number else 0]), flush=True)
"""


@pytest.mark.trial
def test_each_limit_refuses_within_seconds_in_two_gigabytes(project):
    """The seconds are the processor's, and the first job takes those of the imports."""
    cases = []

    def add(name, content, message, task="classification", **keys):
        project.write(name, content)
        job = project.job(task, (), data__train=name, **{f"data__{key}": value for key, value in keys.items()})
        cases.append((job.model_dump(mode="json", exclude_unset=True), naming_limits(message)))

    add("first.csv", "a,b\n", "no 'text'")
    for name, (*parts, task, keys, message) in ENDLESS.items():
        add(f"{name}.gz", packed(*parts), message, task, **keys)
    add("list.csv.gz", packed(f"{HEADER}a,[", "2 ", 40, "]"), "a list in a cell .* 5,000,000", "multi_label")
    add("labels.jsonl", [{"text": "a", "label": n} for n in range(60_000)], "over 50,000 labels")
    passages = project.write("passages.jsonl", [{"id": n, "text": "a"} for n in range(210_000)]).name
    add("judged.tsv", "1\t1\t1\n", "over 200,000", "retrieval", collection={"corpus": passages, "queries": passages})
    cases.append((str(project.write("deep.yaml", "options: " + "[" * 900_000)), "50 levels"))
    cases.append((str(project.write("aliases.yaml", aliases("[*, *, *, *]", 30))), "200,000 values"))
    cases.append((str(project.write("large.yaml", "a: b\n" * 300_000)), "larger than 1 MB"))
    for name, texts in {
        "cell.parquet": pa.array(["a" * 600_000_000]),
        "among.parquet": pa.array(["a"] * 99 + ["a" * 600_000_000]),
        "repeated.parquet": pa.DictionaryArray.from_arrays([0] * 600, ["a" * 60_000_000]),
    }.items():
        sink = pa.BufferOutputStream()
        table = pa.table({"text": texts, "label": ["x"] * len(texts)})
        pq.write_table(table, sink, compression="zstd", store_schema=False, write_statistics=False)
        add(name, sink.getvalue().to_pybytes(), "{CELL_CHARACTERS}")

    jobs = json.dumps([job for job, _ in cases])
    done = subprocess.run([sys.executable, "-c", _CAPPED], input=jobs, capture_output=True, text=True, check=False)
    print(done.stdout)
    assert done.returncode == 0, done.stderr
    for (job, message), line in zip(cases, done.stdout.splitlines(), strict=True):
        error, seconds = json.loads(line)
        assert re.search(message, error) and seconds < 15, job
