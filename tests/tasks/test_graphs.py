"""Knowledge graphs: filtered ranks against a plain count, and models that can answer only through the graph."""

import itertools
import json
import random
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from safetensors.numpy import load_file

import raytrain
from raytrain import InputError
from raytrain.config.data import Data
from raytrain.config.stages import jobs_from
from raytrain.data.knowledge.graph import Graph
from raytrain.data.records import Record
from raytrain.inference.saved_model import SavedModel
from raytrain.pipeline.launchers import in_this_process
from raytrain.pipeline.multi_stage import run_jobs
from raytrain.pipeline.plan import make_plan
from tests.rigs import corpora
from tests.rigs.project import Project, Recorder, changed, run
from tests.tasks.test_contract import assert_no_trace_of_padding

CODES = ["".join(each) for each in itertools.product("bcdfgk", "aeiou", "mnp")]
FACTS = [
    {"head": code, "relation": "in", "tail": topic}
    for code in CODES
    for topic in [random.Random(code).choice(list(corpora.TOPICS))]
]
TRAIN = {"steps": 80, "batch_size": 24, "micro_batch": 24, "lr": 5e-3, "eval_every": 80}


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.txt", "Chest_pain\tsign_of\tAngina\r\n\r\nAngina\ttreated_by\tNitrates\r\n"),
        ("a.csv", "Our facts\nObject;Subject;Predicate\nAngina;Chest_pain;sign_of\nNitrates;Angina;treated_by\n"),
    ],
)
def test_a_graph_is_read_searched_and_walked(project, name, content):
    graph = Graph.read(Data(graph=str(project.write(name, content))))
    assert (graph.entities, graph.triples) == (["Chest_pain", "Angina", "Nitrates"], [[0, 0, 1], [1, 1, 2]])
    text = "😀 Pains in the chest? No: CHEST pains, on a nitrate."
    found = graph.mentions_in(text, "english")
    assert [(text[each.start : each.end], each.entities) for each in found] == [("CHEST pains", [0]), ("nitrate", [2])]
    (path,) = graph.paths_from([2], hops=2)[0]
    assert graph.as_triples(path) == [["Angina", "treated_by", "Nitrates"], ["Chest_pain", "sign_of", "Angina"]]
    assert path.weight == 0.5


def test_a_lone_letter_or_capitals_tell_names_apart(project):
    names = ["Vitamin_A", "Vitamin_D", "Hepatitis_A", "T_cell", "ALL", "Crohn_disease"]
    graph = Graph().with_triples([name, "is", "known"] for name in names)
    found = graph.mentions_in("Low vitamin d, hepatitis C, a cell phone, all Crohn's disease, and ALL.", "english")
    assert [[graph.entities[n] for n in each.entities] for each in found] == [["Vitamin_D"], ["Crohn_disease"], ["ALL"]]
    with pytest.raises(InputError, match="looks like a header"):
        Graph.read(Data(graph=str(project.write("edges.csv", "source,target,kind\naspirin,fever,treats\n"))))


def test_a_new_relation_leaves_the_others_what_they_have_learnt(project, trained):
    job = project.job("link_prediction", [[*corpora.GRAPH, corpora.GRAPH[0] | {"relation": "near"}]], train__lr=1e-9)
    more = run(changed(job, model=trained("link_prediction"), weights="pretrained", config={})).model
    before, after = (
        load_file(Path(each, "model.safetensors"))["own_head.weight"] for each in (trained("link_prediction"), more)
    )
    assert len(after) == 3 and np.allclose(after[:2], before, atol=1e-5)


def test_filtered_ranks_against_a_plain_count(project):
    facts = corpora.GRAPH
    result = run(project.job("link_prediction", [facts[6:], facts[:3], facts[3:6]], train__steps=3))
    graph, weights = Graph.in_folder(Path(result.model)), load_file(Path(result.model, "model.safetensors"))
    vectors = dict(zip(graph.entities, weights["embeddings.weight"], strict=True))
    vectors |= dict(zip(graph.relations, weights["own_head.weight"], strict=True))
    known, ranks = [tuple(each.values()) for each in facts], []

    def distance(head, relation, tail):
        return np.abs(vectors[head] + vectors[relation] - vectors[tail]).sum()

    for head, relation, tail in known[3:6]:
        for others in (
            [(head, relation, each) for each in graph.entities],
            [(each, relation, tail) for each in graph.entities],
        ):
            ranks.append(
                1 + sum(distance(*each) < distance(head, relation, tail) for each in others if each not in known)
            )
    assert result.metrics["test"]["mrr"] == pytest.approx(np.mean(1 / np.array(ranks))) and max(ranks) > 3


def test_triples_that_are_split_off_or_beyond_the_limit_still_filter_the_ranks(project):
    result = run(project.job("link_prediction", [FACTS], data__split={"test": 0.3}, data__limit=40, train__steps=1))
    graph = Graph.in_folder(Path(result.model))
    assert (len(graph.triples), len(graph.held_out), len(graph.entities)) == (40, 50, 93)


def test_tails_are_predicted_and_kepler_reads_a_new_entity(project, trained):
    (found,) = raytrain.load(trained("link_prediction")).predict([("Fever", "in")])
    assert (found["tails"][0], found["known"][:2]) == ("health", [True, False])
    with pytest.raises(InputError, match="the head is no entity"):
        raytrain.load(trained("link_prediction")).predict([("fever cough", "in")])
    assert raytrain.load(trained("kepler")).predict([("fever cough", "in")])[0]["tails"][0] == "health"
    assert transformers.AutoModelForMaskedLM.from_pretrained(trained("kepler")).config.model_type == "bert"


