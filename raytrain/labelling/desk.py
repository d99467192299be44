"""Handing out a project's texts to annotators, and taking their answers. The head is refitted in the background."""

import logging
import threading
import time
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

from raytrain.data.samplers import derive_seed
from raytrain.errors import InputError
from raytrain.labelling import progress
from raytrain.labelling.answers import Answer, AnswerLog, checked_name, checked_value
from raytrain.labelling.learner import BATCH, Fit, Learner
from raytrain.labelling.project import Project, Value, likeliest_of

_HELD_SECONDS = 15 * 60
_TRAINING_TEXTS_FOR_A_TEST_TEXT = 3


@dataclass(frozen=True)
class Card:
    """What the page shows an annotator next."""

    item: int | None
    """This is None once there is nothing left for them."""
    text: str = ""
    pair: str | None = None
    value: Value = None
    """What is filled in."""
    origin: str = ""
    """Where that is from: the `model`, the `head`, the `file` or, after an undo, `you`. A `test` text has nothing."""
    other: Value = None
    """What the model would say, where the file's answer is filled in."""
    last: int | None = None
    """The item of their latest answer, which they can undo."""
    likeliest: Sequence[str] = ()
    """The labels that get the number keys, if there are too many for each to have one."""


@dataclass(frozen=True)
class Progress:
    """Where a project stands."""

    items: int
    train: int
    test: int
    test_size: int
    skipped: int
    annotators: dict[str, int]
    agreement: list[tuple[str, int, str]]
    curve: list[progress.Point]
    advice: str


