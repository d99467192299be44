"""Requests that wait together are run together, on one thread, in batches of like length.

There is no timer: a lone request runs at once, and batches form from what arrives while the last one runs. A round
takes a few examples from each request in turn, so a long document does not hold up the short texts behind it.
"""

import asyncio
import threading
from collections import defaultdict, deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from raytrain.data.records import Encoded, Example, Record
from raytrain.serving.requests import Question
from raytrain.serving.versions import Version
from raytrain.tasks.base import Task

ROUND_TOKENS = 4096
_TURN_TOKENS = 512
_MOST_PADDING = 0.25


@dataclass(frozen=True)
class Answered:
    replies: list[Any]
    truncated: list[int]
    """The inputs that were cut."""
    tokens: int
    """That the model read."""


@dataclass(eq=False)
class _Request:
    version: Version
    task: Task
    records: list[Record]
    parameters: Any
    future: "asyncio.Future[Answered]"
    items: list[Encoded] = field(default_factory=list)
    examples: list[Example] = field(default_factory=list)
    outputs: dict[int, Any] = field(default_factory=dict)


_Place = tuple[_Request, int]


class Batcher:
    def __init__(self, on_batch: Callable[[int], None] = lambda size: None) -> None:
        self._arrived: deque[_Request] = deque()
        self._started: deque[_Request] = deque()
        self._awake, self._on_batch = threading.Event(), on_batch
        threading.Thread(target=self._work, daemon=True, name="batcher").start()

    async def answer(self, version: Version, question: Question) -> Answered:
        """If the caller is cancelled, what is left of its work is dropped."""
        task, future = question.task.with_parameters(question.parameters), asyncio.get_running_loop().create_future()
        request = _Request(version, task, question.records, question.parameters, future)
        self._arrived.append(request)
        self._awake.set()
        return await request.future

    def _work(self) -> None:
        while True:
            self._awake.clear()
            if not (self._arrived or self._started):
                self._awake.wait()
            arrived = [self._arrived.popleft() for _ in range(len(self._arrived))]
            for requests in _alike(request for request in arrived if not request.future.done()):
                self._together_or_alone(self._encode, requests)
            for requests in _alike(self._next_round()):
                self._together_or_alone(self._run, requests)

    def _together_or_alone(self, step: Callable[[list[_Request]], None], requests: list[_Request]) -> None:
        """So that only the request that caused a failure sees it."""
        try:
            step(requests)
        except Exception as error:  # noqa: BLE001 - it is raised in the request
            if len(requests) == 1:
                _settle([(requests[0], error)])
            else:
                for request in requests:
                    self._together_or_alone(step, [request])

    def _encode(self, requests: list[_Request]) -> None:
        items = iter(requests[0].task.encode([r for request in requests for r in request.records]))
        for request in requests:
            request.items = [next(items) for _ in request.records]
            request.examples = [example for item in request.items for example in item.examples]
        self._started.extend(requests)

    def _next_round(self) -> Iterator[_Request]:
        tokens = 0
        while self._started and tokens < ROUND_TOKENS:
            if not (request := self._started.popleft()).future.done():
                tokens += sum(map(_length, _turn_of(request)))
                yield request

    def _run(self, requests: list[_Request]) -> None:
        task, module, found = requests[0].task, requests[0].version.module, dict[_Place, Any]()
        with torch.no_grad():
            for batch in like_lengths([place for request in requests for place in _turn_of(request)], _length):
                outputs = task.infer(module, [request.examples[n] for request, n in batch])
                found.update(zip(batch, outputs, strict=True))
                self._on_batch(len(batch))
        for (request, number), output in found.items():
            request.outputs[number] = output
        whole = [(each, _answered(each)) for each in requests if len(each.outputs) == len(each.examples)]
        self._started.extend(each for each in requests if len(each.outputs) < len(each.examples))
        _settle(whole)


def like_lengths(items: Sequence[Any], length: Callable[[Any], int]) -> Iterator[list[Any]]:
    """Longest first, in runs of which no item is mostly padding."""
    batch: list[Any] = []
    for item in sorted(items, key=length, reverse=True):
        if batch and length(item) + 4 < length(batch[0]) * (1 - _MOST_PADDING):
            yield batch
            batch = []
        batch.append(item)
    if batch:
        yield batch


def _length(place: _Place) -> int:
    return len(place[0].examples[place[1]]["input_ids"])


def _turn_of(request: _Request) -> Iterator[_Place]:
    tokens = 0
    for number in range(len(request.outputs), len(request.examples)):
        yield request, number
        if (tokens := tokens + _length((request, number))) >= _TURN_TOKENS:
            return


def _alike(requests: Iterator[_Request]) -> list[list[_Request]]:
    groups = defaultdict(list)
    for request in requests:
        groups[id(request.version), type(request.task), request.task.parameters].append(request)
    return list(groups.values())


def _answered(request: _Request) -> Answered:
    task, outputs = request.task, (request.outputs[n] for n in range(len(request.examples)))
    replies = [task.reply(item, [next(outputs) for _ in item.examples], request.parameters) for item in request.items]
    truncated = [number for number, item in enumerate(request.items) if item.truncated]
    return Answered(replies, truncated, sum(len(example["input_ids"]) for example in request.examples))


def _settle(outcomes: Sequence[tuple[_Request, Answered | Exception]]) -> None:
    def on_the_loop() -> None:
        for request, outcome in outcomes:
            if request.future.done():
                continue
            if isinstance(outcome, Exception):
                request.future.set_exception(outcome)
            else:
                request.future.set_result(outcome)

    if outcomes:
        outcomes[0][0].future.get_loop().call_soon_threadsafe(on_the_loop)
