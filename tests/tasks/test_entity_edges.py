"""Entities that end inside a word, offsets that were counted in another way, and cells as tools write them."""

import dataclasses
import itertools
import json
import random
from pathlib import Path

import numpy as np
import pytest
import regex
import transformers
from hypothesis import given
from hypothesis import strategies as st

import raytrain
from raytrain.config.job import Distill
from raytrain.data.records import BadRow, Record
from raytrain.data.tags import best_valid_tags, spans_of, tags_of
from raytrain.pipeline.plan import make_plan
from raytrain.tasks.core.units import WORD, inside_a_syllable
from tests.rigs import corpora
from tests.rigs.project import run
from tests.tasks.test_ner import encode, perfect_outputs

QUICK = {"steps": 60, "batch_size": 24, "micro_batch": 24, "lr": 1e-2, "eval_every": 60}


def glued(count, seed=0, endings=("xy", "zz", "")):
    """Places with a particle written onto them, as in Korean."""
    rng, rows = random.Random(seed), []
    for _ in range(count):
        before, name = " ".join(rng.choices(corpora.FILLERS, k=rng.randint(1, 3))), rng.choice(corpora.NAMES["LOC"])
        span = {"start": len(before) + 1, "end": len(before) + 1 + len(name), "label": "LOC"}
        rows.append({"text": f"{before} {name}{rng.choice(endings)} was", "entities": [span]})
    return rows


def parsed(task, text, answer):
    return task.parse({"text": text, "answer": answer}, labelled=True)


def found(task, item):
    return [
        [each["start"], each["end"], each["label"]]
        for each in task.decode(item, perfect_outputs(task, item))["entities"]
    ]


@pytest.mark.parametrize("model", ["bert", "roberta", "albert", "gpt2", "t5"])
@pytest.mark.parametrize(
    ("text", "entities"),
    [
        ("ฉันไปลำปางเมื่อวาน", ["ลำปาง"]),
        ("나는 서울에서 부산으로 갔다", ["서울", "부산"]),
        ("die  Oslolimareise 🎉", ["Oslo", "lima"]),
        ("سافرت بالقاهرة", ["القاهرة"]),
        ("anti-CD20mAb was\n" * 9, ["CD20"]),
        ("the new oslo cityreport", ["new oslo city"]),
        ("ভারতের রাজধানী", ["ভারত"]),
        ("the reports", ["port"]),
    ],
)
def test_the_units_that_the_data_asks_for_hold_its_entities_exactly(make_task, model, text, entities):
    task = make_task("ner", model, labels=["X"])
    gold = sorted([*match.span(), "X"] for entity in entities for match in regex.finditer(entity, text))
    task = task.with_traits(dict.fromkeys(task.traits_in(parsed(task, text, gold)), 1))
    item = encode(task, text, gold)
    assert found(task, item) == gold and not item.caution


def test_entities_inside_words_are_learnt_and_plain_transformers_finds_the_same(project):
    result = run(project.job("ner", (glued(240), glued(24, 1)), train=QUICK))
    assert result.metrics["dev"]["f1"] == 1
    assert json.loads(Path(result.model, "raytrain.json").read_text())["options"] == {"units": "pieces"}
    model, plain = (
        raytrain.load(result.model),
        transformers.pipeline("ner", result.model, aggregation_strategy="simple"),
    )
    for row in glued(8, 2):
        ours = [(each["start"], each["end"]) for each in model.predict([row["text"]])[0]["entities"]]
        assert ours == [(each["start"], each["end"]) for each in plain(row["text"])]
        assert ours == [(each["start"], each["end"]) for each in row["entities"]]
    assert model.predict([["the", "osloxy", "", "was"]])[0]["tags"][:2] == ["O", "B-LOC"]


def test_a_model_of_words_answers_as_plain_transformers_does_by_first_pieces(trained):
    text, plain = "the oslo of (alicexy), in cairo", transformers.pipeline("ner", trained("ner"))
    ours = raytrain.load(trained("ner")).predict([text])[0]["entities"]
    theirs = plain(text, aggregation_strategy="first")
    assert len(ours) >= 3 and [(e["start"], e["end"]) for e in ours] == [(e["start"], e["end"]) for e in theirs]


