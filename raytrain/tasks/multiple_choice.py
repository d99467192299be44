"""Which of several choices goes with a text. The model reads each choice as a pair with the text."""

import statistics
import string
from collections.abc import Mapping, Sequence
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from scipy.special import log_softmax
from torch.nn.functional import cross_entropy

from raytrain.config.data import ReadOptions
from raytrain.config.section import Section
from raytrain.data.cells import parse_cell
from raytrain.data.labels import plain_number
from raytrain.data.records import BadRow, Column, Encoded, Example, Record, as_text
from raytrain.tasks.core.batch import Batch, bundle, pad, unanswered
from raytrain.tasks.core.capabilities import SampleRecord
from raytrain.tasks.core.class_labels import holding
from raytrain.tasks.core.overrides import PredictsThroughLogits
from raytrain.tasks.core.sequence import flag_truncation, truncate
from raytrain.tasks.core.task import MASKED_LOGIT, Scores, TaskProperties

MAX_CHOICES = 26


class ChoiceOptions(Section):
    """How a label names its choice."""

    count_from: Literal[0, 1] = 0
    """The number of the first choice."""
    label_is: Literal["place", "text"] | None = None
    """This is needed only where a label could be either, as among choices that are numbers."""


class ChoiceOutcome(NamedTuple):
    """The outcome of one question. It is stored as a list."""

    correct: int
    loss: float


