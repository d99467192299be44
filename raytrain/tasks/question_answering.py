"""Extractive question answering: the span of a context that answers a question, or none.

A long context is read in overlapping windows, each behind the question. A window that lacks the whole answer points at
its first token.
"""

import itertools
import re
import statistics
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, NamedTuple

import bm25s
import numpy as np
import torch
from pydantic import Field, NonNegativeInt, PositiveInt
from scipy.special import log_softmax
from torch.nn.functional import cross_entropy

from raytrain.config.data import ReadOptions
from raytrain.config.job import Distill
from raytrain.config.section import Section
from raytrain.data.cells import parse_cell
from raytrain.data.records import BadRow, Column, Encoded, Example, Record, as_text
from raytrain.data.samplers import derive_seed
from raytrain.errors import InputError
from raytrain.metrics.text import UNSEEN, answer_match, unseen_by_the_first_rules
from raytrain.tasks.core.batch import Batch, pad, unanswered
from raytrain.tasks.core.capabilities import CustomReplies, OptionsFromData, PacksExamples, SampleRecord
from raytrain.tasks.core.distillation import DistillableTask, Distillation
from raytrain.tasks.core.overrides import PredictsThroughLogits
from raytrain.tasks.core.sequence import flag_truncation
from raytrain.tasks.core.task import MASKED_LOGIT, Scores, Task, TaskProperties
from raytrain.tasks.core.windows import Window, windows

QUESTION_TOKENS = 64
_NO_ANSWER: dict[str, Any] = {"texts": [], "span": None}


class AnswerOptions(Section):
    """How a long context is read, and what answers may be given."""

    overlap: float = Field(default=0.33, ge=0, le=0.75)
    max_answer_length: PositiveInt = 30
    """The most tokens in an answer."""
    unanswerable: bool | None = None
    """Whether the answer may be none. By default, if it is for some question in train."""
    null_margin: float = 0
    """By how much the logits for no answer must lead."""
    empty_windows: NonNegativeInt | None = None
    """How many of a question's windows that lack its answer to train on. By default all."""
    best_windows: PositiveInt | None = None
    """Read only this many windows of a context: those that match the question best, by BM25."""


class AnswerParameters(Section):
    """What an HTTP request may set, under the names of transformers' pipeline."""

    top_k: int = Field(default=1, ge=1, le=100)
    max_answer_len: int | None = Field(default=None, ge=1, le=512)
    handle_impossible_answer: bool | None = None


class Candidate(NamedTuple):
    """A possible answer: characters of the context, and the number of the window that found them."""

    logit: float
    probability: float
    window: int
    start: int
    end: int


class AnswerOutcome(NamedTuple):
    """The outcome of one question. It is stored as a list."""

    exact: int
    f1: float
    answerable: bool
    loss: float
    rows: int
    """The number of starts and ends that the loss is summed over."""


