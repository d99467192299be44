"""From documents to pairs: the rules for titles, the round trip, and a stage that resumes."""

import json
from pathlib import Path

import pytest

import raytrain
from raytrain import InputError
from raytrain.config.data import ReadOptions
from raytrain.config.stages import jobs_from
from raytrain.data.io.reading import ReadReport
from raytrain.data.io.whole_documents import Document, read_documents
from raytrain.metrics.text import answer_match
from raytrain.pipeline.launchers import in_this_process
from raytrain.pipeline.multi_stage import run_jobs
from raytrain.questions.pairs import Pair, PairWriter
from raytrain.questions.passages import passages_of, question_in
from raytrain.runs.callbacks import Callback
from raytrain.tasks.question_generation import asking_for
from tests.rigs.project import Killed, changed, run
from tests.rigs.questions import made_up_documents, pairs_of, questions_job

PAPER = """Does hand washing prevent influenza
Abstract: We followed nine hundred nurses all winter. Regular hand washing prevented a third of influenza cases.

Methods

{filler} In the pilot, hand washing did prevent influenza, we were told."""


@pytest.mark.parametrize(
    ("title", "question"),
    [
        ("Masks: friend or foe?", "Masks: friend or foe?"),
        ("Can  pets carry it: a review", "Can pets carry it?"),
        ("What is a lease? A guide.", "What is a lease?"),
        ("how to file a claim.", "how to file a claim?"),
        ("ما هو العقد؟", "ما هو العقد؟"),
        ("WHO guidelines on masks", None),
        ("Cancer in adults", None),
        ("Whole genomes", None),
    ],
)
def test_which_titles_are_questions(title, question):
    assert question_in(title) == question


def test_a_titles_answer_is_sought_in_the_abstract():
    text = PAPER.format(filler="Each ward kept a diary of all its visitors. " * 80)
    passages = list(passages_of(Document("", text.partition("\n")[0], text), 40, with_title=True))
    ((question, answer),) = [(each.title[0], each.text[slice(*each.title[1])]) for each in passages if each.title]
    assert question == "Does hand washing prevent influenza?" and answer.startswith("Regular hand washing prevented")
    assert all(each.text in text and len(each.text.split()) <= 40 for each in passages)


def test_the_writer_sees_the_marked_occurrence_and_the_sentence_before():
    context = "One was far away. Oslo came first. Then 🙂 Oslo came last. Nothing followed."
    start = context.rindex("Oslo")
    record = asking_for(context, start, start + 4)
    assert (record.text, record.pair) == ("Oslo", "Oslo came first. Then 🙂 [ Oslo ] came last.")


@pytest.mark.parametrize(
    ("question", "found", "verdict"),
    [
        ("Who signed the lease?", "the old judge", "kept"),
        ("Who signed the lease?", "judge signed a lease", "doubtful"),
        ("Who signed the lease?", "a lease", "dropped"),
        ("Who signed the", "the old judge", "doubtful"),
        ("What did the old judge sign?", "the old judge", "dropped"),
    ],
)
def test_a_pair_is_kept_only_if_the_reader_finds_its_answer_again(question, found, verdict):
    context = "the old judge signed a lease"
    judge = PairWriter.__new__(PairWriter)
    judge._min_f1 = 0.7
    span = context.index(found), context.index(found) + len(found)
    assert judge._verdict(Pair(0, question, 0, 13, "writer"), context, span) == verdict


def test_a_killed_stage_redoes_no_block_and_its_pairs_are_true_to_their_offsets(project, trained, monkeypatch):
    job = questions_job(project, trained)
    expected = run(changed(job, name="alone"))
    pairs = pairs_of(expected)
    assert len(pairs) == expected.report["kept"] > 60 and {pair["origin"] for pair in pairs} == {"title", "writer"}
    written = [pair for pair in pairs if pair["origin"] == "writer"]
    reader = raytrain.load(job.questions.reader, overrides={"options.unanswerable": False})
    for pair, found in zip(written, reader.predict((p["question"], p["context"]) for p in written), strict=True):
        (answer,) = pair["answers"]
        assert pair["context"][answer["answer_start"] :].startswith(answer["text"])
        assert answer_match(found["answer"], [answer["text"]])[1] >= 0.7

    class Killer(Callback):
        def on_status(self, status):
            if status.message.startswith("2 of 3"):
                raise Killed

    with pytest.raises(Killed):
        run(job, Killer())
    blocks, write = [], PairWriter.__call__
    monkeypatch.setattr(PairWriter, "__call__", lambda self, passages: blocks.append(1) or write(self, passages))
    assert pairs_of(run(job)) == pairs and len(blocks) == 1
    with pytest.raises(InputError, match=r"questions\.per_passage was unset and is now 1|was 2 and is now 1"):
        run(changed(job, questions__per_passage=1))


def test_later_stages_train_on_the_pairs_whatever_the_documents_columns(project, trained):
    rows = [{"Title": row["title"], "body": row["text"]} for row in made_up_documents(20)]
    job = project.job("question_answering", train__steps=2)
    questions = questions_job(project, trained).model_dump(mode="json")["questions"]
    keys = project.staged(
        changed(job, data={"train": str(project.write("papers.jsonl", rows)), "text": "body", "max_length": 32}),
        pairs={"questions": questions},
        reader={"data": {"train": "@pairs"}},
        retriever={"task": "retrieval", "data": {"train": "@pairs"}},
    )
    assert list(raytrain.check(keys).stages) == ["pairs", "reader", "retriever"]
    result = run_jobs(jobs_from(keys), Callback(), in_this_process)
    kept = result.stages["pairs"].report["kept"]
    assert [result.stages[name].provenance["inputs"]["records"]["train"] for name in ("reader", "retriever")] == [
        kept
    ] * 2


def test_doubtful_pairs_go_to_a_file_that_the_page_opens(project, trained, command, monkeypatch):
    verdict = PairWriter._verdict
    monkeypatch.setattr(
        PairWriter, "_verdict", lambda s, pair, *rest: verdict(s, pair, *rest) if pair.passage else "doubtful"
    )
    result = run(questions_job(project, trained))
    file = Path(result.folder, "doubtful.jsonl")
    rows = list(map(json.loads, file.read_text().splitlines()))
    assert len(rows) == result.report["doubtful"] >= 3 and f"raytrain label {file}" in result.summary
    options = ["--storage", project.folder, "--encoder", project.models["bert"], "--no-serve"]
    status, out, _ = command("label", file, *options)
    assert status == 0 and "task=question_answering" in out


def test_mistakes_are_found_before_any_work(project, trained):
    for keys, message in [
        ({"questions__writer": trained("ner")}, "questions.writer: .* is a model for ner, not question_generation"),
        ({"questions__writer": None, "questions__titles": False}, "nothing would make a question"),
        ({"data__train": project.write("short.txt", "Too short.")}, "no sentence of six words"),
    ]:
        with pytest.raises(InputError, match=message):
            raytrain.check(questions_job(project, trained, **keys))


def test_a_first_line_is_a_title_only_if_it_looks_like_one(project):
    first, second = "The tenant pays rent on the first day.", "The landlord mends the roof when it leaks."
    texts = [f"{first} {second}", f"{first} {second}\nSee below.", f"Who pays?\n{first} {second}"]
    file = project.write("documents.jsonl", [{"text": text} for text in texts])
    documents = list(read_documents([str(file)], ReadOptions(), ReadReport()))
    assert [document.title for document in documents] == ["", "", "Who pays?"]
    for document in documents:
        (passage,) = passages_of(document, 120, with_title=True)
        assert [passage.text[start:end] for start, end in passage.sentences] == [first, second]
