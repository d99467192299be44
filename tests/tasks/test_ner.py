import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from raytrain.data.records import BadRow
from raytrain.tasks.core.windows import windows


def perfect_outputs(task, item):
    outputs = [np.zeros((len(example["input_ids"]), len(task.tags))) for example in item.examples]
    for output, example in zip(outputs, item.examples, strict=True):
        output[example["at"], example["tags"]] = 10
    return outputs


def encode(task, text, answer):
    return task.encode([task.parse({"text": text, "answer": answer}, labelled=True)])[0]


@given(st.integers(0, 500), st.integers(4, 60), st.floats(0, 0.75))
def test_each_position_is_owned_by_one_window_that_holds_it(length, room, overlap):
    found = windows(length, room, int(room * overlap))
    assert [n for window in found for n in range(window.owns_from, window.owns_to)] == list(range(length))
    assert all(w.start <= w.owns_from <= w.owns_to <= w.end <= w.start + room for w in found)


def test_a_long_text_keeps_every_entity_once(make_task):
    task, tags = make_task("ner", max_length=128, labels=["LOC", "PER"]), ["O"] * 600
    tags[105:130] = ["B-LOC"] + ["I-LOC"] * 24  # over the first window's edge
    tags[590] = "B-PER"
    item = encode(task, ["the"] * 600, tags)
    assert len(item.examples) > 4 and all(len(example["input_ids"]) <= 128 for example in item.examples)
    prediction = task.decode(item, perfect_outputs(task, item))
    assert prediction["tags"] == tags and len(prediction["entities"]) == 2
    scores = task.score([task.judge(item, perfect_outputs(task, item))])
    assert scores.metrics["f1"] == 1 and [row["support"] for row in scores.per_label.values()] == [1, 1]


@pytest.mark.parametrize("silent", ["\u200b", "\u00ad", "", "\u00a0"])
def test_a_word_that_yields_no_piece_does_not_shift_the_tags(make_task, silent):
    task, tags = make_task("ner", labels=["PER"]), ["O", "O", "B-PER", "O"]
    item = encode(task, ["the", silent, "alice", "was"], tags)
    assert task.decode(item, perfect_outputs(task, item))["tags"] == tags
    [example] = item.examples
    assert task.tokenizer.pretrained.decode(example["input_ids"][example["at"][2]]) == "alice"


@pytest.mark.parametrize("model", ["bert", "roberta", "albert"])
def test_split_words_and_raw_text_meet_the_same_pieces(make_task, model):
    task, text = make_task("ner", model, labels=["LOC", "PER"]), "🙂 alice (of  oslo-lima)."
    split = encode(task, ["🙂", "alice", "(", "of", "oslo-lima", ")", "."], "O B-PER O O B-LOC O O".split())  # noqa: SIM905
    raw = encode(task, text, [[2, 7, "PER"], {"start": 13, "end": 22, "label": "LOC"}])
    assert raw.examples[0]["input_ids"].tolist() == split.examples[0]["input_ids"].tolist()
    found = task.decode(raw, perfect_outputs(task, split))["entities"]
    assert [(text[e["start"] : e["end"]], e["text"]) for e in found] == [("alice",) * 2, ("oslo-lima",) * 2]


@pytest.mark.parametrize(
    ("text", "answer", "reason"),
    [
        (["a", "b"], ["O"], "2 tokens need"),
        (["a"], ["3"], "tag numbers need their names"),
        ("abc def", [[0, 5, "X"], [4, 7, "Y"]], "overlap"),
        ("abc", [[2, 9, "X"]], "covers no text"),
    ],
)
def test_bad_annotations(make_task, text, answer, reason):
    with pytest.raises(BadRow, match=reason):
        encode(make_task("ner"), text, answer)