class QuestionAnswering(
    OptionsFromData, PacksExamples, SampleRecord, CustomReplies, DistillableTask, PredictsThroughLogits
):
    """Finds the span of a context that answers a question.

    A record's `pair` is its context. Its `answer` has the right `texts`, and the first one's `span` in characters. A
    window has the position of its `context` and, in `spans`, the characters at which each token starts and ends.
    """

    Options: ClassVar[type[Section]] = AnswerOptions
    options: AnswerOptions
    Parameters = AnswerParameters
    head = "AutoModelForQuestionAnswering"
    metrics: ClassVar[tuple[str, ...]] = ("f1", "exact_match", "loss")
    properties = TaskProperties(
        scoring="SQuAD's exact match and F1, from 0 to 1, against the closest of the right answers"
    )

    def settled_options(self) -> dict[str, Any]:
        if self.options.unanswerable is not None:
            return {}
        return {"unanswerable": bool(self.label_counts.get("unanswerable"))}

    def default_format(self, suffix: str) -> str | None:
        return "squad" if suffix == ".json" else super().default_format(suffix)

    def columns(self, reading: ReadOptions, labelled: bool) -> dict[str, Column]:
        columns = {
            "question": Column.named("data.text", reading.text, "question", "text"),
            "context": Column.named("data.text_pair", reading.text_pair, "context", "passage").holding("text"),
        }
        if labelled:
            columns["answer"] = Column.named("data.label", reading.label, "answers", "answer")
            columns["start"] = Column("data.label", ("answer_start",), required=False)
        return columns

    def parse(self, cells: Mapping[str, Any], labelled: bool) -> Record:
        question = as_text(cells["question"], "question", required=labelled).strip()
        context = as_text(cells["context"], "context", required=labelled)
        if not labelled:
            return Record(question, context)
        answers = self.answers_of(cells, context)
        if not answers:
            return Record(question, context, _NO_ANSWER)
        text, given = answers[0]
        places = [match.start() for match in re.finditer(f"(?={re.escape(text)})", context)]
        if not places:
            raise BadRow("the answer is not in the context")
        if given is None:
            whole = [match.start() for match in re.finditer(rf"(?<!\w){re.escape(text)}(?!\w)", context)]
            places = whole or places
        start = min(places, key=lambda place: abs(place - (given or 0)))
        answer = {"texts": [text for text, _ in answers], "span": [start, start + len(text)]}
        fault = "the answer was not at its answer_start, so its nearest occurrence is used"
        return Record(question, context, answer, mended=None if given in (None, start) else fault)

    def answers_of(self, cells: Mapping[str, Any], context: str = "") -> list[tuple[str, int | None]]:
        """Return each answer with its start. One such as `[12]` that is in the context is a text, not a list."""
        cell = cells["answer"]
        start = cells.get("start")
        if self.data_rules == 1:
            return answers_in(cell, start)
        if isinstance(cell, str) and (cell.strip() not in context or cell.strip() == "[]"):
            cell = parse_cell(cell)
        objects = [each for each in (cell if isinstance(cell, list) else [cell]) if isinstance(each, dict)]
        if any(each and "text" not in each for each in objects):
            raise BadRow("an answer is an object with no 'text'")
        starts = parse_cell(start)
        if isinstance(starts, list) and not objects:
            cell = {"text": cell if isinstance(cell, list) else [cell], "answer_start": starts}
        return answers_in(cell, start)

    def sample(self, reading: ReadOptions) -> Record:
        return Record("a b", "c d")

    def labels_in(self, record: Record) -> list[str]:
        return ["answerable" if record.answer["texts"] else "unanswerable"]

    def encode(self, records: Sequence[Record]) -> list[Encoded]:
        contexts = list({record.pair or "": None for record in records})
        tokenized = dict(zip(contexts, self.tokenizer.encode_with_offsets(contexts), strict=True))
        room = self.tokenizer.max_content_length(pair=True)
        encoded = []
        questions = self.tokenizer.encode_truncated(
            [record.text for record in records], min(QUESTION_TOKENS, room // 2)
        )
        for record, (question, whole) in zip(records, questions, strict=True):
            ids, spans = tokenized[record.pair or ""]
            left = room - len(question)
            examples = []
            first, last = _tokens_of(record.answer["span"] if record.answer else None, spans)
            for number, (start, end, _, _) in enumerate(self._windows(question, ids, left)):
                example = self.tokenizer.add_special_tokens(question, ids[start:end])
                at = len(example["input_ids"]) - self.tokenizer.suffix_length - (end - start)
                example |= {"context": np.array([at, number], dtype=np.int32), "spans": spans[start:end].flatten()}
                if record.answer is not None:
                    inside = start <= first <= last < end
                    example["labels"] = np.array(
                        [first + at - start, last + at - start] if inside else [0, 0], dtype=np.int32
                    )
                examples.append(example)
            tokens = whole + len(ids) + self.tokenizer.max_length - room
            warning = self._warning(last + 1 - first, examples) if first >= 0 else None
            if (
                self.data_rules == 1
                and record.answer
                and unseen_by_the_first_rules(record.answer["texts"], self.metrics)
            ):
                warning = UNSEEN
            encoded.append(Encoded(record, examples, tokens, len(question) < whole, warning))
        return encoded

    def _windows(self, question: np.ndarray, ids: np.ndarray, room: int) -> list[Window]:
        """Return the windows to read, in the context's order."""
        found = windows(len(ids), room, int(room * self.options.overlap))
        most = getattr(self.options, "best_windows", None)  # a user's subclass may have options of another class
        if most is None or len(found) <= most or not len(question):
            return found[:most]
        bm25 = bm25s.BM25()
        bm25.index([ids[start:end].astype(str).tolist() for start, end, _, _ in found], show_progress=False)
        order = np.argsort(-bm25.get_scores(question.astype(str).tolist()), kind="stable")
        return [found[number] for number in sorted(order[:most])]

    def _warning(self, answer_tokens: int, examples: list[Example]) -> str | None:
        if not any(example["labels"].any() for example in examples):
            if len(examples) == getattr(self.options, "best_windows", None):
                return "have an answer that none of the windows that are read holds whole; raise options.best_windows"
            return "have an answer that no window holds whole; raise data.max_length or options.overlap"
        if answer_tokens > self.options.max_answer_length:
            return "have an answer that is longer than options.max_answer_length lets the model give"
        return None

    def pack(self, examples: list[Example]) -> list[Example]:
        """In a long paper nearly every window is empty. Which of them stay follows from the question alone."""
        most = self.options.empty_windows
        if most is None:
            return examples
        kept = []
        starts = [number for number, example in enumerate(examples) if example["context"][1] == 0]
        for start, end in itertools.pairwise([*starts, len(examples)]):
            full = [each for each in examples[start:end] if each["labels"].any()]
            empty = [each for each in examples[start:end] if not each["labels"].any()]
            order = np.random.default_rng(derive_seed(int(examples[start]["input_ids"].sum()))).permutation(len(empty))
            count = most if full else max(most, 1)  # every question keeps a window
            kept += full + [empty[number] for number in order[:count]]
        return kept

    def collate(self, examples: Sequence[Example], rng: np.random.Generator) -> Batch:
        answers = {
            "labels": torch.from_numpy(np.concatenate([example["labels"] for example in examples])).long(),
            "allowed": pad([np.isin(np.arange(len(each["input_ids"])), _allowed(each)) for each in examples], 0).bool(),
        }
        return Batch(self.inputs(examples), answers, 2 * len(examples))

    def forward(self, model: Any, inputs: Mapping[str, torch.Tensor]) -> torch.Tensor:
        found = model(**inputs)
        return torch.stack([found.start_logits, found.end_logits], dim=2)

    def logits(self, model: Any, batch: Batch) -> torch.Tensor:
        """Return two rows for each window: the logits of its starts and those of its ends."""
        logits = self.forward(model, batch.inputs).float().mT
        return logits.masked_fill(~batch.answers["allowed"][:, None], MASKED_LOGIT).flatten(0, 1)

    def forward_by_logits(self, model: Any, inputs: Mapping[str, torch.Tensor]) -> torch.Tensor:
        logits = self.logits(model, unanswered(inputs, allowed=inputs["attention_mask"].bool()))
        return logits.unflatten(0, (-1, 2)).mT

    def row_losses(self, logits: torch.Tensor, batch: Batch) -> torch.Tensor:
        return cross_entropy(logits, batch.answers["labels"], reduction="none")

    def loss(self, model: Any, batch: Batch) -> torch.Tensor:
        return self.row_losses(self.logits(model, batch), batch).sum()

    def distillation(self, settings: Distill) -> Distillation:
        return _SpanDistillation(self, settings)

    @property
    def blank_answer(self) -> Any:
        return _NO_ANSWER

    def rows_in(self, example: Example) -> int:
        return 2

    def ranked(self, item: Encoded, outputs: Sequence[np.ndarray], parameters: AnswerParameters) -> list[Candidate]:
        """Rank the best spans of each window by the sum of their two logits. No answer is the span from 0 to 0."""
        longest = parameters.max_answer_len or self.options.max_answer_length
        found = []
        nulls = []
        for window, (example, output) in enumerate(zip(item.examples, outputs, strict=True)):
            logits = output[_allowed(example)]
            spans = example["spans"].reshape(-1, 2).tolist()
            logs = log_softmax(logits, axis=0)
            null_logit = float(logits[0].sum()) - self.options.null_margin
            nulls.append(Candidate(null_logit, float(np.exp(logs[0].sum())), window=0, start=0, end=0))
            firsts, lasts = np.nonzero(np.triu(np.tri(len(spans), k=longest - 1)))
            sums = logits[1 + firsts, 0] + logits[1 + lasts, 1]
            for best in np.argsort(-sums, kind="stable")[: parameters.top_k]:
                first, last = firsts[best], lasts[best]
                probability = float(np.exp(logs[1 + first, 0] + logs[1 + last, 1]))
                found.append(Candidate(float(sums[best]), probability, window, spans[first][0], spans[last][1]))
        may_decline = parameters.handle_impossible_answer
        if not found or (self.options.unanswerable if may_decline is None else may_decline):
            found.append(min(nulls))
        return sorted(found, key=lambda span: -span.logit)

    def describe(self, item: Encoded, span: Candidate) -> dict[str, Any]:
        """Return the fields of a prediction for this span."""
        return answer_at(item.record.pair or "", span)

    def decode(self, item: Encoded, outputs: Sequence[np.ndarray]) -> dict[str, Any]:
        return self.describe(item, self.ranked(item, outputs, AnswerParameters())[0]) | flag_truncation(item)

    def reply(self, item: Encoded, outputs: Sequence[np.ndarray], parameters: AnswerParameters) -> Any:
        distinct: dict[Any, dict[str, Any]] = {}
        for answer in (self.describe(item, span) for span in self.ranked(item, outputs, parameters)):
            distinct.setdefault((answer.get("source"), answer["start"], answer["end"]), answer)
        best = list(distinct.values())[: parameters.top_k]
        return best if parameters.top_k > 1 else best[0]

    def judge(self, item: Encoded, outputs: Sequence[np.ndarray]) -> Any:
        losses = []
        for example, output in zip(item.examples, outputs, strict=True):
            allowed = _allowed(example)
            losses += (-log_softmax(output[allowed], axis=0)[allowed.searchsorted(example["labels"]), [0, 1]]).tolist()
        right = item.record.answer["texts"]
        exact, f1 = answer_match(self.decode(item, outputs)["answer"], right, self.data_rules)
        return list(AnswerOutcome(exact, f1, bool(right), sum(losses), len(losses)))

    def score(self, outcomes: Sequence[Any]) -> Scores:
        read = [AnswerOutcome(*outcome) for outcome in outcomes]
        metrics = {
            "f1": statistics.fmean(outcome.f1 for outcome in read),
            "exact_match": statistics.fmean(outcome.exact for outcome in read),
            "loss": sum(outcome.loss for outcome in read) / sum(outcome.rows for outcome in read),
        }
        answerable = [outcome.f1 for outcome in read if outcome.answerable]
        unanswerable = [outcome.f1 for outcome in read if not outcome.answerable]
        if answerable and unanswerable:
            metrics["answerable_f1"] = statistics.fmean(answerable)
            metrics["unanswerable_f1"] = statistics.fmean(unanswerable)
        return Scores(metrics)


class _SpanDistillation(Distillation):
    """Teacher and student may cut the context differently, so their outputs are compared by its characters.

    What the teacher gives to tokens outside a student's window is that window's probability of no answer.
    """

    losses = ("cross_entropy",)
    _task: QuestionAnswering

    def check(self, name: str) -> None:
        if self._task.options.empty_windows is not None:
            raise InputError("A student learns from every window. Set options.empty_windows: null where you distill.")
        super().check(name)

    def soft_targets(
        self, item: Encoded, teacher: Task, teacher_item: Encoded, outputs: Sequence[Any]
    ) -> list[np.ndarray]:
        spans = np.concatenate([each["spans"] for each in teacher_item.examples]).reshape(-1, 2)
        pairs = zip(teacher_item.examples, outputs, strict=True)
        probabilities = np.concatenate(
            [np.exp(log_softmax(output[_allowed(each)], axis=0))[1:] for each, output in pairs]
        )
        _, tokens, repeats = np.unique(spans, axis=0, return_inverse=True, return_counts=True)
        probabilities /= repeats[tokens.flatten(), None]
        targets = []
        for example in item.examples:
            own = example["spans"].reshape(-1, 2)
            target = np.zeros((2, len(example["input_ids"])), dtype=np.float32)
            if len(own):
                for side, characters in enumerate((spans[:, 0], spans[:, 1] - 1)):
                    inside = (own[0, 0] <= characters) & (characters < own[-1, 1])
                    places = example["context"][0] + own[:, 1].searchsorted(characters[inside], side="right")
                    np.add.at(target[side], places, probabilities[inside, side])
            target[:, 0] = np.maximum(1 - target.sum(axis=1), 1e-8)
            with np.errstate(divide="ignore"):
                targets.append(np.maximum(np.log(target), MASKED_LOGIT).flatten())
        return targets

    def collate_soft_targets(self, examples: Sequence[Example]) -> np.ndarray:
        soft = np.full(
            (len(examples), 2, max(len(each["input_ids"]) for each in examples)), MASKED_LOGIT, dtype=np.float32
        )
        for rows, example in zip(soft, examples, strict=True):
            rows[:, : len(example["input_ids"])] = example["soft"].reshape(2, -1)
        return soft


def answers_in(cell: Any, start: Any = None) -> list[tuple[str, int | None]]:
    """Read texts and their starts from SQuAD's list of objects, the hub's object of lists, or plain text."""
    if isinstance(cell, dict) and isinstance(cell.get("text"), list):
        pairs = list(itertools.zip_longest(cell["text"], cell.get("answer_start") or []))
    else:
        listed = cell if isinstance(cell, list) else [cell]
        pairs = [(a.get("text"), a.get("answer_start")) if isinstance(a, dict) else (a, start) for a in listed]
    answers = []
    for value, given in pairs:
        text = as_text(value, "answer", required=False)
        if text.strip():
            place = re.fullmatch(r"\s*(\d+)(\.0*)?\s*", str(given))
            answers.append((text.strip(), int(place[1]) + len(text) - len(text.lstrip()) if place else None))
    return answers


def answer_at(context: str, span: Candidate) -> dict[str, Any]:
    """Return the fields of a prediction for this span of the context."""
    text = context[span.start : span.end].lstrip()  # some tokenizers count the space before a word
    return {"answer": text, "score": span.probability, "start": span.end - len(text), "end": span.end}


def _tokens_of(span: list[int] | None, spans: np.ndarray) -> tuple[int, int]:
    """Return the first and the last token of a span of characters, or -1 for both if there is none."""
    if span is None:
        return -1, -1
    return int(spans[:, 1].searchsorted(span[0], side="right")), int(spans[:, 0].searchsorted(span[1])) - 1


def _allowed(example: Example) -> np.ndarray:
    """Return the position that stands for no answer, and then those of the context."""
    return np.append(0, example["context"][0] + np.arange(len(example["spans"]) // 2))