def test_a_stray_span_does_not_cost_a_model_its_words(project):
    rows = glued(150, endings=[""]) + glued(1, endings=["xy"])
    assert make_plan(project.job("ner", [rows])).job.options == {"units": "words"}


def test_words_that_were_asked_for_are_warned_of(project):
    plan = make_plan(project.job("ner", [glued(20)], options={"units": "words"}))
    assert any("inside one of the model's words" in warning for warning in plan.warnings)


def test_the_first_rules_keep_words_and_say_so(project):
    plan = make_plan(project.job("ner", [glued(20)], data__rules=1))
    assert plan.job.options == {} and any("first release's rules" in warning for warning in plan.warnings)
    plan = make_plan(project.job("ner", [glued(20, endings=[""])], data__rules=1))
    assert not any("first release's rules" in warning for warning in plan.warnings)


@pytest.mark.parametrize("model", ["bert", "albert"])
@pytest.mark.parametrize("ours", ["words", "pieces", "characters"])
@pytest.mark.parametrize("theirs", ["words", "pieces", "characters"])
def test_a_teacher_with_other_units_teaches_the_same_entities(make_task, model, ours, theirs):
    student = make_task("ner", model, labels=["LOC", "PER"], units=ours)
    teacher = make_task("ner", "roberta", labels=["LOC", "PER"], units=theirs)
    text, gold = "xalice of new osloxy, chen " * 3, [[0, 6, "PER"], [10, 20, "LOC"], [76, 80, "PER"]]
    item, question = encode(student, text, gold), encode(teacher, text, gold)
    targets = student.distillation(Distill(teacher="x")).soft_targets(
        item, teacher, question, perfect_outputs(teacher, question)
    )
    taught = np.concatenate(targets).reshape(-1, 5).argmax(axis=1)
    assert taught.tolist() == np.concatenate([example["tags"] for example in item.examples]).tolist()


TEXT = "🎉🎉 é Lisbon\r\nand\r\nOslo, not Lisbon"
GOLD = [[5, 11, "LOC"], [18, 22, "LOC"], [28, 34, "LOC"]]
COUNTS = {
    "UTF-16 units": lambda text: len(text.encode("utf-16-le")) // 2,
    "UTF-8 bytes": lambda text: len(text.encode()),
    "CRLF as one": lambda text: len(text.replace("\r\n", "\n")),
    "a line break as two": lambda text: len(text.replace("\n", "\r\n")),
    "where its text is": lambda text: len(text) + 9,
}


@pytest.mark.parametrize("task", ["ner", "spans"])
@pytest.mark.parametrize("way", COUNTS)
def test_shifted_offsets_are_mended(make_task, task, way):
    text = TEXT.replace("\r", " ") if way == "a line break as two" else TEXT
    count = COUNTS[way]
    spans = [
        {"start": count(text[:a]), "end": count(text[:b]), "label": kind, "text": text[a:b]} for a, b, kind in GOLD
    ]
    record = parsed(make_task(task), text, spans)
    assert record.answer == GOLD and way in record.mended


def test_utf16_offsets_with_no_text_are_told_by_the_edges_of_words(make_task):
    record = parsed(make_task("ner"), "🎉 to Lisbon on Monday", [[6, 12, "LOC"]])
    assert record.answer == [[5, 11, "LOC"]] and "UTF-16" in record.mended
    record = parsed(make_task("ner"), "🎉 to Lisbons on Monday", [[5, 11, "LOC"]])
    assert record.answer == [[5, 11, "LOC"]] and not record.mended


def test_the_first_rules_keep_shifted_offsets(make_task):
    task = dataclasses.replace(make_task("ner"), data_rules=1)
    span = {"start": 6, "end": 12, "label": "LOC", "text": "Lisbon"}
    assert parsed(task, "🎉 to Lisbon on Monday", [span]).answer == [[6, 11, "LOC"]]


