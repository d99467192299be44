"""Literature search: a retriever finds passages in a library, and a reader finds the answer in them."""

import dataclasses
import itertools
import statistics
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Self

import numpy as np
from pydantic import Field

from raytrain.config.data import ReadOptions
from raytrain.data.records import Column, Encoded, Record, as_text
from raytrain.errors import InputError
from raytrain.inference.passage_index import Passage, PassageIndex
from raytrain.metrics.text import answer_match, answer_words
from raytrain.tasks.core.task import Scores
from raytrain.tasks.question_answering import (
    AnswerOptions,
    AnswerParameters,
    QuestionAnswering,
    Span,
    answer_at,
)


class SearchOptions(AnswerOptions):
    passages: int = Field(default=5, ge=1, le=100)
    """How many the reader reads."""


@dataclasses.dataclass(frozen=True)
class Search(QuestionAnswering):
    """The model is the reader. A window also has the number of its `passage`, and the retriever's logit for it."""

    Options = SearchOptions
    metrics = ("f1", "exact_match", "retrieved")
    scoring = f"{QuestionAnswering.scoring}; retrieved is how often a passage that was read holds one"

    library: Any = None

    @classmethod
    def architecture(cls, config: Any, options: Any, tokenizer: Any) -> Any:
        raise InputError("A search is not trained. Train its reader and its retriever, and run `raytrain index`.")

    def in_folder(self, folder: Path, config: Any) -> Self:
        return dataclasses.replace(self, library=PassageIndex(folder))

    def columns(self, reading: ReadOptions, labelled: bool) -> dict[str, Column]:
        return {role: each for role, each in super().columns(reading, labelled).items() if role != "context"}

    def parse(self, cells: Mapping[str, Any], labelled: bool) -> Record:
        answer = {"texts": [text for text, _ in self.answers_of(cells)]} if labelled else None
        return Record(as_text(cells["question"], "question", required=labelled).strip(), answer=answer)

    def encode(self, records: Sequence[Record]) -> list[Encoded]:
        nearest, encoded = self.library.nearest([record.text for record in records], self.options.passages), []
        for record, found in zip(records, nearest, strict=True):
            items = super().encode([Record(record.text, self.library[number].text) for number, _ in found])
            examples = [
                example | {"passage": np.array([number]), "logit": np.array([logit])}
                for item, (number, logit) in zip(items, found, strict=True)
                for example in item.examples
            ]
            encoded.append(Encoded(record, examples, truncated=items[0].truncated))
        return encoded

    def ranked(self, item: Encoded, outputs: Sequence[np.ndarray], parameters: AnswerParameters) -> list[Span]:
        """The reader alone decides which spans beat no answer. Among those, the retriever's logit counts too."""
        spans = super().ranked(item, outputs, parameters)
        answers = list(itertools.takewhile(lambda span: span.end, spans))
        answers.sort(key=lambda span: -span.logit - item.examples[span.window]["logit"][0])
        return answers + spans[len(answers) :]

    def worded(self, item: Encoded, span: Span) -> dict[str, Any]:
        passage = self._passage(item, span.window)
        found = answer_at(passage.text, span)
        if not found["answer"]:
            return found | {"source": None, "passage": None}
        place = {"start": passage.start + found["start"], "end": passage.start + found["end"]}
        return found | place | {"source": passage.source, "passage": passage.text}

    def judge(self, item: Encoded, outputs: Sequence[np.ndarray]) -> Any:
        right = item.record.answer["texts"]
        read = [f" {' '.join(answer_words(self._passage(item, n).text))} " for n in range(len(item.examples))]
        retrieved = not right or any(f" {' '.join(answer_words(text))} " in each for text in right for each in read)
        exact, f1 = answer_match(self.decode(item, outputs)["answer"], right, self.rules)
        return [f1, exact, int(retrieved)]

    def score(self, outcomes: Sequence[Any]) -> Scores:
        return Scores(dict(zip(self.metrics, map(statistics.fmean, zip(*outcomes, strict=True)), strict=True)))

    @property
    def exportable(self) -> bool:
        return False

    def _passage(self, item: Encoded, window: int) -> Passage:
        passage: Passage = self.library[int(item.examples[window]["passage"][0])]
        return passage
