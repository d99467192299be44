"""How close a text is to its references: SQuAD's measures, ROUGE from rouge-score, and BLEU from sacreBLEU."""

import functools
import re
import string
from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np

from raytrain.data.sentences import sentence_spans

ROUGE = ("rouge1", "rouge2", "rougeL", "rougeLsum")
ROUGE_SCORING = "ROUGE F1 by rouge-score, stemmed, against the closest reference"

_NO_PUNCTUATION = str.maketrans("", "", string.punctuation)


def answer_words(text: str) -> list[str]:
    return re.sub(r"\b(a|an|the)\b", " ", text.lower().translate(_NO_PUNCTUATION)).split()


def answer_match(given: str, right: Sequence[str]) -> tuple[int, float]:
    """Exact match and F1. With no right answer, only an empty one scores."""
    words, golds = answer_words(given), [gold for gold in map(answer_words, right) if gold] or [[]]
    shared = [(Counter(words) & Counter(gold)).total() for gold in golds]
    f1 = [2 * n / (len(words) + len(gold)) if words or gold else 1.0 for n, gold in zip(shared, golds, strict=True)]
    return int(words in golds), max(f1)


def rouge(given: str, references: Sequence[str]) -> list[float]:
    """In the order of `ROUGE`."""

    def by_line(text: str) -> str:
        return "\n".join(text[start:end] for start, end in sentence_spans(text))

    found = _rouge_scorer().score_multi([by_line(text) for text in references], by_line(given))
    return [float(found[name].fmeasure) for name in ROUGE]


def mean_rouge(rows: Sequence[list[float]]) -> dict[str, float]:
    return dict(zip(ROUGE, np.mean(rows, axis=0).tolist(), strict=True))


def bleu_counts(given: str, references: Sequence[str], tokenizer: str, lowercase: bool) -> list[int]:
    """What one sentence adds to a corpus's BLEU."""
    found = _bleu_scorer(tokenizer, lowercase).sentence_score(given, list(references))
    return [*found.counts, *found.totals, found.sys_len, found.ref_len]


def corpus_bleu(rows: Sequence[list[int]]) -> float:
    from sacrebleu import BLEU

    sums = np.sum(rows, axis=0).tolist()
    return float(BLEU.compute_bleu(sums[:4], sums[4:8], sums[8], sums[9], smooth_method="exp").score)


@functools.cache
def _rouge_scorer() -> Any:
    from rouge_score.rouge_scorer import RougeScorer
    from rouge_score.tokenizers import DefaultTokenizer

    return RougeScorer(list(ROUGE), tokenizer=DefaultTokenizer(use_stemmer=True))


@functools.cache
def _bleu_scorer(tokenizer: str, lowercase: bool) -> Any:
    from sacrebleu import BLEU

    return BLEU(tokenize=tokenizer, lowercase=lowercase, effective_order=True)
