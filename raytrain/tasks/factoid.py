"""Factoid questions as BioASQ scores them: up to five answers in order, any of whose synonyms is right."""

import re
import statistics
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from raytrain.data.records import BadRow, Encoded, Example, Record
from raytrain.tasks.core.task import Scores, TaskProperties
from raytrain.tasks.question_answering import AnswerOptions, AnswerParameters, QuestionAnswering

_ANSWERS = 5


class Factoid(QuestionAnswering):
    """A question whose answer is not in its context cannot be learnt from, but it is scored, as a miss."""

    options: AnswerOptions
    metrics = ("mrr", "strict_accuracy", "lenient_accuracy")
    properties = TaskProperties(scoring="BioASQ's, on five answers, which must equal a right one but for letter case")

    def settled_options(self) -> dict[str, Any]:
        return {}

    def default_format(self, suffix: str) -> str | None:
        return "bioasq" if suffix == ".json" else super().default_format(suffix)

    def parse(self, cells: Mapping[str, Any], labelled: bool) -> Record:
        record = super().parse(cells, labelled=False)
        if not labelled:
            return record
        context = record.pair or ""
        texts = [text for text, _ in self.answers_of(cells, context)]
        if not texts:
            raise BadRow("a factoid question needs an answer")
        places = (re.search(rf"(?<!\w){re.escape(text)}(?!\w)", context, re.IGNORECASE) for text in texts)
        span = next((list(match.span()) for match in places if match), None)
        mended = None if span else "no answer is in the context, so the question is scored but not trained on"
        return Record(record.text, context, {"texts": texts, "span": span}, mended=mended)

    def pack(self, examples: list[Example]) -> list[Example]:
        """Other windows often hold the answer too, so only those with its first occurrence are trained on."""
        return [example for example in examples if example["labels"].any()]

    def decode(self, item: Encoded, outputs: Sequence[np.ndarray]) -> dict[str, Any]:
        distinct: dict[str, str] = {}
        for span in self.ranked(item, outputs, AnswerParameters(top_k=4 * _ANSWERS)):
            text = self.describe(item, span)["answer"]
            distinct.setdefault(_compared(text), text)
        return super().decode(item, outputs) | {"answers": list(distinct.values())[:_ANSWERS]}

    def reply(self, item: Encoded, outputs: Sequence[np.ndarray], parameters: AnswerParameters) -> Any:
        return super().reply(item, outputs, parameters) if parameters.model_fields_set else self.decode(item, outputs)

    def judge(self, item: Encoded, outputs: Sequence[np.ndarray]) -> Any:
        """Return the rank of the first right answer, or 0."""
        right = set(map(_compared, item.record.answer["texts"]))
        answers = self.decode(item, outputs)["answers"]
        return [next((rank for rank, text in enumerate(answers, 1) if _compared(text) in right), 0)]

    def score(self, outcomes: Sequence[Any]) -> Scores:
        rows = [(1 / rank if rank else 0, rank == 1, rank > 0) for (rank,) in outcomes]
        return Scores(dict(zip(self.metrics, map(statistics.fmean, zip(*rows, strict=True)), strict=True)))


def _compared(text: str) -> str:
    return " ".join(text.casefold().split())
