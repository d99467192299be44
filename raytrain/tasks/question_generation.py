"""Writing the question that a marked span of a passage answers. It learns from the data of question answering."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from raytrain.config.data import ReadOptions
from raytrain.data.records import BadRow, Column, Record, as_text
from raytrain.data.sentences import sentence_spans
from raytrain.tasks.core.capabilities import SampleRecord
from raytrain.tasks.core.templates import Template
from raytrain.tasks.question_answering import AnswerOptions, QuestionAnswering
from raytrain.tasks.seq2seq import Seq2SeqOptions, SequenceToSequence

_CHARACTERS_AROUND = 250


class QuestionOptions(Seq2SeqOptions):
    """The options of generation. In the template, `{text}` is the answer and `{text_pair}` the passage around it."""

    template: Template = 'Write a question whose answer is "{text}". Passage: {text_pair}'


class QuestionGeneration(SequenceToSequence, SampleRecord):
    """Writes a question. A record's `text` is the answer, and its `pair` is the passage with that answer marked."""

    Options = QuestionOptions
    options: QuestionOptions
    writes_prose = True

    @property
    def _reader(self) -> QuestionAnswering:
        return QuestionAnswering(self.tokenizer, AnswerOptions(), data_rules=self.data_rules)

    def default_format(self, suffix: str) -> str | None:
        return self._reader.default_format(suffix)

    def columns(self, reading: ReadOptions, labelled: bool) -> dict[str, Column]:
        columns = {
            "text": Column.named("data.text", reading.text, "answers", "answer"),
            "context": Column.named("data.text_pair", reading.text_pair, "context", "passage").holding("text"),
            "start": Column("data.text", ("answer_start",), required=False),
        }
        if labelled:
            columns["answer"] = Column.named("data.target", reading.target or reading.label, "question")
        return columns

    def parse(self, cells: Mapping[str, Any], labelled: bool) -> Record:
        located = self._reader.parse({**cells, "question": "?", "answer": cells["text"]}, labelled=True)
        if located.answer["span"] is None:
            raise BadRow("there is no answer to write a question for")
        record = asking_for(located.pair or "", *located.answer["span"])
        question = [as_text(cells["answer"], "question").strip()] if labelled else None
        return dataclasses.replace(record, answer=question, mended=located.mended)

    def sample(self, reading: ReadOptions) -> Record:
        return asking_for("a b", 0, 1)


def asking_for(context: str, start: int, end: int) -> Record:
    """Return the record for a span of a context. It has the answer's sentence, and the one before if that is near."""
    first = max(start - _CHARACTERS_AROUND, 0)
    near = context[first : end + _CHARACTERS_AROUND]
    sentences = [(first + begins, first + ends) for begins, ends in sentence_spans(near)]
    starts = [begins for begins, _ in sentences if begins <= start]
    is_cut = first > 0 and len(starts) == 2
    left = starts[-1] if is_cut else min(starts[-2:], default=start)
    right = min((ends for _, ends in sentences if ends >= end), default=end)
    return Record(context[start:end], f"{context[left:start]}[ {context[start:end]} ]{context[end:right]}")
