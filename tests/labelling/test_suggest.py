"""`raytrain suggest` chooses what a plain search over all predictions would, and holds only its candidates."""

import gc
import json
from collections import Counter
from pathlib import Path

import numpy as np
import pytest

import raytrain
from raytrain import InputError
from raytrain.data.records import Record
from raytrain.labelling import strategies
from tests.rigs import corpora
from tests.rigs.project import run


def suggested(project, model, pool, count, **options):
    out = project.folder / "next.jsonl"
    found = raytrain.suggest(model, pool, out, count, **options)
    return found, [json.loads(line) for line in out.read_text().splitlines()]


@pytest.fixture
def texts():
    return list(dict.fromkeys(row["text"] for row in corpora.multi_label(300, 8) if len(row["text"].split()) > 4))


@pytest.mark.parametrize("strategy", ["uncertainty", "margin"])
def test_the_least_certain_texts_come_first_and_once(project, trained, texts, strategy):
    model = trained("classification")
    pool = project.write("pool.jsonl", [{"text": text, "id": n} for n, text in enumerate([*texts, " ", *texts])])
    _, rows = suggested(project, model, pool, 12, strategy=strategy, keep=["id"])
    top = np.sort([list(each["probabilities"].values()) for each in raytrain.load(model).predict(texts, True)])
    certainty = top[:, -1] - (top[:, -2] if strategy == "margin" else 0)
    assert [int(row["id"]) for row in rows] == np.argsort(certainty)[:12].tolist()
    assert all(row["text"] == texts[int(row["id"])] and "label" not in row for row in rows)


def test_a_random_draw_depends_on_its_seed_and_not_on_the_order(project, trained, texts):
    def drawn(texts, seed):
        pool = project.write("pool.txt", "\n".join(texts))
        return {
            row["text"] for row in suggested(project, trained("regression"), pool, 20, strategy="random", seed=seed)[1]
        }

    assert drawn(texts, 0) == drawn(texts[::-1], 0) != drawn(texts, 1) and len(drawn(texts, 0)) == 20
    with pytest.raises(InputError, match="Use --strategy random"):
        suggested(project, trained("regression"), project.folder / "pool.txt", 5, strategy="margin")


def test_clusters_take_one_text_from_each_group():
    groups = np.repeat(np.arange(4), [40, 3, 3, 3])
    vectors = 10 * np.eye(4)[groups] + np.random.default_rng(0).normal(size=(49, 4))
    assert Counter(groups[strategies.cluster_centres(vectors, 4, 0)]) == dict.fromkeys(range(4), 1)
    assert len(set(strategies.cluster_centres(np.ones((9, 2)), 4, 0))) == 4


@pytest.mark.parametrize("task", ["classification", "multi_label", "ner", "question_answering", "multiple_choice"])
def test_the_default_takes_each_kind_of_model(project, trained, task):
    pool = project.write("pool.jsonl", corpora.BY_TASK[task](120, 8))
    _, rows = suggested(project, trained(task), pool, 5)
    _, unsure = suggested(project, trained(task), pool, 12, strategy="margin")
    assert len(rows) == 5 and all(row in unsure for row in rows)


def test_labelled_texts_are_never_suggested(project, command):
    rows = [{"clause": row["text"], "label": row["label"]} for row in corpora.classification(60)]
    model = run(project.job(rows=[rows[:30], rows[30:40]], data__text="clause", train__steps=2)).model
    pool = project.write("pool.jsonl", rows)
    first, second = project.folder / "first.csv", project.folder / "second.jsonl"
    assert command("suggest", model, pool, "--count", 15, "-o", first)[0] == 0
    status, out, err = command("suggest", model, pool, "--count", 15, "-o", second, "--exclude", first)
    assert status == 0 and "Wrote 5 texts" in out and "55 that are blank or already" in out and "only 5" in err
    assert all(json.loads(line)["text"] not in first.read_text() for line in second.read_text().splitlines())
    raytrain.suggest(model, pool, project.folder / "tasks.json", 2)
    assert all(
        task["data"]["text"] and task["predictions"]
        for task in json.loads(Path(project.folder, "tasks.json").read_text())
    )


def test_the_pool_is_not_held_in_memory(project, trained, monkeypatch):
    held = []
    monkeypatch.setattr("raytrain.labelling.suggest._NOTE_EVERY", 3000)
    pool = project.write("pool.txt", "\n".join(f"loan {number}" for number in range(3000)))

    def count_records(_):
        held.append(sum(type(each) is Record for each in gc.get_objects()))

    count_records("")
    suggested(project, trained("classification"), pool, 4, note=count_records)
    assert len(held) == 2 and held[1] - held[0] < 1000