@pytest.fixture(scope="module")
def stages(tmp_path_factory, models):
    """Test has other codes than train, and only the graph says what their topics are."""

    project, rng = Project(tmp_path_factory.mktemp("graphs"), models), random.Random(0)
    facts = rng.sample(FACTS, len(FACTS))
    rows = [{"text": f"{rng.choice(corpora.FILLERS)} {each['head']}", "label": each["tail"]} for each in facts]
    job = project.job("classification", [rows[:60], 0, rows[60:]], train=TRAIN)
    project.write("facts.jsonl", FACTS)
    vectors = {"task": "link_prediction", "model": "transe", "weights": "random", "config": {"hidden_size": 16}}
    vectors |= {
        "data": {"train": "facts.jsonl", "test": []},
        "train": {"lr": 5e-2, "batch_size": 90, "micro_batch": 90},
    }
    fused = {
        name: {"task": "graph_classification", "options": {"fusion": name}, "data": {"graph": "@vectors"}}
        for name in ("ernie", "knowbert", "kbert")
    }
    paths = {"task": "graph_qa", "data": {"graph": "@vectors"}, "options": {"candidates": 3}, "train": {"steps": 5}}
    keys = project.staged(job, vectors=vectors, text={}, **fused, paths=paths)
    return run_jobs(jobs_from(keys), Recorder(), in_this_process).stages, project


@pytest.mark.parametrize("name", ["ernie", "knowbert", "kbert", "paths"])
def test_the_graph_answers_what_the_text_cannot(stages, name):
    results, project = stages
    assert results[name].metrics["test"]["accuracy"] > 0.9 > 0.6 > results["text"].metrics["test"]["accuracy"]
    assert raytrain.load(results[name].model).evaluate(project.folder / "test.jsonl").metrics == pytest.approx(
        results[name].metrics["test"], abs=1e-4
    )
    rows = [{"text": text, "label": "law"} for text in ("bam and the old ken in dip", "the case", "fun")]
    if name != "paths":
        assert_no_trace_of_padding(SavedModel.find(results[name].model), project.write("mixed.jsonl", rows))


def test_an_answer_comes_with_its_path(stages):
    model, fact = raytrain.load(stages[0]["paths"].model), FACTS[0]
    free, chosen, none = model.predict(
        [f"the {fact['head']}", {"text": fact["head"], "choices": ["old", fact["tail"].upper()]}, "the"]
    )
    assert (free["choice"], free["path"]) == (fact["tail"], [list(fact.values())])
    assert (chosen["label"], chosen["path"], none["choice"]) == (1, free["path"], None)
    project = stages[1]
    model.predict_file(project.write("asked.jsonl", [{"text": "the"}]), project.folder / "tasks.json")
    assert json.loads((project.folder / "tasks.json").read_text())[0]["predictions"][0]["result"] == []


@pytest.mark.parametrize("model", ["bert", "roberta", "distilbert"])
def test_k_berts_triples_are_seen_by_their_mention_alone(project, model):
    saved = SavedModel.find(run(project.job("graph_classification", [6], model, train__steps=1)).model)
    task, module, states = saved.task, saved.torch_module("cpu"), []
    (example,) = task.encode([Record("the old fever case")])[0].examples
    inserted = example["branch"] > 0
    assert task.tokenizer.text(example["input_ids"][inserted].tolist()).strip() == "in health"
    assert example["position_ids"][inserted][0] == np.flatnonzero(example["anchor"][~inserted])[-1] + 1
    module.register_forward_hook(lambda _module, _inputs, output: states.append(output.last_hidden_state[0]))
    task.forward(module, task.inputs([example]))
    module(torch.tensor(example["input_ids"][~inserted])[None])
    differs = (states[0][: len(states[1])] - states[1]).abs().amax(dim=1) > 1e-4
    assert differs.tolist() == (example["anchor"][~inserted] > 0).tolist()


def test_refusals(project, trained):
    job = project.job("graph_classification")
    for keys, message in [
        ({"options__fusion": "ernie"}, "needs a vector for each entity"),
        ({"data__graph": []}, "needs data.graph"),
        ({"data__graph": trained("classification")}, "is a model that has no graph"),
        ({"data__graph": project.write("pairs.tsv", "a\tb\n").name}, "pairs.tsv:1: the tail is empty"),
        ({"data__dictionary": project.write("names.csv", "id,name\nx,y\n").name}, "none of the graph's entities"),
        ({"model": str(project.models["gpt2"])}, "K-BERT needs an encoder"),
    ]:
        with pytest.raises(InputError, match=message):
            run(changed(job, **keys))
    more = project.job("link_prediction", [FACTS])
    with pytest.raises(InputError, match="has no vectors for"):
        run(changed(more, model=trained("link_prediction"), weights="pretrained", config={}))


def test_an_entity_that_train_lacks_is_never_a_false_one(project):
    unseen = [{"head": "zebra", "relation": "in", "tail": "law"}]
    task = make_plan(project.job("link_prediction", [corpora.GRAPH, unseen])).task
    examples = task.encode([Record("loan", answer="finance", extra="in")])[0].examples * 4
    read = {
        task.knowledge.entities[number]
        for seed in range(5)
        for number in task.collate(examples, np.random.default_rng(seed)).inputs["input_ids"].flatten()
    }
    assert read == set(task.knowledge.entities) - {"zebra"}
