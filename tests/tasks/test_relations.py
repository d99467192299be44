import random
import re

import numpy as np
import pytest

import raytrain
from raytrain.data.records import BadRow
from raytrain.errors import InputError
from raytrain.pipeline.plan import make_plan
from raytrain.tasks.relations import MAX_ENTITIES
from tests.rigs import corpora
from tests.rigs.project import changed, run

TEXT = "dose and fever, dose, cough"
ENTITIES = [
    {"start": 0, "end": 4, "label": "A", "concept": "D1"},
    {"start": 9, "end": 14, "label": "B", "concept": "D2|D3"},
    {"start": 16, "end": 20, "label": "A", "concept": "D1"},
    {"start": 22, "end": 27, "label": "B", "concept": "-1"},
]


def encode(task, relations=(), text=TEXT, entities=ENTITIES):
    return task.encode([task.parse({"text": text, "entities": entities, "answer": list(relations)}, True)])[0]


def shown(task, item):
    decode = task.tokenizer.pretrained.decode
    return {
        tuple(e["pair"].tolist()): decode(e["input_ids"], skip_special_tokens=True).replace(" ", "")
        for e in item.examples
    }


def outputs(item, *chosen):
    return [np.array([9.0 if tuple(example["pair"]) in chosen else -9.0]) for example in item.examples]


@pytest.mark.parametrize("model", ["bert", "roberta", "albert"])
def test_each_ordered_pair_of_mentions_is_marked(make_task, model):
    task = make_task("relations", model, 64, ["R"])
    texts = shown(task, encode(task))
    assert len(texts) == 12
    assert texts[0, 1] == "@a:dose@and#b:fever#,dose,cough" and texts[3, 2] == "doseandfever,#a:dose#,@b:cough@"


def test_every_mention_of_a_concept_is_marked(make_task):
    task = make_task("relations", max_length=64, labels=["R"], between="concepts", pairs=[["A", "B"]])
    item = encode(task, [{"head_concept": "D1", "tail_concept": "D3", "label": "R"}])
    assert shown(task, item) == dict.fromkeys([(0, 1), (0, 2)], "@a:dose@and#b:fever#,@a:dose@,cough")
    assert [example["labels"].tolist() for example in item.examples] == [[], [0]]
    (found,) = task.decode(item, outputs(item, (0, 2)))["relations"]
    assert (found["head_concept"], found["tail_concept"], found["tail_text"]) == ("D1", "D3", "fever")


def test_marks_nest_as_their_mentions_do(make_task):
    task = make_task("relations", labels=["R"])
    item = encode(task, (), "osloxy bank in", [[0, 4, "A"], [0, 11, "B"]])
    assert shown(task, item)[0, 1] == "#b:@a:oslo@xybank#in"
    assert item.examples[0]["sides"].tolist() == [0, *[2] * 3, *[3] * 5, *[2] * 4, 0, 0]


def test_mentions_that_are_far_apart_each_keep_their_context(make_task):
    task, text = make_task("relations", labels=["R"]), "the " * 500 + "old alice was " + "the " * 500 + "in oslo city"
    item = encode(task, (), text, [[2004, 2009, "A"], [len(text) - 9, len(text) - 5, "B"]])
    assert item.truncated and [len(example["input_ids"]) for example in item.examples] == [32, 32]
    assert "old@a:alice@was" in shown(task, item)[0, 1] and shown(task, item)[0, 1].endswith("in#b:oslo#city")


def test_a_long_document_keeps_the_closest_mentions_of_two_concepts(make_task):
    task = make_task("relations", labels=["R"], between="concepts")
    text = "dose the the the " * 50 + "dose with fever"
    entities = [{"start": 17 * n, "end": 17 * n + 4, "label": "A", "concept": "D1"} for n in range(51)]
    item = encode(task, (), text, [*entities, {"start": 860, "end": 865, "label": "B", "concept": "D2"}])
    assert shown(task, item)[0, 1].endswith("@a:dose@with#b:fever#")


def test_f1_leaves_out_pairs_with_no_relation_and_counts_what_was_never_asked(make_task):
    task = make_task("relations", labels=["R"], pairs=[["A", "B"]])
    gold = [(0, 1, "R"), (2, 3, "R"), (1, 0, "R"), (0, 3, "No-rel"), (2, 1, "no_relation")]
    item = encode(task, [{"head": str(a), "tail": str(b), "label": label} for a, b, label in gold])
    assert "cannot be found" in item.caution
    scores = task.score([task.judge(item, outputs(item, (0, 1), (0, 3)))])
    assert [scores.metrics[name] for name in ("precision", "recall", "f1")] == pytest.approx([1 / 2, 1 / 3, 2 / 5])
    assert list(scores.per_label) == ["R"]