class Desk:
    """The state of one project in one server. All that matters of it is in the storage, so a restart loses nothing."""

    def __init__(self, project: Project) -> None:
        self.project = project
        self._log = AnswerLog(project)
        self._learner = Learner(project)
        self._lock = threading.Lock()
        self._held: dict[str, tuple[int, float]] = {}
        """The item that each annotator was last shown, and when."""
        self._undone: dict[str, dict[int, Value]] = defaultdict(dict)
        """The answers that each annotator has taken back, and is shown again before any other text."""
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="refit")
        self._predictions: dict[int, list[Value]] = {}
        self._log.refresh()
        self._fit: Fit = self._learner.fit(*self._resolved())
        self._refitting: Future[None] = self._thread.submit(self._draw_the_curve)

    def next_for(self, annotator: str) -> Card:
        """Return the text that an annotator is to label. Until they answer, it stays the same."""
        with self._lock:
            self._log.refresh()
            return self._next_for(checked_name(annotator))

    def answer(self, annotator: str, item: int, value: Any) -> Card:
        """Store an answer, or with None a skip, and only then return the next text. Sending it twice does no harm."""
        annotator = checked_name(annotator)
        if not 0 <= item < len(self.project.items):
            raise InputError("This project has no such text.")
        value = None if value is None else checked_value(value, item, self.project)
        with self._lock:
            self._log.refresh()
            self._log.put(item, annotator, value)
            self._undone[annotator].pop(item, None)
            return self._next_for(annotator)

    def undo(self, annotator: str, item: int) -> Card:
        """Take an answer back, and return its text with that answer filled in."""
        annotator = checked_name(annotator)
        with self._lock:
            self._log.refresh()
            for each in self._log.all():
                if (each.annotator, each.item) == (annotator, item):
                    self._log.remove(item, annotator)
                    self._undone[annotator][item] = each.value
            return self._next_for(annotator)

    def progress(self) -> Progress:
        with self._lock:
            self._log.refresh()
            answers = self._log.all()
            train, test = self._resolved()
            self._refit_if_due(train, test)
        settings = self.project.settings
        curve, advice = progress.curve_of(self._predictions, test, settings.task) if settings.test else ([], "")
        return Progress(
            items=len(self.project.items),
            train=len(train),
            test=len(test),
            test_size=settings.test,
            skipped=len({each.item for each in answers} - train.keys() - test.keys()),
            annotators=dict(Counter(each.annotator for each in answers if each.value is not None).most_common()),
            agreement=progress.agreement_of(answers, settings.task),
            curve=curve,
            advice=advice,
        )

    def wait(self) -> None:
        """Wait for a refit that is under way, and raise its error if it fails."""
        self._refitting.result()

    def _resolved(self) -> tuple[dict[int, Value], dict[int, Value]]:
        """Return the answers that stand for the training items, and those for the test items."""
        values = progress.resolved(self._log.all(), self.project.settings.task)
        size = self.project.settings.test
        return {n: each for n, each in values.items() if n >= size}, {n: each for n, each in values.items() if n < size}

    def _next_for(self, annotator: str) -> Card:
        self._refit_if_due(*self._resolved())
        answers = self._log.all()
        own = [each for each in answers if each.annotator == annotator]
        now = time.monotonic()
        taken = {item for who, (item, since) in self._held.items() if who != annotator and now - since < _HELD_SECONDS}
        taken.update(item for who, items in self._undone.items() if who != annotator for item in items)
        taken.update(each.item for each in own)
        item = next((item for item in self._wanted(annotator, answers) if item not in taken), None)
        if item is not None:
            self._held[annotator] = item, now
        return self._card(item, own, None if item is None else self._undone[annotator].get(item))

    def _wanted(self, annotator: str, answers: list[Answer]) -> Iterator[int]:
        """Yield the items that need an answer, the most pressing first."""
        settings = self.project.settings
        answered = progress.by_item(answers)
        yield from reversed(self._undone[annotator])
        if annotator in self._held:
            yield self._held[annotator][0]
        for item, own in answered.items():
            if len(own) == 1 and derive_seed(settings.seed, "overlap", item) % 1000 < 1000 * settings.overlap:
                yield item
        test = [item for item in range(settings.test) if item not in answered]
        tested = settings.test - len(test)
        if len(answered) - tested >= _TRAINING_TEXTS_FOR_A_TEST_TEXT * (tested + 1):
            yield from test
        yield from (item for item in self._fit.order if item not in answered)
        yield from test
        yield from (item for item in self._fit.answers if item not in answered)  # undone through another server

    def _card(self, number: int | None, own: list[Answer], undone: Value) -> Card:
        last = own[-1].item if own else None
        if number is None:
            return Card(None, last=last)
        item = self.project.items[number]
        head = self._fit.head
        if self.project.split_of(number) == "test":  # a suggestion would pull the answer towards itself
            suggestion, origin, likeliest = None, "test", []
        elif head:
            suggestion, origin = head.predict([number])[0], "head"
            likeliest = likeliest_of(head.label_probabilities(number))
        else:
            suggestion, origin = item.suggestion, "" if item.suggestion is None else "model"
            likeliest = item.likeliest
        other = None
        if item.given is not None:
            suggestion, origin, other = item.given, "file", suggestion
        if undone is not None and (undone or self.project.settings.task != "question_answering"):
            suggestion, origin = undone, "you"
        return Card(number, item.text, item.pair, suggestion, origin, other, last, likeliest)

    def _refit_if_due(self, train: dict[int, Value], test: dict[int, Value]) -> None:
        changed = sum(self._fit.answers.get(item) != train.get(item) for item in {*train, *self._fit.answers})
        if changed >= BATCH and self._refitting.done():
            self._refitting = self._thread.submit(self._refit, train, test)

    def _refit(self, train: dict[int, Value], test: dict[int, Value]) -> None:
        try:
            self._fit = self._learner.fit(train, test)
            self._draw_the_curve()
        except Exception as error:
            logging.getLogger("raytrain").warning("The head was not refitted (%s).", type(error).__name__)
            raise

    def _draw_the_curve(self) -> None:
        self._predictions = self._learner.predictions_for_the_curve(self._fit.answers)
