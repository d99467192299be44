"""How close a text is to its references: SQuAD's measures, ROUGE from rouge-score, and BLEU from sacreBLEU.

As published they see words only in Latin script, or only between spaces. Here a word may be in any script, and each
character counts as one in those that are written without spaces. Text in plain ASCII scores exactly as published.
"""

import functools
import re
import string
import unicodedata
from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np
import regex

from raytrain.config.data import RULES
from raytrain.data.sentences import sentence_spans

ROUGE = ("rouge1", "rouge2", "rougeL", "rougeLsum")
ROUGE_SCORING = "ROUGE F1 by rouge-score, stemmed, against the closest reference"

UNSEEN = "have answers in letters that the first release's scores do not see as words, so those scores are wrong"

_NO_PUNCTUATION = str.maketrans("", "", string.punctuation)
_WORD = regex.compile(r"[\p{L}\p{Nd}][\p{L}\p{M}\p{Nd}]*")
_UNSPACED = regex.compile(
    r"[\p{Han}\p{Hiragana}\p{Katakana}\u30fc\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}\u3001\u3002\uff01\uff0c\uff1f]\p{M}*"
)
_NOT_ASCII = regex.compile(r"[\p{L}--\p{ASCII}]|(?<=\p{L})\p{M}", regex.VERSION1)
_NOT_LATIN = regex.compile(r"[\p{L}--[\p{Latin}\p{Greek}\p{Common}]]|\p{Greek}{3}", regex.VERSION1)
"""English borrows single Greek letters."""
_PUNCTUATION = regex.compile(r"\p{P}")


def composed(text: str) -> str:
    """Return the text in NFC, so that an accent matches whether it was stored with its letter or after it."""
    return unicodedata.normalize("NFC", text)


def spaced_words(text: str) -> list[str]:
    """Return the words of a text in lower case. Where a script has no spaces, a whole clause is one word."""
    return _WORD.findall(composed(text).lower())


def words(text: str) -> list[str]:
    """Return the words of a text in lower case. Where a script has no spaces, each character is one word."""
    return spaced_words(_space_characters(composed(text)))


def unseen_by_the_first_rules(texts: Sequence[str], metrics: Sequence[str]) -> bool:
    """Return whether the texts have letters that the first release's form of these metrics scores wrongly."""
    if "rouge1" in metrics:
        unseen = _NOT_ASCII
    elif "bleu" in metrics:
        unseen = _UNSPACED
    else:
        unseen = _NOT_LATIN
    return any(map(unseen.search, texts))


def answer_words(text: str, any_script: bool = False) -> list[str]:
    """Return an answer's words as SQuAD compares them: in lower case, without punctuation or articles."""
    text = _space_characters(_PUNCTUATION.sub("", text)) if any_script else text
    return re.sub(r"\b(a|an|the)\b", " ", text.lower().translate(_NO_PUNCTUATION)).split()


def answer_match(given: str, right: Sequence[str], rules: int = RULES) -> tuple[int, float]:
    """Return an answer's exact match and F1. If there is no right answer, only an empty one scores.

    SQuAD's rules drop only ASCII's punctuation. Where an answer is not in Latin script, all is dropped.
    """
    texts = [composed(text) if rules > 1 else text for text in (given, *right)]
    any_script = rules > 1 and any(map(_NOT_LATIN.search, texts[1:]))
    own, *golds = (answer_words(text, any_script) for text in texts)
    golds = [gold for gold in golds if gold] or [[]]
    shared = [(Counter(own) & Counter(gold)).total() for gold in golds]
    f1 = [2 * n / (len(own) + len(gold)) if own or gold else 1.0 for n, gold in zip(shared, golds, strict=True)]
    return int(own in golds), max(f1)


def rouge(given: str, references: Sequence[str], rules: int = RULES) -> list[float]:
    """Return a text's F1 against its closest reference, in the order of `ROUGE`."""

    def by_line(text: str) -> str:
        return "\n".join(text[start:end] for start, end in sentence_spans(text, rules))

    found = _rouge_scorer(rules).score_multi([by_line(text) for text in references], by_line(given))
    return [float(found[name].fmeasure) for name in ROUGE]


def mean_rouge(rows: Sequence[list[float]]) -> dict[str, float]:
    return dict(zip(ROUGE, np.mean(rows, axis=0).tolist(), strict=True))


def bleu_counts(given: str, references: Sequence[str], tokenizer: str | None, lowercase: bool) -> list[int]:
    """Return what one sentence adds to a corpus's BLEU. With no tokenizer named, 13a is used for any script."""
    given, *references = (text if tokenizer else _space_characters(composed(text)) for text in (given, *references))
    found = _bleu_scorer(tokenizer or "13a", lowercase).sentence_score(given, references)
    return [*found.counts, *found.totals, found.sys_len, found.ref_len]


def corpus_bleu(rows: Sequence[list[int]]) -> float:
    """Return BLEU, from 0 to 100, given the `bleu_counts` of each sentence."""
    from sacrebleu import BLEU

    *ngrams, length, reference_length = np.sum(rows, axis=0).tolist()
    matched, total = ngrams[:4], ngrams[4:]
    return float(BLEU.compute_bleu(matched, total, length, reference_length, smooth_method="exp").score)


def _space_characters(text: str) -> str:
    return _UNSPACED.sub(r" \g<0> ", text)


class _AnyScript:
    """A tokenizer for rouge-score, whose own one stems the words of English and drops every other letter."""

    def __init__(self, english: Any) -> None:
        self._english = english

    def tokenize(self, text: str) -> list[str]:
        return [self._english.tokenize(word)[0] if word.isascii() else word for word in words(text)]


@functools.cache
def _rouge_scorer(rules: int) -> Any:
    from rouge_score.rouge_scorer import RougeScorer
    from rouge_score.tokenizers import DefaultTokenizer

    english = DefaultTokenizer(use_stemmer=True)
    return RougeScorer(list(ROUGE), tokenizer=_AnyScript(english) if rules > 1 else english)


@functools.cache
def _bleu_scorer(tokenizer: str, lowercase: bool) -> Any:
    from sacrebleu import BLEU

    return BLEU(tokenize=tokenizer, lowercase=lowercase, effective_order=True)
