"""A very long text is tokenized only where it is kept."""

import numpy as np
import pytest

from raytrain.data.tokenizer import Tokenizer
from tests.rigs.corpora import WORDS
from tests.rigs.vocabularies import FAMILIES

PROSE = " ".join(np.random.default_rng(0).choice([*WORDS, "12345", "é,", "\n\n", "  "], 14_000))
TEXTS = {
    "short": "the loan",
    "empty": "",
    "prose": PROSE,
    "no spaces": PROSE.replace(" ", ""),
    "blank at its ends": " " * 22_000 + PROSE + " " * 22_000,
}


@pytest.mark.parametrize("family", FAMILIES)
def test_the_tokens_are_those_of_the_whole_text(family):
    tokenizer, texts = Tokenizer(FAMILIES[family](), 32), list(TEXTS.values())
    firsts, lasts = (tokenizer.encode_truncated(texts, 128, from_end) for from_end in (False, True))
    for name, whole, (first, length), (last, _) in zip(TEXTS, tokenizer.encode(texts), firsts, lasts, strict=True):
        assert (first.tolist(), last.tolist()) == (whole[:128].tolist(), whole[-128:].tolist()), name
        if name in ("short", "empty", "prose"):
            assert length == pytest.approx(len(whole), rel=0.05), name


def test_what_is_tokenized_does_not_grow_with_the_text():
    text, left_out = Tokenizer(FAMILIES["byte-level"](), 32).drop_middle(PROSE * 30, 128)
    assert len(text) < 21_000 and left_out > 30 * 13_000