def test_too_many_pairs_give_way_to_the_closest_and_say_so(make_task):
    task = make_task("relations", labels=["R"], max_pairs=4)
    item = encode(task)
    assert set(shown(task, item)) == {(1, 2), (2, 1), (2, 3), (3, 2)}
    assert task.decode(item, outputs(item))["pairs_left_out"] == 8
    assert len(encode(make_task("relations", labels=["R"], max_distance=2)).examples) == 4


def test_the_level_and_the_types_follow_the_data(project):
    row = {"text": TEXT, "entities": ENTITIES}
    by_concept = row | {"relations": [{"head_concept": "D1", "tail_concept": "D2", "label": "R"}]}
    by_mention = row | {"relations": [{"head": 1, "tail": 0, "label": "R"}]}
    assert make_plan(project.job("relations", [[by_concept]])).job.options == {
        "between": "concepts",
        "pairs": [["A", "B"]],
    }
    assert make_plan(project.job("relations", [[by_mention]])).job.options == {
        "between": "mentions",
        "pairs": [["B", "A"]],
    }
    with pytest.raises(InputError, match=r"options\.between: concepts"):
        make_plan(mixed := project.job("relations", [[by_concept, by_mention]]))
    assert make_plan(changed(mixed, options={"between": "concepts"})).data.summary.label_counts == {"R": 3}
    with pytest.raises(InputError, match=r"options\.pairs has no types"):
        make_plan(project.job("relations", [[by_mention]], options={"pairs": [["b", "a"]]}))


@pytest.mark.parametrize(
    ("relations", "entities", "reason"),
    [
        ([{"head": 0, "tail": 4, "label": "R"}], ENTITIES, "places in the list of 4"),
        ([{"head": 0, "tail": -1, "label": "R"}], ENTITIES, "places in the list of 4"),
        ([{"head": 0, "tail": 1}], ENTITIES, "label is empty"),
        (["R"], ENTITIES, "needs a head"),
        ([], ENTITIES[:1] * (MAX_ENTITIES + 1), "a text may have"),
    ],
)
def test_bad_annotations(make_task, relations, entities, reason):
    with pytest.raises(BadRow, match=reason):
        encode(make_task("relations"), relations, entities=entities)


def test_a_text_with_no_pair_is_answered_but_not_trained_on(project, trained):
    lone = {"text": "alice court", "entities": [[0, 5, "PER"]]}
    model = raytrain.load(trained("relations"))
    assert model.predict([lone, {"text": "", "entities": []}]) == [{"relations": [], "pairs": 0}] * 2
    with pytest.raises(InputError, match="takes text and entities"):
        model.predict(["alice court"])
    plan = make_plan(project.job("relations", [[*corpora.relations(3), lone | {"relations": []}]]))
    assert plan.data.summary.splits["train"].examples == 3


def test_an_export_gives_the_same_relations(project, trained):
    job = project.job("relations", (6, 24), export={"model": trained("relations"), "int8": False})
    rows = [{key: row[key] for key in ("text", "entities")} for row in corpora.relations(6, 3)]
    given = (raytrain.load(folder).predict(rows) for folder in (trained("relations"), run(job).model))
    before, after = ([[(r["head"], r["tail"], r["label"]) for r in each["relations"]] for each in own] for own in given)
    assert before == after and any(before)


def test_the_direction_between_two_mentions_of_one_type_is_learnt(project):
    def rows(count, seed):
        rng, found = random.Random(seed), []
        for _ in range(count):
            first, second, third = rng.choices(corpora.NAMES["PER"], k=3)
            text = f"{first} {rng.choice(corpora.FILLERS)} {second} {rng.choice(corpora.FILLERS)} {third}"
            words = [match.span() for match in re.finditer(r"\w+", text)]
            relations = [{"head": 0, "tail": 1, "label": "R"}]
            found.append({"text": text, "entities": [[*words[n], "PER"] for n in (0, 2, 4)], "relations": relations})
        return found

    train = {"steps": 80, "batch_size": 24, "micro_batch": 24, "lr": 1e-2, "eval_every": 80}
    assert run(project.job("relations", (rows(80, 0), rows(12, 1)), train=train)).metrics["dev"]["f1"] > 0.9