def test_a_text_that_is_nowhere_is_a_bad_row_but_one_spelt_otherwise_is_not(make_task):
    with pytest.raises(BadRow, match="neither there nor near"):
        parsed(make_task("ner"), "to Oslo", [{"start": 3, "end": 7, "label": "LOC", "text": "Lima"}])
    record = parsed(make_task("ner"), "New\nYork", [{"start": 0, "end": 8, "label": "LOC", "text": "new\\nyork"}])
    assert record.answer == [[0, 8, "LOC"]] and not record.mended


@pytest.mark.parametrize(
    ("text", "answer"),
    [
        ("to oslo", [{"start": "3", "end": "7", "text": "oslo", "labels": ["LOC"]}]),
        ("to oslo", '[{"start": 3, "end": 7, "labels": ["LOC"]}]'),
        ("to oslo", "[(3, 7, 'LOC'), (3, 7, 'LOC')]"),
        ("to oslo", {"start": [3], "end": [7], "label": ["LOC"]}),
        ("['to', 'oslo']", "['O', 'B-LOC']"),
        ("['to' 'oslo']", "['O' 'B-LOC']"),
        ('["to", "oslo"]', "O B-LOC"),
        ("to oslo", "['O', 'B-LOC']"),
    ],
)
def test_cells_as_tools_write_them(make_task, text, answer):
    record = parsed(make_task("ner"), text, answer)
    assert (record.text, record.answer) == ("to oslo", [[3, 7, "LOC"]])


def test_a_list_of_words_in_a_cell_is_tagged_as_words(make_task):
    assert make_task("ner").parse({"text": "['to', 'oslo']"}, False) == Record("to oslo", extra=[[0, 2], [3, 7]])
    assert make_task("ner").parse({"text": "[1, 2]"}, False) == Record("[1, 2]")


def test_overlapping_entities_are_refused_with_the_ways_out_or_give_way_to_the_longest(make_task):
    text, spans = "bank of oslo city", [[8, 12, "LOC"], [0, 12, "ORG"], [8, 17, "LOC"], [13, 17, "X"]]
    with pytest.raises(BadRow, match=r"task to spans.*options.overlapping"):
        parsed(make_task("ner"), text, spans)
    record = parsed(make_task("ner", overlapping="longest"), text, spans)
    assert record.answer == [[0, 12, "ORG"], [13, 17, "X"]] and "left out" in record.mended


@given(st.text("a. \n\u0301\u200d\u0600\u0903\ufe0f👩🏽🇳🇴_北", max_size=12))
def test_flags_are_the_words_that_graphemes_make_of_them(text):
    by_graphemes = regex.findall(r"(?V1)[\w--[\p{Han}\p{Hiragana}\p{Katakana}_]]+|\X(?<!\s)", text)
    assert WORD.findall(text) == by_graphemes


def test_a_long_run_of_flags_is_cut_into_pairs():
    assert len(WORD.findall("🇳🇴" * 100_000, timeout=60)) == 100_000


@given(st.integers(0, 1000), st.lists(st.booleans(), min_size=1, max_size=4))
def test_the_tags_of_fine_units_are_the_best_that_are_valid(seed, bound):
    tags = ["O", "B-X", "I-X", "B-Y", "I-Y"]
    scores = np.random.default_rng(seed).normal(size=(len(bound), len(tags)))

    def is_valid(path):
        names = [tags[number] for number in path]
        edges = {edge for start, end, _ in spans_of(names) for edge in (start, end) if 0 < edge < len(path)}
        return tags_of(spans_of(names), len(names)) == names and not any(bound[edge] for edge in edges)

    paths = filter(is_valid, itertools.product(range(len(tags)), repeat=len(bound)))
    best = max(paths, key=lambda path: scores[range(len(path)), path].sum())
    assert best_valid_tags(scores, tags, np.array(bound)).tolist() == list(best)


def test_no_edge_falls_inside_a_thai_syllable():
    text = "ไปเมืองเล็กวันนี้ก็มา"
    bound = inside_a_syllable(text, np.arange(len(text))[:, None] + [0, 1])
    cuts = [*np.flatnonzero(~bound), len(text)]
    assert [text[a:b] for a, b in itertools.pairwise(cuts)] == ["ไป", "เมือ", "ง", "เล็ก", "วัน", "นี้", "ก็", "มา"]
