"""The topics stage finds the topics that the documents were made from, and its measures agree with tomotopy's."""

import json
import random
from pathlib import Path

import numpy as np
import pandas
import pytest
import tomotopy

import raytrain
from raytrain import InputError
from raytrain.config.stages import jobs_from
from raytrain.pipeline.launchers import in_this_process
from raytrain.pipeline.multi_stage import run_jobs
from raytrain.topics import fitting, measures
from tests.rigs import corpora
from tests.rigs.project import Recorder

WORDS = {topic: [word + end for word in words for end in ("x", "zo")] for topic, words in corpora.TOPICS.items()}
ROWS = [
    {"text": f"<b>The</b> {' '.join(random.Random(n).choices(WORDS[topic], k=14))} {n}", "field": topic, "id": n}
    for n, topic in enumerate(list(WORDS) * 40)
]


@pytest.fixture
def find(project):
    def find(name="run", rows=ROWS, **section):
        pandas.DataFrame(rows).to_csv(project.folder / "texts.csv", sep=";", index=False)
        keys = {"name": name, "storage": str(project.folder), "topics": {"iterations": 100} | section}
        keys["data"] = {"train": str(project.folder / "texts.csv"), "label": "field"}
        return run_jobs(jobs_from(keys), Recorder(), in_this_process)

    return find


@pytest.mark.parametrize("section", [{"count": [2, 3, 8]}, {"method": "hdp"}], ids=["lda", "hdp"])
def test_the_topics_that_the_documents_were_made_from(find, section):
    result = find(keep=["id"], **section)
    found = json.loads(Path(result.folder, "topics.json").read_text())
    assert {each["label"]: set(each["words"]) for each in found["topics"]} == {
        key: set(own) for key, own in WORDS.items()
    }
    assert (len(found["topics"]), found["coverage"], found["mutual_information"]) == (3, 1, pytest.approx(1))
    (file,) = Path(result.output).iterdir()
    for row, written in zip(ROWS, map(json.loads, file.read_text().splitlines()), strict=True):
        assert (written["text"], written["id"]) == (row["text"], str(row["id"])) and max(written["shares"]) > 0.8
        assert found["topics"][written["topic"] - 1]["label"] == row["field"]
    assert Path(find("again", keep=["id"], **section).output, file.name).read_bytes() == file.read_bytes()
    page = Path(raytrain.write_report(result.folder)).read_text()
    assert "&lt;b&gt;The&lt;/b&gt;" in page and "<b>The" not in page and "<b>" not in json.dumps(result.report)


def test_coherence_against_tomotopy():
    rng = random.Random(0)
    bags = fitting.BagsOfWords(list(map(str, range(12))), [rng.sample(range(n % 3, 12 - n % 2), 6) for n in range(60)])
    topics = fitting.Topics(np.arange(12.0)[None], np.ones((60, 1)))
    corpus = tomotopy.LDAModel(k=2)
    for words in bags.documents:
        corpus.add_doc(list(map(str, words)))
    corpus.train(0, workers=1)
    theirs = tomotopy.coherence.Coherence(corpus, "c_npmi", window_size=100, targets=bags.words)
    expected = theirs.get_score(words=bags.words[2:])
    assert measures.coherences(topics, bags.counts()) == [pytest.approx(expected, abs=1e-6)]


def test_a_search_is_filtered_by_topic(project, find, trained):
    result = find(count=3)
    index = raytrain.index(result.output, trained("retrieval"), None, project.folder / "index", keep=["topic", "field"])
    (found,) = raytrain.load(index.folder).predict([{"query": "the", "filter": {"topic": 2}}])
    assert len({tuple(each["columns"].items()) for each in found["passages"]}) == 1
    assert found["passages"][0]["columns"]["topic"] == "2"


def test_refusals(find):
    for keys, message in [
        ({"rows": ROWS[:5]}, "at least 20 distinct documents"),
        ({"method": "hdp", "count": 4}, "leave count out"),
        ({"language": "englsh"}, "Did you mean"),
        ({"keep": ["desk"]}, "no 'desk' among"),
        ({"rows": [{"text": f"{n}", "field": "a"} for n in range(30)]}, "share too few words"),
    ]:
        with pytest.raises(InputError, match=message):
            find(**keys)
