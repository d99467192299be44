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
from raytrain.tasks.core.capabilities import CustomReplies, PacksExamples
from raytrain.tasks.core.distillation import DistillableTask
from raytrain.tasks.core.long_texts import Pooling
from raytrain.tasks.core.overrides import PredictsThroughLogits
from raytrain.tasks.core.task import TaskProperties

Function = Literal["softmax", "sigmoid", "none"]
_FUNCTIONS = {"softmax": lambda logits: np.exp(log_softmax(logits)), "sigmoid": expit, "none": lambda logits: logits}

_MIN_ROWS_IN_A_PASS = 4
_PASSAGES_IN_A_REPLY = 5
_SAMPLED = "have more windows than options.max_windows, so a step reads only some of them"


class SequenceOptions(Section):
    """How a text that is longer than the model reads is handled."""

    long_texts: Literal["cut", "windows"] = "cut"
    """Whether a text is cut at `data.max_length`, or is read whole."""
    overlap: float = Field(default=0.125, ge=0, le=0.75)
    """The share of a window that the next one repeats."""
    pooling: Pooling | None = None
    """How the windows' outputs become the text's. By default the mean for a number, and a smooth maximum for labels."""
    max_windows: PositiveInt = 64
    """The most windows of one text that a training step reads. They are drawn anew each time."""


class SequenceParameters(Section):
    """What an HTTP request may set, under the names of transformers' pipeline."""

    top_k: PositiveInt | None = None
    function_to_apply: Function | None = None


