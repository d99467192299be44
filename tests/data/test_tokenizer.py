import pytest
import transformers

from raytrain.data.tokenizer import Tokenizer

KINDS = ["bert", "roberta", "albert", "gpt2"]


@pytest.fixture(params=KINDS)
def reference(request, models):
    return transformers.AutoTokenizer.from_pretrained(models[request.param])


@pytest.mark.parametrize("texts", [["The loan, 7%"], ["the court", "a fever in Oslo"]])
def test_examples_are_what_transformers_would_make(reference, texts):
    tokenizer, expected = Tokenizer(reference, 64), reference(*texts)
    example = tokenizer.add_special_tokens(*tokenizer.encode(texts))
    assert example["input_ids"].tolist() == expected["input_ids"]
    if len(texts) == 2 and "token_type_ids" in expected:
        assert example["token_type_ids"].tolist() == expected["token_type_ids"]


def test_special_tokens_typed_in_a_text_stay_text(reference):
    [ids] = Tokenizer(reference, 64).encode([f"the {' '.join(reference.all_special_tokens)} case"])
    assert not set(ids.tolist()) & set(reference.all_special_ids)


def test_more_texts_than_one_call_takes_keep_their_order(reference, monkeypatch):
    monkeypatch.setattr("raytrain.data.tokenizer._TEXTS_PER_CALL", 2)
    texts = ["the court", "a fever", "The loan", "in Oslo", "7%"]
    expected = reference(texts, add_special_tokens=False)["input_ids"]
    assert [ids.tolist() for ids in Tokenizer(reference, 64).encode(texts)] == expected
