"""Targets as files hold them, and what `check` says of texts that a tokenizer cannot spell."""

import dataclasses

import numpy as np
import pytest

import raytrain
from raytrain.data.preparation.encoding import SPECIAL_IN_TEXT, UNKNOWN_IN_TARGET, UNKNOWN_IN_TEXT
from raytrain.data.records import BadRow
from tests.rigs import corpora

BOTH = ["a loan", "the bank's"]


def said(job, words):
    return [warning for warning in raytrain.check(job).warnings if words in warning]


@pytest.mark.parametrize("name", ["summarization", "translation", "seq2seq", "completion", "extractive_summarization"])
@pytest.mark.parametrize("cell", [str(BOTH), str(np.array(BOTH)), repr(np.array(BOTH, dtype=object))])
def test_a_list_as_pandas_writes_it_is_several_references(make_task, name, cell):
    task, cells = make_task(name), {"text": "a", "answer": cell}
    record = task.parse(cells, labelled=True)
    assert record.answer == BOTH and "several references" in record.mended
    assert dataclasses.replace(task, data_rules=1).parse(cells, labelled=True).answer == [cell]


@pytest.mark.parametrize("name", ["summarization", "seq2seq"])
@pytest.mark.parametrize("cell", ['{"a": ["b"]}', '[{"a": 1}]', "[1, 2]", "[sic] a", "['a'] b", "['a', ['b']]"])
def test_other_brackets_are_text(make_task, name, cell):
    assert make_task(name).parse({"text": "a", "answer": cell}, labelled=True).answer == [cell]


def test_a_list_in_json_depends_on_the_task_and_on_the_option(make_task):
    def read(name, cell='["a", "b"]', **options):
        return make_task(name, **options).parse({"text": "a", "answer": cell}, labelled=True).answer

    assert read("summarization") == read("seq2seq", list_targets="references") == ["a", "b"]
    assert read("seq2seq") == read("summarization", list_targets="text") == ['["a", "b"]']
    assert read("completion", "[]") == ["[]"] and read("completion", "['a']", list_targets="text") == ["['a']"]
    with pytest.raises(BadRow, match="empty"):
        read("summarization", "[]")


@pytest.mark.parametrize("name", ["summarization", "extractive_summarization"])
def test_a_document_as_a_list_of_sentences(make_task, name):
    task = make_task(name)
    assert task.parse({"text": str(BOTH)}, labelled=False) == task.parse({"text": BOTH}, labelled=False)


def test_check_tells_how_lists_were_read(project):
    rows = [{"text": "a", "target": "['a', 'b']"}, {"text": "b", "target": '["a"]'}]
    assert len(said(project.job("completion", [rows]), "options.list_targets")) == 2
    assert not said(project.job("completion", [rows], options__list_targets="text"), "list")


@pytest.mark.parametrize(
    "task", ["classification", "question_answering", "multiple_choice", "retrieval", "translation", "mlm"]
)
def test_texts_with_unknown_characters_are_counted(project, task):
    rows = corpora.BY_TASK[task](12, 0)
    assert not said(project.job(task, [rows]), "tokenizer")
    for row in rows[:3]:
        key = next(key for key in ("text", "question", "query") if key in row)
        row[key] = f"\u2603 {row[key]}"
    assert said(project.job(task, [rows]), "tokenizer") == [f"3 of the 12 training records {UNKNOWN_IN_TEXT}."]


def test_one_target_with_unknown_characters_is_enough_for_a_warning(project):
    rows = [{"text": f"loan {number}", "target": "bank" if number else "a \u2264 b"} for number in range(150)]
    assert said(project.job("translation", [rows]), "lacks") == [f"1 of the 150 training records {UNKNOWN_IN_TARGET}."]
    assert not said(project.job("completion", [rows]), "lacks")  # GPT-2 calls its end token unknown, and lacks nothing


def test_special_tokens_in_records_and_line_breaks_that_cannot_be_written(project):
    job = project.job("seq2seq", [[{"text": "a <extra_id_0>", "target": "a"}, {"text": "b", "target": "a\nb"}]], "t5")
    assert said(job, SPECIAL_IN_TEXT)[0].startswith("1 of") and said(job, "line breaks")[0].startswith("1 of")