class MultipleChoice(SampleRecord, PredictsThroughLogits):
    """Picks one choice. A record's `extra` is its choices, and its `answer` the right one's position."""

    Options = ChoiceOptions
    options: ChoiceOptions
    head = "AutoModelForMultipleChoice"
    properties = TaskProperties(summarizes_sequence=True)
    metrics = ("accuracy", "loss")

    def columns(self, reading: ReadOptions, labelled: bool) -> dict[str, Column]:
        columns = {"text": Column.named("data.text", reading.text, "text", "question", "prompt")}
        if reading.text_pair:
            columns["pair"] = Column.named("data.text_pair", reading.text_pair)
        if labelled:
            columns["answer"] = Column.named("data.label", reading.label, "label", "answer", "answerKey")
        columns = holding(columns, "number")
        if len(reading.choices) > 1:
            columns |= {f"choice {name}": Column("data.choices", (name,)) for name in reading.choices}
        else:
            columns["choices"] = Column("data.choices", reading.choices or ("choices", "options", "endings"))
        return columns

    def parse(self, cells: Mapping[str, Any], labelled: bool) -> Record:
        listed = cells.get("choices", [cell for role, cell in cells.items() if role.startswith("choice ")])
        listed, names = _texts_and_names(parse_cell(listed))
        choices = [as_text(choice, "choice", required=False).strip() for choice in listed]
        while choices and not choices[-1]:  # a table has as many columns as its longest question needs
            choices.pop()
        if not 2 <= len(choices) <= MAX_CHOICES:
            raise BadRow(f"there must be from 2 to {MAX_CHOICES} choices")
        pair = as_text(cells["pair"], "second text", required=False) if "pair" in cells else None
        label = as_text(cells["answer"], "label").strip().casefold() if labelled else None
        answer = None if label is None else self._position(label, choices, names)
        return Record(as_text(cells["text"], required=labelled), pair, answer, choices)

    def _position(self, label: str, choices: list[str], names: list[str]) -> int:
        numbers = [str(number + self.options.count_from) for number in range(len(choices))]
        places = [names] if label in names else [numbers, list(string.ascii_lowercase)]
        texts = [[choice.casefold() for choice in choices]]
        spellings = {"place": places, "text": texts, None: places + texts}[self.options.label_is]
        found = [spelling.index(label) for spelling in spellings if label in spelling[: len(choices)]]
        if len({choices[position] for position in found}) > 1:
            raise BadRow("the label is one choice's place and another's text; set options.label_is to place or text")
        if not found and plain_number(label) != label:
            return self._position(plain_number(label), choices, names)
        if not found:
            raise BadRow(
                f"the label is no choice's letter or text, nor a number from {numbers[0]} to {numbers[-1]}; "
                "see options.count_from"
            )
        return found[0]

    def sample(self, reading: ReadOptions) -> Record:
        return Record("a b", extra=["c", "d"])

    def encode(self, records: Sequence[Record]) -> list[Encoded]:
        room = self.tokenizer.max_content_length(pair=True)
        encoded = []
        leads = [" ".join(filter(None, (record.text, record.pair))) for record in records]
        # What leads up to a choice is at the text's end, so that is what a cut leaves.
        texts = self.tokenizer.encode_truncated(leads, room + 1, from_end=True)
        all_choices = iter(
            self.tokenizer.encode_truncated([choice for record in records for choice in record.extra], room + 1)
        )
        for record, (text, length) in zip(records, texts, strict=True):
            choices = [next(all_choices) for _ in record.extra]
            # The longer of two texts gets the odd token of the room, so that one stays longer.
            pairs = [truncate([text[::-1], choice[:room] if own < length else choice], room) for choice, own in choices]
            example = bundle([self.tokenizer.add_special_tokens(first[::-1], second) for first, second in pairs])
            if record.answer is not None:
                example["labels"] = np.array([record.answer], dtype=np.int32)
            tokens = length + max(own for _, own in choices)
            encoded.append(Encoded(record, [example], tokens + self.tokenizer.max_length - room, tokens > room))
        return encoded

    def collate(self, examples: Sequence[Example], rng: np.random.Generator) -> Batch:
        labels = torch.tensor([int(example["labels"][0]) for example in examples])
        counts = torch.tensor([len(example["lengths"]) for example in examples])
        rows = pad([each.numpy() for each in torch.arange(int(counts.sum())).split(counts.tolist())], -1)
        return Batch(self.inputs(examples), {"labels": labels, "counts": counts, "rows": rows}, len(examples))

    def forward(self, model: Any, inputs: Mapping[str, torch.Tensor]) -> torch.Tensor:
        """Each choice goes in as a question of its own, so that questions may have different numbers of them."""
        return super().forward(model, {name: values[:, None] for name, values in inputs.items()})

    def logits(self, model: Any, batch: Batch) -> torch.Tensor:
        rows = batch.answers["rows"]
        return self.forward(model, batch.inputs)[:, 0].float()[rows.clamp(min=0)].masked_fill(rows < 0, MASKED_LOGIT)

    def forward_by_logits(self, model: Any, inputs: Mapping[str, torch.Tensor]) -> torch.Tensor:
        rows = torch.ones_like(inputs["input_ids"][:, 0]).cumsum(dim=0)[None] - 1
        return self.logits(model, unanswered(inputs, rows=rows)).T

    def row_losses(self, logits: torch.Tensor, batch: Batch) -> torch.Tensor:
        return cross_entropy(logits, batch.answers["labels"], reduction="none")

    def loss(self, model: Any, batch: Batch) -> torch.Tensor:
        return self.row_losses(self.logits(model, batch), batch).sum()

    def decode(self, item: Encoded, outputs: Sequence[np.ndarray]) -> dict[str, Any]:
        scores = np.exp(log_softmax(outputs[0][:, 0]))
        best = int(scores.argmax())
        found = {"label": best + self.options.count_from, "choice": item.record.extra[best], "scores": scores.tolist()}
        return found | flag_truncation(item)

    def judge(self, item: Encoded, outputs: Sequence[np.ndarray]) -> Any:
        logs = log_softmax(outputs[0][:, 0])
        return list(ChoiceOutcome(int(logs.argmax() == item.record.answer), -float(logs[item.record.answer])))

    def score(self, outcomes: Sequence[Any]) -> Scores:
        read = [ChoiceOutcome(*outcome) for outcome in outcomes]
        accuracy = statistics.fmean(outcome.correct for outcome in read)
        return Scores({"accuracy": accuracy, "loss": statistics.fmean(outcome.loss for outcome in read)})


def _texts_and_names(cell: Any) -> tuple[list[Any], list[str]]:
    """Read choices from a list of texts or of objects, an object of lists, or one with a key for each."""
    if isinstance(cell, dict):
        texts, names = (cell["text"], cell.get("label")) if "text" in cell else (list(cell.values()), list(cell))
    elif isinstance(cell, list) and all(isinstance(each, dict) for each in cell):
        texts, names = ([each.get(key) for each in cell] for key in ("text", "label"))
    else:
        texts, names = cell, None
    if not isinstance(texts, list):
        raise BadRow("the choices are not a list; name a column for each in data.choices")
    return texts, [str(name).strip().casefold() for name in names or ()]
