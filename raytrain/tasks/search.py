"""Literature search: a retriever finds passages in an index, and a reader finds the answer in them."""

import dataclasses
import itertools
import statistics
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, Self

import numpy as np
from pydantic import Field

from raytrain.config.data import ReadOptions
from raytrain.data.records import Column, Encoded, Record, as_text
from raytrain.errors import InputError
from raytrain.metrics.text import answer_match, answer_words
from raytrain.tasks.core.capabilities import CustomArchitecture
from raytrain.tasks.core.passage_index import Passage, PassageIndex
from raytrain.tasks.core.task import Scores, TaskProperties
from raytrain.tasks.question_answering import (
    AnswerOptions,
    AnswerParameters,
    Candidate,
    QuestionAnswering,
    answer_at,
)


class SearchOptions(AnswerOptions):
    """The options of the reader, and how much it is given to read."""

    passages: int = Field(default=5, ge=1, le=100)
    """How many passages the reader reads."""


@dataclasses.dataclass(frozen=True)
class Retriever:
    """The first half of a search. `SavedModel.open` loads it from the search's folder."""

    index: PassageIndex
    embed: Callable[[Sequence[str]], np.ndarray]
    temperature: float


class SearchOutcome(NamedTuple):
    """The outcome of one question. It is stored as a list."""

    f1: float
    exact_match: int
    retrieved: int


@dataclasses.dataclass(frozen=True)
class Search(QuestionAnswering, CustomArchitecture):
    """Answers a question from the passages that are nearest to it. The task's model is the reader.

    A window also has the number of its `passage`, and the retriever's `logit` for it.
    """

    Options = SearchOptions
    options: SearchOptions
    metrics = ("f1", "exact_match", "retrieved")
    properties = TaskProperties(
        scoring=f"{QuestionAnswering.properties.scoring}; retrieved is how often a passage that was read holds one",
        exportable=False,
    )

    retriever: Retriever | None = None

    @classmethod
    def architecture(cls, config: Any, options: SearchOptions, tokenizer: Any) -> Any:
        raise InputError("A search is not trained. Train its reader and its retriever, and run `raytrain index`.")

    def with_retriever(self, retriever: Retriever) -> Self:
        return dataclasses.replace(self, retriever=retriever)

    def columns(self, reading: ReadOptions, labelled: bool) -> dict[str, Column]:
        return {role: each for role, each in super().columns(reading, labelled).items() if role != "context"}

    def parse(self, cells: Mapping[str, Any], labelled: bool) -> Record:
        answer = {"texts": [text for text, _ in self.answers_of(cells)]} if labelled else None
        return Record(as_text(cells["question"], "question", required=labelled).strip(), answer=answer)

    def encode(self, records: Sequence[Record]) -> list[Encoded]:
        assert self.retriever
        index = self.retriever.index
        vectors = self.retriever.embed([record.text for record in records])
        encoded = []
        for record, vector in zip(records, vectors, strict=True):
            found = index.nearest(vector, self.options.passages, self.retriever.temperature)
            items = super().encode([Record(record.text, index[number].text) for number, _ in found])
            examples = [
                example | {"passage": np.array([number]), "logit": np.array([logit])}
                for item, (number, logit) in zip(items, found, strict=True)
                for example in item.examples
            ]
            encoded.append(Encoded(record, examples, truncated=items[0].truncated))
        return encoded

    def ranked(self, item: Encoded, outputs: Sequence[np.ndarray], parameters: AnswerParameters) -> list[Candidate]:
        """The reader alone decides which spans beat no answer. Among those, the retriever's logit counts too."""
        spans = super().ranked(item, outputs, parameters)
        answers = list(itertools.takewhile(lambda span: span.end, spans))
        answers.sort(key=lambda span: -span.logit - item.examples[span.window]["logit"][0])
        return answers + spans[len(answers) :]

    def describe(self, item: Encoded, span: Candidate) -> dict[str, Any]:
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
        exact, f1 = answer_match(self.decode(item, outputs)["answer"], right, self.data_rules)
        return list(SearchOutcome(f1, exact, int(retrieved)))

    def score(self, outcomes: Sequence[Any]) -> Scores:
        means = map(statistics.fmean, zip(*outcomes, strict=True))
        return Scores(dict(zip(SearchOutcome._fields, means, strict=True)))

    def _passage(self, item: Encoded, window: int) -> Passage:
        assert self.retriever
        return self.retriever.index[int(item.examples[window]["passage"][0])]
