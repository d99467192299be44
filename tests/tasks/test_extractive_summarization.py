import numpy as np
import pytest

import raytrain
from raytrain.data.sentences import sentence_spans
from raytrain.tasks.extractive_summarization import oracle
from tests.rigs import corpora
from tests.rigs.project import run


def encoded(task, sentences):
    return task.encode([task.parse({"text": sentences}, labelled=False)])[0]


def test_sentences_are_added_only_while_they_help():
    sentences = ["Sales rose by a tenth.", "Good morning to all.", "Sales rose.", "The dividend was cut."]
    assert oracle(sentences, ["sales rose by a tenth and the dividend was cut"], 3) == [0, 3]
    assert oracle(sentences, ["nothing alike"], 3) == []


def test_each_sentence_has_its_own_first_token_and_none_is_lost(make_task):
    task = make_task("extractive_summarization", max_length=16)
    examples = encoded(task, ["the old case", "loan", "a new report"] * 3).examples
    assert examples[0]["token_type_ids"].tolist() == [0] * 5 + [1] * 3 + [0] * 5
    firsts = [token for example in examples for token in example["input_ids"][example["at"]]]
    assert firsts == [task.tokenizer.pretrained.cls_token_id] * 9


@pytest.mark.parametrize(("blocking", "taken"), [(True, [0, 2]), (False, [1, 2])])
def test_a_sentence_that_repeats_a_trigram_is_passed_over(make_task, blocking, taken):
    task = make_task("extractive_summarization", sentences=2, block_trigrams=blocking)
    item = encoded(task, ["loan", "the old case", "in The old case"])
    assert task.decode(item, [np.array([0.0, 1.0, 2.0])])["sentences"] == taken


@pytest.mark.parametrize("head", ["transformer", "lstm"])
def test_the_other_heads_learn_are_saved_and_see_no_padding(project, head):
    train = {"steps": 200, "batch_size": 24, "micro_batch": 24, "lr": 4e-3, "eval_every": 200}
    result = run(project.job("extractive_summarization", (480, 12), options__head=head, train=train))
    model, rows = raytrain.load(result.model), corpora.extraction(12, 1)
    assert model.evaluate(project.folder / "dev.jsonl").metrics == pytest.approx(result.metrics["dev"], 1e-4)
    assert result.metrics["dev"]["rouge2"] > 0.85
    alone = [model.predict([row])[0]["scores"][0] for row in rows]
    assert [each["scores"][0] for each in model.predict(rows)] == pytest.approx(alone, 1e-4)


def test_where_sentences_end():
    sentences = [
        "Dr. Lee paid $3.5 million, e.g. Bonds.",
        'He said "Go."',
        "A line\nthat wraps",
        "是。",
        "J. Doe left!",
    ]
    text = "{} {}\n{}\n\n{}{} ".format(*sentences)
    assert [text[start:end] for start, end in sentence_spans(text)] == sentences


def test_the_lstm_in_mixed_precision(project):
    job = project.job("extractive_summarization", [8], options__head="lstm", train={"steps": 2, "precision": "bf16"})
    assert run(job).steps_skipped == 0
