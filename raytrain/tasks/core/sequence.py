"""What classification, multi-label classification and regression share: one answer for a text or a pair."""

import dataclasses
import functools
from abc import abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, ClassVar, Literal

import numpy as np
import torch
from pydantic import Field, PositiveInt
from scipy.special import expit, log_softmax

from raytrain.config.data import ReadOptions
from raytrain.config.section import Section
from raytrain.data.records import Column, Encoded, Example, Record, as_text
from raytrain.tasks.core import long_texts
from raytrain.tasks.core.batch import Batch, unanswered
from raytrain.tasks.core.long_texts import Pooling
from raytrain.tasks.core.task import Task

Function = Literal["softmax", "sigmoid", "none"]
_FUNCTIONS = {"softmax": lambda logits: np.exp(log_softmax(logits)), "sigmoid": expit, "none": lambda logits: logits}

_LEAST_ROWS_IN_A_PASS = 4
_PASSAGES_IN_A_REPLY = 5
_SAMPLED = "have more windows than options.max_windows, so a step reads only some of them"


class SequenceOptions(Section):
    long_texts: Literal["cut", "windows"] = "cut"
    """Whether a text is cut at `data.max_length`, or is read whole."""
    overlap: float = Field(default=0.125, ge=0, le=0.75)
    """The share of a window that the next one repeats."""
    pooling: Pooling | None = None
    """How the windows' outputs become the text's. By default the mean for a number, and a smooth maximum for labels."""
    max_windows: PositiveInt = 64
    """The most windows of one text that a training step reads. They are drawn anew each time."""


class SequenceParameters(Section):
    top_k: PositiveInt | None = None
    function_to_apply: Function | None = None


