"""Writing pairs for passages, and keeping those that a reader answers again (Alberti et al., 2019)."""

import random
from collections.abc import Sequence
from typing import Literal, NamedTuple

from raytrain.data.records import Record
from raytrain.data.samplers import derive_seed
from raytrain.inference.batching import predictions_for
from raytrain.inference.saved_model import SavedModel
from raytrain.metrics.text import answer_match
from raytrain.questions.passages import QUESTION_MARKS, Passage, Span
from raytrain.tasks.question_generation import asking_for

_ANY_QUESTION = "What?"
_SHORTEST_QUESTION = 8

Verdict = Literal["kept", "doubtful", "dropped"]


class Pair(NamedTuple):
    """A question, and the characters of a passage that answer it."""

    passage: int
    """The passage's place among those that were given together."""
    question: str
    start: int
    end: int
    origin: Literal["title", "writer"]
    verdict: Verdict = "dropped"


class PairWriter:
    """A function from some passages to their pairs. Those depend on nothing else, so any worker can be given them."""

    def __init__(
        self, writer: SavedModel | None, reader: SavedModel, per_passage: int, min_f1: float, seed: int
    ) -> None:
        self._writer = (writer.task, writer.module()) if writer else None
        self._reader = reader.task, reader.module()
        self._per_passage = per_passage
        self._min_f1 = min_f1
        self._seed = seed

    def __call__(self, passages: Sequence[Passage]) -> list[Pair]:
        pairs = [Pair(n, each.title[0], *each.title[1], "title") for n, each in enumerate(passages) if each.title]
        pairs += self._written(passages)
        found = self._read([Record(pair.question, passages[pair.passage].text) for pair in pairs])
        asked = set()
        judged = []
        for pair, span in zip(pairs, found, strict=True):
            is_new = (pair.passage, pair.question) not in asked
            verdict = self._verdict(pair, passages[pair.passage].text, span) if is_new else "dropped"
            if verdict == "kept":
                asked.add((pair.passage, pair.question))
            judged.append(pair._replace(verdict=verdict))
        return judged

    def _written(self, passages: Sequence[Passage]) -> list[Pair]:
        """Mark an answer in each of a few sentences, and have the writer ask for it.

        The answer is what the reader points at when it is asked nothing in particular, so no parser is needed.
        """
        if self._writer is None:
            return []
        chosen = [(number, span) for number, passage in enumerate(passages) for span in self._sentences_of(passage)]
        spans = self._read([Record(_ANY_QUESTION, passages[number].text[start:end]) for number, (start, end) in chosen])
        answers = [
            (number, sentence[0] + start, sentence[0] + end)
            for (number, sentence), (start, end) in zip(chosen, spans, strict=True)
            if start < end
        ]
        records = [asking_for(passages[number].text, start, end) for number, start, end in answers]
        written = predictions_for(*self._writer, records) if records else []
        return [
            Pair(number, " ".join(prediction["output"].split()), start, end, "writer")
            for (number, start, end), prediction in zip(answers, written, strict=True)
        ]

    def _sentences_of(self, passage: Passage) -> list[Span]:
        count = min(self._per_passage, len(passage.sentences))
        return sorted(random.Random(derive_seed(self._seed, passage.text)).sample(passage.sentences, count))

    def _read(self, records: list[Record]) -> list[Span]:
        return [(each["start"], each["end"]) for each in predictions_for(*self._reader, records)] if records else []

    def _verdict(self, pair: Pair, context: str, found: Span) -> Verdict:
        """A title's answer is a whole sentence, so the reader need only point into that."""
        if pair.origin == "title":
            return "kept" if found[0] < pair.end and pair.start < found[1] else "doubtful"
        answer = context[pair.start : pair.end]
        if len(pair.question) < _SHORTEST_QUESTION or answer.casefold() in pair.question.casefold():
            return "dropped"
        _, f1 = answer_match(context[slice(*found)], [answer])
        if f1 >= self._min_f1 and pair.question.endswith(QUESTION_MARKS):  # or the writer may have run out of room
            return "kept"
        return "doubtful" if f1 else "dropped"
