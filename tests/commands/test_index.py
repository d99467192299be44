import shutil

import numpy as np
import pytest

import raytrain
from raytrain import InputError
from raytrain.data.records import Record
from raytrain.inference.saved_model import SavedModel
from tests.rigs.endpoints import ask, running

PAPERS = {
    "loans.txt": "bank loan profit " * 70 + "case alice " + "loan " * 20,
    "health/notes.md": "the old case of bruno in the new report",
}


@pytest.fixture
def index(project, trained):
    for name, text in PAPERS.items():
        project.write(f"papers/{name}", text)

    def index(papers="papers", retriever="retrieval", overrides=()):
        models = trained(retriever), trained("question_answering")
        return raytrain.index(project.folder / papers, *models, project.folder / "search", overrides)

    return index


def test_an_answer_comes_with_its_source_and_its_place_there(project, index):
    project.write("papers/same again.txt", PAPERS["loans.txt"])
    made = index()
    assert (made.documents, made.passages) == (2, 4)
    shutil.rmtree(project.folder / "papers")
    moved = shutil.move(made.folder, project.folder / "moved")
    with running(project.folder / "shelf", {"papers": moved}) as url:
        found = ask(url, "papers", "the first", parameters={"top_k": 100}).json()
    assert {("alice", "loans.txt"), ("bruno", "health/notes.md")} <= {
        (each["answer"], each["source"]) for each in found
    }
    for each in (each for each in found if each["answer"]):
        assert PAPERS[each["source"]][each["start"] : each["end"]] == each["answer"] in each["passage"]
    model = raytrain.load(moved)
    assert model.predict(["the first"]) == [found[0] | {"score": pytest.approx(found[0]["score"], 1e-4)}]
    rows = [{"question": "the first", "answer": answer} for answer in (found[0]["answer"], "cairo")]
    assert model.evaluate(project.write("questions.jsonl", rows)).metrics == dict.fromkeys(
        ("f1", "exact_match", "retrieved"), 0.5
    )


def test_the_reader_reads_the_passages_that_the_retriever_puts_first(project, index, trained):
    texts = ["loan bank alice", "fever dose alice", "court judge alice"]
    project.write("table.csv", "Title;Body\n" + "".join(f"paper {n};{text}\n" for n, text in enumerate(texts)))
    use = {"options.passages": 1, "options.unanswerable": False}
    search = raytrain.load(index("table.csv", overrides=use | {"data.text": "body"}).folder)
    retriever = raytrain.load(trained("retrieval"))
    questions, nearest = ["the a", "was by", "this new"], []
    passages = [each["embedding"] for each in retriever.predict(texts)]
    for question in retriever.predict(questions):
        cosines = [sum(map(float.__mul__, question["embedding"], passage)) for passage in passages]
        nearest.append(f"table.csv: paper {cosines.index(max(cosines))}")
    assert [each["source"] for each in search.predict(questions)] == nearest and len(set(nearest)) > 1


def test_the_reader_alone_decides_that_there_is_no_answer(index):
    task = SavedModel.find(index(overrides={"options.unanswerable": True}).folder).task
    (item,) = task.encode([Record("the first")])
    outputs = [np.zeros((len(example["input_ids"]), 2)) for example in item.examples]
    for number, (example, output) in enumerate(zip(item.examples, outputs, strict=True)):
        example["logit"][0], output[0] = 20 - 5 * number, 1
    assert task.decode(item, outputs)["answer"] == ""
    outputs[1][8], outputs[2][8] = 2, 3
    assert task.ranked(item, outputs, task.Parameters())[0].window == 1


def test_what_cannot_be_indexed_leaves_nothing(project, index):
    with pytest.raises(InputError, match=r"The retriever .* is a model for question_answering"):
        index(retriever="question_answering")
    project.write("empty/a.txt", " \n")
    with pytest.raises(InputError, match="has no text"):
        index("empty")
    project.write("scans/a.pdf", b"%PDF")
    with pytest.raises(InputError, match=r"a\.pdf"):
        index("scans")
    assert not (project.folder / "search").exists()
    index()
    with pytest.raises(InputError, match="already there"):
        index()