class SequenceTask(Task):
    Options: ClassVar[type[Section]] = SequenceOptions
    Parameters = SequenceParameters
    lone_reply_in_list = has_one_answer = True
    function: ClassVar[Function] = "none"
    """What makes scores of the logits."""
    head = "AutoModelForSequenceClassification"
    answer_names: ClassVar[tuple[str, ...]] = ("label",)
    answer_required: ClassVar[bool] = True
    usual_pooling: ClassVar[Pooling] = "smooth_max"

    @abstractmethod
    def parse_answer(self, cell: Any) -> Any: ...

    @abstractmethod
    def encode_answer(self, answer: Any) -> np.ndarray: ...

    def columns(self, reading: ReadOptions, labelled: bool) -> dict[str, Column]:
        columns = super().columns(reading, labelled)
        if self.reads_windows:  # a passage's offsets are into the file as it is stored
            columns["text"] = columns["text"].holding("document")
        if reading.text_pair:
            columns["pair"] = Column.named("data.text_pair", reading.text_pair)
        if labelled:
            chosen = reading.target or reading.label
            columns["answer"] = Column.named("data.label", chosen, *self.answer_names, required=self.answer_required)
        return columns

    def parse(self, cells: Mapping[str, Any], labelled: bool) -> Record:
        text = as_text(cells["text"], required=labelled)
        pair = as_text(cells["pair"], "second text", required=labelled) if "pair" in cells else None
        return Record(text, pair, self.parse_answer(cells["answer"]) if labelled else None)

    @property
    def reads_windows(self) -> bool:
        return isinstance(self.options, SequenceOptions) and self.options.long_texts == "windows"

    @property
    def pooling(self) -> Pooling:
        return self.options.pooling or self.usual_pooling

    def encode(self, records: Sequence[Record]) -> list[Encoded]:
        items = map(self._in_windows, records) if self.reads_windows else self._cut(records)
        return [item if item.record.answer is None else self._with_its_answer(item) for item in items]

    def _cut(self, records: Sequence[Record]) -> Iterator[Encoded]:
        most = self.tokenizer.max_content_length() + 1
        firsts = self.tokenizer.first_ids([record.text for record in records], most)
        seconds = iter(self.tokenizer.first_ids([record.pair for record in records if record.pair is not None], most))
        for record, first in zip(records, firsts, strict=True):
            texts, lengths = zip(*([first] if record.pair is None else [first, next(seconds)]), strict=True)
            room, pieces = self.tokenizer.max_content_length(pair=len(texts) == 2), sum(lengths)
            # The longer of two texts gets the odd piece of the room, so that one has to stay longer.
            kept = [ids[: room + (length == max(lengths))] for ids, length in zip(texts, lengths, strict=True)]
            example = self.tokenizer.add_special_tokens(*truncate(kept, room))
            yield Encoded(record, [example], pieces + self.tokenizer.max_length - room, pieces > room)

    def _in_windows(self, record: Record) -> Encoded:
        texts = [record.text] if record.pair is None else [record.text, record.pair]
        examples, pieces, truncated = long_texts.in_windows(self.tokenizer, texts, self.options.overlap)
        specials = self.tokenizer.max_length - self.tokenizer.max_content_length(pair=len(texts) == 2)
        caution = _SAMPLED if len(examples) > self.options.max_windows else None
        return Encoded(record, examples, pieces + specials, truncated, caution)

    def _with_its_answer(self, item: Encoded) -> Encoded:
        labels = {"labels": self.encode_answer(item.record.answer)}
        return dataclasses.replace(item, examples=[example | labels for example in item.examples])

    def pack(self, examples: list[Example]) -> list[Example]:
        return long_texts.by_text(examples) if self.reads_windows else examples

    def batch(
        self, examples: Sequence[Example], rng: np.random.Generator, answers: dict[str, torch.Tensor], targets: float
    ) -> Batch:
        """`answers` have a row for each text, and the inputs one for each window."""
        if self.reads_windows and "lengths" in examples[0]:
            examples = [long_texts.at_most(text, self.options.max_windows, rng) for text in examples]
            answers = answers | {"windows": long_texts.rows_by_text(examples)}
        return Batch(self.inputs(examples), answers, targets)

    def logits(self, model: Any, batch: Batch) -> torch.Tensor:
        if (rows := batch.answers.get("windows")) is None:
            return self.forward(model, batch.inputs).float()
        most_rows = max(len(rows), _LEAST_ROWS_IN_A_PASS)  # as many as the micro-batch would have if it were cut
        found = long_texts.in_passes(functools.partial(self.forward, model), batch.inputs, most_rows)
        return long_texts.pool(found.float(), rows, self.pooling)

    def loss(self, model: Any, batch: Batch) -> torch.Tensor:
        return self.row_losses(self.logits(model, batch), batch).sum()

    def forward_by_logits(self, model: Any, inputs: Mapping[str, torch.Tensor]) -> torch.Tensor:
        return self.logits(model, unanswered(inputs))

    def rows_of(self, item: Encoded, outputs: Sequence[np.ndarray]) -> np.ndarray:
        return self.pooled(outputs)[None]

    def pooled(self, outputs: Sequence[np.ndarray]) -> np.ndarray:
        """A text's logits, from those of its windows."""
        if len(outputs) == 1:
            return outputs[0]
        rows = torch.arange(len(outputs))[None]
        return long_texts.pool(torch.from_numpy(np.stack(outputs)), rows, self.pooling)[0].numpy()

    def passage(self, item: Encoded, outputs: Sequence[np.ndarray], output: int) -> dict[str, Any]:
        """The window that weighed most in one of the outputs."""
        window = long_texts.weightiest(np.stack(outputs), output, self.pooling)
        in_pair, start, end = item.examples[window]["passage"].tolist()
        text = (item.record.pair or "") if in_pair else item.record.text
        return {"start": start, "end": end, "text": text[start:end]} | ({"in": "text_pair"} if in_pair else {})

    def remarks(self, item: Encoded, outputs: Sequence[np.ndarray], output: int) -> dict[str, Any]:
        """What a prediction says besides its answer, which is this output."""
        return flag_truncation(item) | ({"passage": self.passage(item, outputs, output)} if self.reads_windows else {})

    def reply(self, item: Encoded, outputs: Sequence[np.ndarray], parameters: Any) -> Any:
        logits = self.pooled(outputs)
        scores = _FUNCTIONS[parameters.function_to_apply or self.function](logits).tolist()
        best = np.argsort(-logits, kind="stable")[: parameters.top_k].tolist()
        entries = [{"label": self.output_names[index], "score": scores[index]} for index in best]
        if self.reads_windows:
            for entry, index in zip(entries[:_PASSAGES_IN_A_REPLY], best, strict=False):
                entry["passage"] = self.passage(item, outputs, index)
        return entries


def flag_truncation(item: Encoded) -> dict[str, Any]:
    return {"truncated": True} if item.truncated else {}


def truncate(texts: list[np.ndarray], room: int) -> list[np.ndarray]:
    """Cut from the end; in a pair, from the longer text first."""
    if len(texts) == 1:
        return [texts[0][:room]]
    first, second = texts
    first = first[: max(room - len(second), (room + (len(first) > len(second))) // 2)]
    return [first, second[: room - len(first)]]
