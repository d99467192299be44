"""Literature search: a retriever finds passages in an index, and a reader finds the answer in them."""

import dataclasses
import itertools
import math
import statistics
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np

from raytrain.config.data import ReadOptions
from raytrain.data.cells import parse_cell
from raytrain.data.records import Column, Encoded, Record, as_text
from raytrain.metrics.text import answer_match, answer_words
from raytrain.tasks.core.library import FOLDER, Hit, Library, Passage, RankingOptions
from raytrain.tasks.core.parts import AssembledTask, Part
from raytrain.tasks.core.task import Scores, TaskProperties
from raytrain.tasks.passage_search import FILTER
from raytrain.tasks.question_answering import (
    AnswerOptions,
    AnswerParameters,
    Candidate,
    QuestionAnswering,
    answer_at,
)

_NOTHING = -1
"""This is read, as an empty passage, if no passage has a query's keywords or passes its filter."""


class SearchOptions(AnswerOptions, RankingOptions):
    """The options of the reader, and how the passages that it reads are found."""


class SearchOutcome(NamedTuple):
    """The outcome of one question. It is stored as a list."""

    f1: float
    exact_match: int
    retrieved: int


@dataclasses.dataclass(frozen=True)
class Search(QuestionAnswering, AssembledTask):
    """Answers a question from the passages that are nearest to it. The task's model is the reader.

    A window also has the number of its `passage`, and the search's `logit` for it. A record's `extra` is its filter.
    """

    Options = SearchOptions
    options: SearchOptions
    metrics = ("f1", "exact_match", "retrieved")
    properties = TaskProperties(
        scoring=f"{QuestionAnswering.properties.scoring}; retrieved is how often a passage that was read holds one",
        exportable=False,
    )
    how_to_assemble = "A search is not trained. Train its reader and its retriever, and run `raytrain index`."

    library: Library | None = None
    retriever: Part | None = None

    def with_parts(self, folder: Path, open_part: Callable[[Path], Part]) -> Self:
        library = Library(folder, open_part)
        library.check(self.options)
        return dataclasses.replace(self, library=library, retriever=open_part(folder / FOLDER))

    def columns(self, reading: ReadOptions, labelled: bool) -> dict[str, Column]:
        columns = {role: each for role, each in super().columns(reading, labelled).items() if role != "context"}
        return columns | {"filter": FILTER}

    def parse(self, cells: Mapping[str, Any], labelled: bool) -> Record:
        assert self.library
        answer = {"texts": [text for text, _ in self.answers_of(cells)]} if labelled else None
        only = self.library.wanted_values(parse_cell(cells.get("filter")) or {})
        return Record(as_text(cells["question"], "question", required=labelled).strip(), answer=answer, extra=only)

    def encode(self, records: Sequence[Record]) -> list[Encoded]:
        assert self.library and self.retriever
        vectors = self.retriever.first_outputs([Record(record.text) for record in records])
        encoded = []
        for record, vector in zip(records, vectors, strict=True):
            hits = self.library.search(record.text, vector, self.options, self.options.passages, record.extra)
            found = [(hit.number, self._logit(hit, rank)) for rank, hit in enumerate(hits, 1)] or [(_NOTHING, 0.0)]
            items = super().encode([Record(record.text, self._passage(number).text) for number, _ in found])
            examples = [
                example | {"passage": np.array([number]), "logit": np.array([logit])}
                for item, (number, logit) in zip(items, found, strict=True)
                for example in item.examples
            ]
            encoded.append(Encoded(record, examples, truncated=items[0].truncated))
        return encoded

    def _logit(self, hit: Hit, rank: int) -> float:
        """BM25's scores and fused ranks are no logits, so there a passage's odds fall in proportion to its rank."""
        assert self.library and self.retriever
        if self.library.reranker and self.options.rerank >= self.options.passages:
            return hit.score
        if self.options.ranking == "dense" and not (self.library.reranker and self.options.rerank):
            return float(hit.score / self.retriever.task.options.temperature)
        return -math.log(rank)

    def ranked(self, item: Encoded, outputs: Sequence[np.ndarray], parameters: AnswerParameters) -> list[Candidate]:
        """The reader alone decides which spans beat no answer. Among those, the search's logit counts too."""
        spans = super().ranked(item, outputs, parameters)
        answers = list(itertools.takewhile(lambda span: span.end, spans))
        answers.sort(key=lambda span: -span.logit - item.examples[span.window]["logit"][0])
        return answers + spans[len(answers) :]

    def describe(self, item: Encoded, span: Candidate) -> dict[str, Any]:
        assert self.library
        number = int(item.examples[span.window]["passage"][0])
        passage = self._passage(number)
        found = answer_at(passage.text, span)
        if not found["answer"]:
            return found | {"source": None, "passage": None}
        place = {"start": passage.start + found["start"], "end": passage.start + found["end"]}
        return found | place | {"source": passage.source, "passage": passage.text} | self.library.columns_of(number)

    def judge(self, item: Encoded, outputs: Sequence[np.ndarray]) -> Any:
        right = item.record.answer["texts"]
        texts = (self._passage(int(example["passage"][0])).text for example in item.examples)
        read = [f" {' '.join(answer_words(text))} " for text in texts]
        retrieved = not right or any(f" {' '.join(answer_words(text))} " in each for text in right for each in read)
        exact, f1 = answer_match(self.decode(item, outputs)["answer"], right, self.data_rules)
        return list(SearchOutcome(f1, exact, int(retrieved)))

    def score(self, outcomes: Sequence[Any]) -> Scores:
        means = map(statistics.fmean, zip(*outcomes, strict=True))
        return Scores(dict(zip(SearchOutcome._fields, means, strict=True)))

    def _passage(self, number: int) -> Passage:
        assert self.library
        return Passage("", 0, "") if number == _NOTHING else self.library[number]
