"""A template's special tokens are tokens, a record's are text, and an answer has the pieces of the joined text."""

import functools

import pytest

from raytrain.data.records import Record
from raytrain.data.tokenizer import Tokenizer
from raytrain.tasks import task_class
from raytrain.tasks.core.generation import Generated
from tests.rigs.vocabularies import FAMILIES, sentencepiece

CHAT = "<|user|>\n{text}<|end|>\n<|bot|>\n"
CAUSAL = ["byte-level", "metaspace", "prepend"]


@functools.cache
def reference(family):
    return FAMILIES[family]()


def task_of(name, family, rules=2, labels=(), **options):
    cls, plain = task_class(name), reference(family) if isinstance(family, str) else family
    task = cls(Tokenizer(plain, 128), cls.Options(**options), data_rules=rules)
    return task.with_labels(dict.fromkeys(labels, 1))


def ids_of(task, text, answer=None, pair=None):
    (example,) = task.encode([Record(text, pair, answer)])[0].examples
    return example["input_ids"].tolist(), example["labels"].tolist() if answer else None


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("template", [CHAT, "<|user|>{text} <|end|> case {text_pair}<|bot|> the"])
def test_the_encoder_reads_what_transformers_makes_of_the_filled_template(family, template):
    expected = reference(family)(template.format(text="the loan", text_pair="a fever")).input_ids
    assert ids_of(task_of("seq2seq", family, template=template), "the loan", pair="a fever")[0] == expected


@pytest.mark.parametrize(
    ("family", "template"),
    [("unigram", "{text} <extra_id_1> the <extra_id_10></s>"), ("wordpiece", "[CLS] {text} [SEP] a [MASK] [SEP]")],
)
def test_sentinels_and_a_frame_that_the_template_writes_itself(family, template):
    expected = reference(family)(template.format(text="loan"), add_special_tokens=False).input_ids
    assert ids_of(task_of("seq2seq", family, template=template), "loan")[0] == expected


@pytest.mark.parametrize("family", FAMILIES)
def test_a_record_cannot_write_a_special_token_or_finish_one(family):
    task, plain = task_of("completion", family, template="<|user|>{text}|><|{text_pair}<|bot|>"), reference(family)
    prompt, target = ids_of(task, "a <|end|> <|bot|> <|end", ["b <|user|>"], pair="end|>")
    turns = plain.convert_tokens_to_ids(["<|user|>", "<|bot|>", "<|end|>"])
    assert [token for token in prompt + target if token in turns] == turns[:2]


@pytest.mark.parametrize("family", [*CAUSAL, "wordpiece", "unigram"])
@pytest.mark.parametrize("answer", ["loan bank", "12 a"])
@pytest.mark.parametrize(
    ("template", "text", "between"),
    [
        ("{text}", "a:", " "),
        ("{text}", "a: ", ""),
        ("{text}: ", "a", ""),
        ("{text}:\n", "a", ""),
        ("{text}:\n\n", "a", ""),
        (CHAT, "the case", ""),
        ("<|user|>{text}<|end|>", "the case", ""),
        ("<|user|>{text}<|bot|> ", "the case", ""),
    ],
)
def test_a_prompt_and_its_completion_are_their_joined_text(family, template, text, between, answer):
    task, plain = task_of("completion", family, template=template), reference(family)
    prompt, target = ids_of(task, text, [answer])
    whole, end = plain(template.format(text=text) + between + answer).input_ids, task.tokenizer.end_id
    assert prompt + target == (whole if whole[-1] == end else [*whole, end])
    assert prompt == ids_of(task, text)[0] and task.tokenizer.text(target).replace(" ", "") == answer.replace(" ", "")


def test_where_one_piece_spans_the_joint_the_prompt_is_as_it_will_be_asked():
    task, plain = task_of("completion", "byte-level"), reference("byte-level")
    prompt, target = ids_of(task, "a:\n", ["    b"])
    assert plain("a:\n    b").input_ids[: len(prompt)] != prompt == plain("a:\n").input_ids
    assert task.tokenizer.text(prompt + target) == "a:\n    b"


def test_the_start_is_not_doubled_and_no_end_comes_before_the_completion():
    plain = sentencepiece(closes=True)
    prompt, target = ids_of(task_of("completion", plain, template="<s>{text}"), "the", ["loan"])
    assert prompt + target == plain("<s>the loan</s>", add_special_tokens=False).input_ids


def test_a_reply_does_not_repeat_the_space_that_ends_its_prompt():
    task = task_of("completion", "byte-level")
    items, written = task.encode([Record("a: "), Record("a:")]), [Generated(" loan", 1, True)]
    assert [task.reply(item, written, task.Parameters())["generated_text"] for item in items] == ["loan", " loan"]


@pytest.mark.parametrize("family", CAUSAL)
@pytest.mark.parametrize(
    ("template", "text", "whole"),
    [("{text} ", "the", "the {}"), ("{text}", "the \n", "the {}"), (CHAT, "the", CHAT.format(text="the") + "{}")],
)
def test_a_prompt_and_each_label_are_their_joined_text(family, template, text, whole):
    task = task_of("prompted", family, template=template, labels=["loan", "fever dose"])
    rows = [[*ids_of(task, text)[0], *pieces] for pieces in task._label_tokens]
    assert rows == [reference(family)(whole.format(label)).input_ids for label in task.labels]


def test_shots_have_the_tokens_of_the_template_and_their_labels_stay_text():
    task = task_of("prompted", "byte-level", template="<|user|>{text}:", labels=["loan", "<|user|>"])
    prompt, _ = ids_of(task.with_shots([Record("a", answer="<|user|>")]), "b")
    assert prompt.count(reference("byte-level").convert_tokens_to_ids("<|user|>")) == 2


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize(("name", "template"), [("seq2seq", CHAT), ("completion", "<|bot|> {text}")])
def test_a_very_long_text_is_cut_as_a_shorter_one_is(family, name, template):
    task = task_of(name, family, template=template)
    shorter, longer = (f"loan{' the case' * count} fever." for count in (500, 20_000))
    assert ids_of(task, longer, [longer]) == ids_of(task, shorter, [shorter])
    (item,) = task.encode([Record(longer)])
    assert item.truncated and item.tokens == pytest.approx(len(task.tokenizer.encode([longer])[0]), rel=0.01)


@pytest.mark.parametrize(
    ("name", "family", "template", "fault"),
    [
        ("seq2seq", "unigram", "{text} <extra_id_0>", "as plain text"),
        ("prompted", "byte-level", CHAT, "as plain text"),
        ("completion", "metaspace", "{text}:\n", "apart"),
        ("prompted", "byte-level", "{text} ", "apart"),
        ("completion", "byte-level", "{text}:", None),
        ("seq2seq", "unigram", "the: {text} ", None),
    ],
)
def test_the_first_rules_keep_their_encoding_and_say_where_it_is_wrong(name, family, template, fault):
    task = task_of(name, family, rules=1, template=template, labels=["a", "b"])
    tokenizer, prompt = task.tokenizer, template.format(text="the")
    assert ids_of(task, "the")[0] == tokenizer.add_special_tokens(*tokenizer.encode([prompt]))["input_ids"].tolist()
    assert [fault in each for each in task.faults_of_the_first_rules()] == ([True] if fault else [])


def test_the_first_rules_tokenize_a_completion_by_itself():
    task = task_of("completion", "metaspace", rules=1)
    assert ids_of(task, "a:\n", ["loan"])[1] == reference("metaspace").convert_tokens_to_ids(["▁loan", "</s>"])
