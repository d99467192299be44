"""Scoring generated texts against their references."""

from collections.abc import Sequence
from typing import NotRequired, TypedDict

import numpy as np

from raytrain.metrics import text as text_metrics
from raytrain.tasks.core.generation_options import GenerationOptions
from raytrain.tasks.core.task import Scores


class GenerationOutcome(TypedDict):
    """The outcome of one record. It is stored as an object."""

    loss: list[float]
    exact: int
    rouge: NotRequired[list[float]]
    bleu: NotRequired[list[int]]


def outcome_of(
    text: str,
    references: list[str],
    loss: tuple[float, int],
    metrics: Sequence[str],
    options: GenerationOptions,
    data_rules: int,
) -> GenerationOutcome:
    """Return what the `metrics` need to know of one generated text."""
    given = text.strip()
    same = given in map(str.strip, references)
    if data_rules > 1:
        same = text_metrics.composed(given) in (text_metrics.composed(each.strip()) for each in references)
    outcome: GenerationOutcome = {"loss": list(loss), "exact": int(same)}
    if "rouge1" in metrics:
        outcome["rouge"] = text_metrics.rouge(given, references, data_rules)
    if "bleu" in metrics:
        tokenizer = options.bleu_tokenizer or ("13a" if data_rules == 1 else None)
        outcome["bleu"] = text_metrics.bleu_counts(given, references, tokenizer, options.bleu_lowercase)
    return outcome


def scores_of(outcomes: Sequence[GenerationOutcome], metrics: Sequence[str]) -> Scores:
    total, tokens = np.array([outcome["loss"] for outcome in outcomes], dtype=float).sum(axis=0).tolist()
    found = {"loss": total / tokens, "exact_match": sum(outcome["exact"] for outcome in outcomes) / len(outcomes)}
    if "rouge" in outcomes[0]:
        found |= text_metrics.mean_rouge([outcome["rouge"] for outcome in outcomes])
    if "bleu" in outcomes[0]:
        found["bleu"] = text_metrics.corpus_bleu([outcome["bleu"] for outcome in outcomes])
    return Scores({name: found[name] for name in metrics})