class SequenceTask(PacksExamples, CustomReplies, DistillableTask, PredictsThroughLogits):
    """A task that gives one answer for a text or a pair, which is cut to fit or read in windows."""

    Options: ClassVar[type[Section]] = SequenceOptions
    options: SequenceOptions
    Parameters = SequenceParameters
    lone_reply_in_list = True
    properties = TaskProperties(summarizes_sequence=True)
    function: ClassVar[Function] = "none"
    """The function that turns logits into scores."""
    head = "AutoModelForSequenceClassification"
    answer_names: ClassVar[tuple[str, ...]] = ("label",)
    answer_required: ClassVar[bool] = True
    default_pooling: ClassVar[Pooling] = "smooth_max"

    @abstractmethod
    def parse_answer(self, cell: Any) -> Any:
        """Return the answer in a cell, or raise `BadRow`."""

    @abstractmethod
    def encode_answer(self, answer: Any) -> np.ndarray:
        """Return an answer as the `labels` of an example."""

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
        # A user's subclass may have options of another class.
        return isinstance(self.options, SequenceOptions) and self.options.long_texts == "windows"

    @property
    def pooling(self) -> Pooling:
        return self.options.pooling or self.default_pooling

    def encode(self, records: Sequence[Record]) -> list[Encoded]:
        items = map(self._in_windows, records) if self.reads_windows else self._cut(records)
        return [item if item.record.answer is None else self._with_its_answer(item) for item in items]

    def _cut(self, records: Sequence[Record]) -> Iterator[Encoded]:
        most = self.tokenizer.max_content_length() + 1
        firsts = self.tokenizer.encode_truncated([record.text for record in records], most)
        seconds = iter(
            self.tokenizer.encode_truncated([record.pair for record in records if record.pair is not None], most)
        )
        for record, first in zip(records, firsts, strict=True):
            texts, lengths = zip(*([first] if record.pair is None else [first, next(seconds)]), strict=True)
            room = self.tokenizer.max_content_length(pair=len(texts) == 2)
            tokens = sum(lengths)
            # The longer of two texts gets the odd token of the room, so that one has to stay longer.
            limits = [room + 1 if length == max(lengths) else room for length in lengths]
            kept = [ids[:limit] for ids, limit in zip(texts, limits, strict=True)]
            example = self.tokenizer.add_special_tokens(*truncate(kept, room))
            yield Encoded(record, [example], tokens + self.tokenizer.max_length - room, tokens > room)

    def _in_windows(self, record: Record) -> Encoded:
        texts = [record.text] if record.pair is None else [record.text, record.pair]
        examples, tokens, truncated = long_texts.in_windows(self.tokenizer, texts, self.options.overlap)
        specials = self.tokenizer.max_length - self.tokenizer.max_content_length(pair=len(texts) == 2)
        warning = _SAMPLED if len(examples) > self.options.max_windows else None
        return Encoded(record, examples, tokens + specials, truncated, warning)

    def _with_its_answer(self, item: Encoded) -> Encoded:
        labels = {"labels": self.encode_answer(item.record.answer)}
        return dataclasses.replace(item, examples=[example | labels for example in item.examples])

    def pack(self, examples: list[Example]) -> list[Example]:
        return long_texts.by_text(examples) if self.reads_windows else examples

    def batch(
        self, examples: Sequence[Example], rng: np.random.Generator, answers: dict[str, torch.Tensor], targets: float
    ) -> Batch:
        """Make a batch whose `answers` have a row for each text, and whose inputs have one for each window."""
        if self.reads_windows and "lengths" in examples[0]:
            examples = [long_texts.sample_windows(text, self.options.max_windows, rng) for text in examples]
            answers = answers | {"windows": long_texts.rows_by_text(examples)}
        return Batch(self.inputs(examples), answers, targets)

    def logits(self, model: Any, batch: Batch) -> torch.Tensor:
        rows = batch.answers.get("windows")
        if rows is None:
            return self.forward(model, batch.inputs).float()
        most_rows = max(len(rows), _MIN_ROWS_IN_A_PASS)  # as many as the micro-batch would have if it were cut
        found = long_texts.in_passes(functools.partial(self.forward, model), batch.inputs, most_rows)
        return long_texts.pool(found.float(), rows, self.pooling)

    def loss(self, model: Any, batch: Batch) -> torch.Tensor:
        return self.row_losses(self.logits(model, batch), batch).sum()

    def forward_by_logits(self, model: Any, inputs: Mapping[str, torch.Tensor]) -> torch.Tensor:
        return self.logits(model, unanswered(inputs))

    def rows_of(self, item: Encoded, outputs: Sequence[np.ndarray]) -> np.ndarray:
        return self.pooled(outputs)[None]

    def pooled(self, outputs: Sequence[np.ndarray]) -> np.ndarray:
        """Return a text's logits, given those of its windows."""
        if len(outputs) == 1:
            return outputs[0]
        rows = torch.arange(len(outputs))[None]
        return long_texts.pool(torch.from_numpy(np.stack(outputs)), rows, self.pooling)[0].numpy()

    def passage(self, item: Encoded, outputs: Sequence[np.ndarray], output: int) -> dict[str, Any]:
        """Describe the window that weighed most in one of the outputs."""
        window = long_texts.deciding_window(np.stack(outputs), output, self.pooling)
        in_pair, start, end = item.examples[window]["passage"].tolist()
        if in_pair:
            return {"start": start, "end": end, "text": (item.record.pair or "")[start:end], "in": "text_pair"}
        return {"start": start, "end": end, "text": item.record.text[start:end]}

    def extra_fields(self, item: Encoded, outputs: Sequence[np.ndarray], output: int) -> dict[str, Any]:
        """Return what a prediction says besides its answer, which is this output."""
        fields = flag_truncation(item)
        if self.reads_windows:
            fields["passage"] = self.passage(item, outputs, output)
        return fields

    def reply(self, item: Encoded, outputs: Sequence[np.ndarray], parameters: SequenceParameters) -> Any:
        logits = self.pooled(outputs)
        scores = _FUNCTIONS[parameters.function_to_apply or self.function](logits).tolist()
        best = np.argsort(-logits, kind="stable")[: parameters.top_k].tolist()
        entries = [{"label": self.output_names[index], "score": scores[index]} for index in best]
        if self.reads_windows:
            for entry, index in zip(entries[:_PASSAGES_IN_A_REPLY], best, strict=False):
                entry["passage"] = self.passage(item, outputs, index)
        return entries


def flag_truncation(item: Encoded) -> dict[str, Any]:
    """Return the field that marks a prediction whose text was cut."""
    return {"truncated": True} if item.truncated else {}


def truncate(texts: list[np.ndarray], room: int) -> list[np.ndarray]:
    """Cut a text or a pair to `room` tokens from the end. In a pair, the longer text is cut first."""
    if len(texts) == 1:
        return [texts[0][:room]]
    first, second = texts
    half = (room + 1) // 2 if len(first) > len(second) else room // 2
    first = first[: max(room - len(second), half)]
    return [first, second[: room - len(first)]]
