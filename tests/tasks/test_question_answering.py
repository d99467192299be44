import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from torchmetrics.functional.text import squad

import raytrain
from raytrain.data.records import BadRow, Record
from raytrain.metrics.text import answer_match
from tests.rigs.corpora import FILLERS

PHRASES = st.lists(st.sampled_from(["The", "a", "an", "cat", "cat's", "Cat", "-", "1,000", "é", "", "\t"]), max_size=5)


def asked(task, context, answer, start=None):
    cells = {"question": "the first", "context": context, "answer": answer, "start": start}
    return task.encode([task.parse(cells, labelled=True)])[0]


def pointing_at_the_labels(item):
    outputs = [np.zeros((len(example["input_ids"]), 2), dtype=np.float32) for example in item.examples]
    for output, example in zip(outputs, item.examples, strict=True):
        output[example["labels"], [0, 1]] = 9
    return outputs


@given(PHRASES.map(" ".join), st.lists(PHRASES.map(lambda words: " ".join([*words, "cat"])), max_size=3))
def test_exact_match_and_f1_are_squads(answer, right):
    gold = {"id": "0", "answers": {"text": right or [""], "answer_start": []}}
    expected = squad({"id": "0", "prediction_text": answer}, gold)
    assert answer_match(answer, right) == pytest.approx([float(expected[key]) / 100 for key in ("exact_match", "f1")])


@pytest.mark.parametrize("model", ["bert", "roberta", "albert"])
@settings(suppress_health_check=[HealthCheck.function_scoped_fixture], max_examples=15)
@given(*[st.lists(st.sampled_from([*FILLERS, "naïve,", "\n"]), max_size=60).map(" ".join)] * 2)
def test_an_answer_anywhere_in_a_long_context_comes_back(make_task, model, before, after):
    task = make_task("question_answering", model, unanswerable=True)
    item = asked(task, f"{before} alice in oslo {after}", "alice in oslo")
    found = task.decode(item, pointing_at_the_labels(item))
    assert (found["answer"], found["start"]) == ("alice in oslo", len(before) + 1)
    assert all(len(example["input_ids"]) <= 32 for example in item.examples)


def test_no_answer_is_given_only_where_it_may_be(make_task):
    item = asked(make_task("question_answering"), "the old case " * 20, [])
    outputs = pointing_at_the_labels(item)
    for options, declines in [
        ({}, False),
        ({"unanswerable": True}, True),
        ({"unanswerable": True, "null_margin": 19}, False),
    ]:
        assert (make_task("question_answering", **options).decode(item, outputs)["answer"] == "") == declines


def test_the_best_span_is_that_of_a_search_through_all(make_task):
    task, words = make_task("question_answering", max_answer_length=3), FILLERS[:12]
    (item,) = task.encode([Record("the first", " ".join(words))])
    for seed in range(20):
        logits = np.random.default_rng(seed).normal(size=(17, 2))
        spans = [(a, b) for a in range(12) for b in range(a, min(a + 3, 12))]
        first, last = max(spans, key=lambda span: logits[4 + span[0], 0] + logits[4 + span[1], 1])
        assert task.decode(item, [logits])["answer"] == " ".join(words[first : last + 1])


def test_the_usual_shapes_of_an_answer(make_task):
    task, context = make_task("question_answering"), "alice and alice"
    shapes = [[{"text": "alice", "answer_start": "10"}], {"text": ["alice"], "answer_start": ["10"]}]
    records = [asked(task, context, shape).record for shape in shapes] + [asked(task, context, " alice", "9").record]
    assert [(record.answer["span"], record.mended) for record in records] == [([10, 15], None)] * 3
    astray = asked(task, context, "alice", "8").record
    assert astray.answer["span"] == [10, 15] and "nearest" in astray.mended
    with pytest.raises(BadRow, match="not in the context"):
        asked(task, context, "bruno")


def test_empty_windows_are_thinned_and_answers_never(make_task):
    task = make_task("question_answering", empty_windows=1)
    items = [asked(task, "the case " * 90 + name, answer) for name, answer in (("alice", "alice"), ("", []))]
    kept = task.pack([example for item in items for example in item.examples])
    assert len(items[0].examples) > 8 and [bool(example["labels"].any()) for example in kept] == [True, False, False]


def test_an_answer_with_no_start_is_taken_as_a_word_where_it_is_one(make_task):
    task = make_task("question_answering")
    assert asked(task, "In 2015 they had 15 staff", "15").record.answer["span"] == [17, 19]
    assert asked(task, "In 2015", "15").record.answer["span"] == [5, 7]


@pytest.mark.parametrize(("words", "said"), [(3, None), (6, "options.max_answer_length"), (40, "options.overlap")])
def test_answers_that_cannot_be_learnt_are_counted(project, words, said):
    rows = [
        {"question": "the first", "context": "case " * n + "loan " * words, "answer": "loan " * words} for n in (1, 2)
    ]
    job = project.job("question_answering", [rows], options__max_answer_length=5)
    warned = [each for each in raytrain.check(job).warnings if each.startswith("2 of the 2 training records")]
    assert [said in each for each in warned] == [True] * bool(said)


def test_only_the_windows_that_match_the_question_are_read(make_task):
    task = make_task("question_answering", best_windows=2)
    filler = "a of and in was with " * 20
    item = asked(task, f"{filler}the first alice {filler}", "alice")
    assert (len(item.examples), item.caution) == (2, None)
    assert task.decode(item, pointing_at_the_labels(item))["answer"] == "alice"
    assert len(task.pack(item.examples)) == 2
    missed = asked(task, f"{filler}the first {filler}the first {filler}alice", "alice")
    assert "raise options.best_windows" in missed.caution
    assert len(task.encode([Record("", filler)])[0].examples) == 2
