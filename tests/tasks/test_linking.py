"""Linking: dictionaries as users have them, the loss against a plain one, "no match", and entities linked in one go."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import raytrain
from raytrain import InputError
from raytrain.config.data import Data
from raytrain.config.stages import jobs_from
from raytrain.data.abbreviations import abbreviations_in, spelt_out
from raytrain.data.knowledge.dictionary import Dictionary
from raytrain.inference.saved_model import SavedModel
from raytrain.pipeline.launchers import in_this_process
from raytrain.pipeline.multi_stage import run_jobs
from tests.rigs import corpora
from tests.rigs.endpoints import ask, running
from tests.rigs.project import Recorder, changed, run

CONCEPTS = [[["D1", "OMIM:7"], ["Wilson Disease", "Degeneration, Hepatolenticular"]], [["D2"], ["HER2+ cancer"]]]
PUBTATOR = """1|t|A new fever (NF) in oslo.
1|a|The NF and the loan of bruno.
1\t6\t11\tfever\tDisease\tMESH:health
1\t30\t32\tNF\tDisease\thealth
1\t41\t45\tloan\tDisease\tfinance+law
1\t49\t54\tbruno\tDisease\t-1

2|t|The old case.
2|a|By this year.
"""


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.txt", "MEDIC\n\nD1|OMIM:7||Wilson Disease|Degeneration, Hepatolenticular\r\nD2||HER2+ cancer\r\n"),
        ("a.csv", 'Terms\n\nID;Name\nD1|OMIM:7;Wilson Disease\n;\nD2;HER2+ cancer\n'
         'D1;"Degeneration, Hepatolenticular"\n'),
        ("a.tsv", "DiseaseName\tDiseaseID\tAltDiseaseIDs\tSynonyms\nWilson Disease\tD1\tOMIM:7\t"
         "Degeneration, Hepatolenticular\nHER2+ cancer\tD2\t\t\n"),
        ("a.jsonl", [{"id": ids, "name": names[0], "aliases": names[1:]} for ids, names in CONCEPTS]),
    ],
)  # fmt: skip
def test_a_dictionary_in_any_layout(project, name, content):
    dictionary = Dictionary.read(Data(dictionary=str(project.write(name, content))))
    assert dictionary.concepts == CONCEPTS
    assert [dictionary.find(each) for each in ("mesh:d1", "7.0", "OMIM:7", "MESH:7", "D3")] == [[0], [0], [0], [], []]
    assert dictionary.overlaps("her2+ cancer").max() == pytest.approx(1) != dictionary.overlaps("her2- cancer").max()


def test_abbreviations():
    text = "Of Wilson disease (WD), heat shock protein 70 (Hsp70; n=3) and cells (see Table 2) in adults (CT)."
    found = abbreviations_in(text)
    assert found == {"WD": "Wilson disease", "Hsp70": "heat shock protein 70"}
    assert [spelt_out(each, found) for each in ("severe WD", "WDR1", "Wilson disease (WD)")] == [
        "severe Wilson disease",
        "WDR1",
        "Wilson disease (WD)",
    ]


def test_the_loss_is_the_marginal_likelihood_of_the_synonyms(trained):
    saved = SavedModel.find(trained("linking"), {"options.temperature": 1})
    task, model, names = saved.task, saved.torch_module("cpu"), saved.task.knowledge.names
    record = task.parse({"text": "case bond", "concept": "law"}, labelled=True)
    (example,) = task.encode([record])[0].examples
    candidates = example["keys"][1:]
    vectors = task.index[candidates] @ task.infer(model.requires_grad_(False), [example])[0]
    scores = np.exp(0.75 * vectors + 0.25 * task.knowledge.overlaps("case bond")[candidates])
    right = [2 in task.knowledge.owners[names[each]] for each in candidates]
    assert sum(right) == 4 and len(right) == 12
    loss = task.loss(model, task.collate([example], np.random.default_rng(0)))
    assert float(loss) == pytest.approx(-np.log(scores[right].sum() / scores.sum()), rel=1e-4)


def test_pubtator_is_scored_and_answered_by_mention(project, trained):
    model, file = (
        raytrain.load(trained("linking"), overrides={"options.threshold": 0.99}),
        project.write("a.txt", PUBTATOR),
    )
    first, second = model.stream(file)
    assert [(each["text"], each["id"]) for each in first["entities"]] == [
        ("fever", "health"),
        ("NF", "health" if "new fever" in SavedModel.find(trained("linking")).task.knowledge.names else None),
        ("loan", "finance"),
        ("bruno", None),
    ]
    assert second == {"entities": []} and first["entities"][0]["name"] == "fever"
    assert model.evaluate(file).metrics == {
        "accuracy": 0.75,
        "accuracy_at_5": 1,
        "unseen_accuracy": pytest.approx(2 / 3),
        "no_match_accuracy": 1,
    }
    unknown = model.evaluate(project.write("b.csv", "mention,concept\nfever,D99\n"))
    assert unknown.metrics["accuracy"] == 0 and "not in the dictionary" in unknown.warnings[0]


def test_only_the_mentions_of_train_join_the_dictionary(project):
    rows = [{"mention": f"{word} bond", "concept": "finance"} for word in corpora.FILLERS]
    job = project.job("linking", [rows], data__split={"test": 0.5}, train__steps=2)
    result = run(job)
    assert len(SavedModel.find(result.model).task.knowledge.mentions) == 10
    assert "seen_accuracy" not in result.metrics["test"]
    (checkpoint,) = Path(result.folder, "checkpoints").iterdir()
    assert raytrain.load(checkpoint).predict(["a tort"]) == raytrain.load(result.model).predict(["a tort"])
    project.write("dictionary.jsonl", [*corpora.DICTIONARY, {"id": "law", "name": "tort"}])
    with pytest.raises(InputError, match="the dictionary or the graph has changed"):
        run(job)


def test_a_register_with_no_synonyms_and_no_mentions_gives_a_linker_that_keeps_its_pooling(project):
    job = project.job("linking", [], data__train="dictionary.jsonl", options__pooling="cls")
    callback = Recorder()
    project.write("dictionary.jsonl", [{"id": "E11", "name": "fever"}, {"id": "250", "name": "court"}])
    first = run(changed(job, train__steps=1), callback).model
    assert any("nothing to learn" in warning for warning in callback.warnings)
    again = SavedModel.find(run(changed(job, name="again", model=first, options={}, train__steps=1)).model)
    assert again.task.options.pooling == "cls" and raytrain.load(first).predict(["Fever"])[0]["id"] == "E11"
    assert again.task.knowledge.find("E11.0") == [] == again.task.knowledge.find("250.0")


def test_an_export_links_as_its_model_does(project):
    keys = project.staged(project.job("linking", train__steps=2), linker={}, release={"export": {"int8": False}})
    stages = run_jobs(jobs_from(keys), Recorder(), in_this_process).stages
    assert stages["release"].metrics == stages["linker"].metrics


def test_entities_are_found_and_linked_behind_one_endpoint(project, trained):
    names = [{"id": f"{kind}-{name}", "name": name} for kind, own in corpora.NAMES.items() for name in own]
    job = project.job("linking", [[{"mention": "the oslo", "concept": "LOC-oslo"}]], train__steps=1)
    project.write("dictionary.jsonl", names)
    linker = shutil.move(run(job).model, project.folder / "linker")
    joined = raytrain.link(trained("ner"), linker, project.folder / "joined")
    shutil.rmtree(linker)
    text = "the case alice was in lima"
    with running(project.folder / "shelf", {"it": joined}) as url:
        found, nothing = ask(url, "it", [text, "the case"], parameters={"top_k": 2}).json()
    assert [(each["label"], text[each["start"] : each["end"]], each["id"]) for each in found["entities"]] == [
        ("PER", "alice", "PER-alice"),
        ("LOC", "lima", "LOC-lima"),
    ]
    assert nothing == {"entities": []} and len(found["entities"][0]["candidates"]) == 2
    gold = [(9, 14, "PER-alice"), (22, 26, "LOC-oslo"), (0, 3, "PER-chen")]
    entities = [{"start": start, "end": end, "label": "X", "concept": concept} for start, end, concept in gold]
    scores = raytrain.load(joined).evaluate(project.write("gold.jsonl", [{"text": text, "entities": entities}])).metrics
    assert scores == pytest.approx({"f1": 0.4, "precision": 0.5, "recall": 1 / 3, "span_f1": 0.8})


def test_refusals(project, trained):
    job = project.job("linking")
    for keys, message in [
        ({"data__dictionary": []}, "needs data.dictionary"),
        ({"data__dictionary": project.write("names.txt", "fever\n").name}, "has no concept"),
        ({"data__dictionary": project.write("bad.csv", "id,name\n1,\n").name}, "bad.csv:2: a concept needs"),
        ({"data__dictionary": project.write("other.csv", "id,name\n1,fever\n").name}, "No mention in data.train"),
        ({"task": "classification", "options": {}}, "does not read data.dictionary"),
        ({"task": "entity_linking"}, "run `raytrain link`"),
    ]:
        with pytest.raises(InputError, match=message):
            run(changed(job, **keys))
    with pytest.raises(InputError, match="first model must find entities"):
        raytrain.link(trained("linking"), trained("ner"), project.folder / "joined")
    copy = Path(shutil.copytree(trained("linking"), project.folder / "copy"))
    stored = json.loads((copy / "dictionary.json").read_text())
    (copy / "dictionary.json").write_text(json.dumps(stored | {"mentions": []}))
    with pytest.raises(InputError, match="has changed since the model was trained"):
        raytrain.load(copy)
