"""What classification, multi-label classification and regression share: one answer for a text or a pair."""

from abc import abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, Literal

import numpy as np
import torch
from pydantic import PositiveInt
from scipy.special import expit, log_softmax

from raytrain.config.data import Reading
from raytrain.config.section import Section
from raytrain.data.records import Column, Encoded, Record, as_text
from raytrain.tasks.base import Task
from raytrain.tasks.batch import Batch

Function = Literal["softmax", "sigmoid", "none"]
_FUNCTIONS = {"softmax": lambda logits: np.exp(log_softmax(logits)), "sigmoid": expit, "none": lambda logits: logits}


class SequenceParameters(Section):
    top_k: PositiveInt | None = None
    function_to_apply: Function | None = None


class SequenceTask(Task):
    Parameters = SequenceParameters
    lone_reply_in_list = has_one_answer = True
    function: ClassVar[Function] = "none"
    """What makes scores of the logits."""
    head = "AutoModelForSequenceClassification"
    answer_names: ClassVar[tuple[str, ...]] = ("label",)
    answer_required: ClassVar[bool] = True

    @abstractmethod
    def parse_answer(self, cell: Any) -> Any: ...

    @abstractmethod
    def encode_answer(self, answer: Any) -> np.ndarray: ...

    def columns(self, reading: Reading, labelled: bool) -> dict[str, Column]:
        columns = super().columns(reading, labelled)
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

    def encode(self, records: Sequence[Record]) -> list[Encoded]:
        firsts = self.tokenizer.ids([record.text for record in records])
        seconds = iter(self.tokenizer.ids([record.pair for record in records if record.pair is not None]))
        encoded = []
        for record, first in zip(records, firsts, strict=True):
            texts = [first] if record.pair is None else [first, next(seconds)]
            room = self.tokenizer.room(pair=len(texts) == 2)
            example = self.tokenizer.frame(*truncate(texts, room))
            if record.answer is not None:
                example["labels"] = self.encode_answer(record.answer)
            pieces = sum(map(len, texts))
            encoded.append(Encoded(record, [example], pieces + self.tokenizer.max_length - room, pieces > room))
        return encoded

    def reply(self, item: Encoded, outputs: Sequence[np.ndarray], parameters: Any) -> Any:
        scores, names = (
            _FUNCTIONS[parameters.function_to_apply or self.function](outputs[0]).tolist(),
            self.output_names,
        )
        best = np.argsort(-outputs[0], kind="stable")[: parameters.top_k].tolist()
        return [{"label": names[index], "score": scores[index]} for index in best]

    def logits(self, model: Any, batch: Batch) -> torch.Tensor:
        logits: torch.Tensor = model(**batch.inputs).logits.float()
        return logits

    def loss(self, model: Any, batch: Batch) -> torch.Tensor:
        return self.row_losses(self.logits(model, batch), batch).sum()


def flag_truncation(item: Encoded) -> dict[str, Any]:
    return {"truncated": True} if item.truncated else {}


def truncate(texts: list[np.ndarray], room: int) -> list[np.ndarray]:
    """Cut from the end; in a pair, from the longer text first."""
    if len(texts) == 1:
        return [texts[0][:room]]
    first, second = texts
    first = first[: max(room - len(second), (room + (len(first) > len(second))) // 2)]
    return [first, second[: room - len(first)]]
