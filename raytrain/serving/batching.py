"""Requests that wait together are run together, in batches of like length.

There is no timer: a lone request runs at once, and batches form from what arrives while the last one runs. A round
takes a few examples from each request in turn. Encoding a text and decoding its outputs cannot be cut up like that, so
each model has a *lane*, with a thread of its own, for each size of request. Lanes take turns at running their models.
"""

import asyncio
import bisect
import threading
from collections import defaultdict, deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field
from typing import Any

import torch

from raytrain.data.io.reading import in_chunks
from raytrain.data.labelled.encoding import EVALUATION_CHUNK
from raytrain.data.records import Encoded, Example
from raytrain.serving.locks import FairLock, interruptible, long_work
from raytrain.serving.reloader import ModelVersion
from raytrain.serving.replies import http_error_for
from raytrain.serving.requests import HttpError, InferenceRequest
from raytrain.tasks.core import capabilities
from raytrain.tasks.core.generation import Generation
from raytrain.tasks.core.task import Task

ROUND_TOKENS = 4096
_TURN_TOKENS = 512
_TOKENS_FOR_A_BEAM = 16  # each has logits over the whole vocabulary, however short its prompt
_MOST_PADDING = 0.25
_NEW_TOKENS = (8, 16, 32, 64, 128, 256, 512)
"""A lane writes one batch to its end before the next, so small requests are parted by the tokens they ask for too."""
_FEW_TOKENS = 64
_SMALL_TURN_SECONDS, _LONG_TURN_SECONDS = 0.2, 0.02


@dataclass(frozen=True)
class Answered:
    replies: list[Any]
    truncated: list[int]
    """The inputs that were cut."""
    tokens: int
    """That the model read."""


@dataclass(eq=False)
class _Request:
    version: ModelVersion
    task: Task
    question: InferenceRequest
    future: "asyncio.Future[Answered]"
    items: list[Encoded] = field(default_factory=list)
    examples: list[Example] = field(default_factory=list)
    outputs: dict[int, Any] = field(default_factory=dict)


_Place = tuple[_Request, int]


class Batcher:
    def __init__(self, on_batch: Callable[[int], None] = lambda size: None) -> None:
        self._turns, self._on_batch = FairLock(), on_batch
        self._lanes: dict[tuple[str, int, int], _Lane] = {}

    async def answer(self, version: ModelVersion, question: InferenceRequest) -> Answered:
        """Raises only `HttpError`. If the caller is cancelled, what is left of its work is dropped."""
        size, tokens = question.size, question.new_tokens
        key = version.trained.name, size, 0 if size else bisect.bisect_left(_NEW_TOKENS, tokens)
        if key not in self._lanes:
            self._lanes[key] = _Lane(self._turns, self._on_batch, is_small=not size and tokens <= _FEW_TOKENS)
        task, future = question.task, asyncio.get_running_loop().create_future()
        if isinstance(task, Generation):
            task = task.with_parameters(question.parameters)
        self._lanes[key].add(_Request(version, task, question, future))
        answered: Answered = await future
        return answered


class _Lane:
    def __init__(self, turns: FairLock, on_batch: Callable[[int], None], is_small: bool) -> None:
        self._arrived: deque[_Request] = deque()
        self._started: deque[_Request] = deque()
        self._awake, self._turns, self._on_batch, self._is_small = threading.Event(), turns, on_batch, is_small
        threading.Thread(target=self._work, daemon=True, name="batcher").start()

    def add(self, request: _Request) -> None:
        self._arrived.append(request)
        self._awake.set()

    def _work(self) -> None:
        while True:
            self._awake.clear()
            if not (self._arrived or self._started):
                self._awake.wait()
            with nullcontext() if self._is_small else long_work():
                self._round()

    def _round(self) -> None:
        arrived = [self._arrived.popleft() for _ in range(len(self._arrived))]
        for requests in _alike(request for request in arrived if not request.future.done()):
            self._together_or_alone(self._encode, requests)
        for requests in _alike(self._next_round()):
            self._together_or_alone(self._run, requests)

    def _together_or_alone(self, step: Callable[[list[_Request]], None], requests: list[_Request]) -> None:
        """So that only the request that caused a failure sees it."""
        try:
            return step(requests)
        except BaseException as error:  # noqa: BLE001 - a panic in the tokenizer is no Exception, and the lane must go on
            if all(request.future.done() for request in requests):  # it was stopped halfway
                return None
            if len(requests) == 1:
                return _settle([(requests[0], http_error_for(error, requests[0].version.trained.name))])
        for request in requests:  # the exception is gone by now, and with it the memory of the batch that failed
            self._together_or_alone(step, [request])

    def _encode(self, requests: list[_Request]) -> None:
        task, records = requests[0].task, (record for request in requests for record in request.question.records)
        items = (item for chunk in in_chunks(records, *EVALUATION_CHUNK) for item in task.encode(chunk))
        for request in requests:
            request.items = [next(items) for _ in request.question.records]
            request.examples = [example for item in request.items for example in item.examples]
        for request in requests:
            if (cut := _truncated(request)) and not request.question.may_cut:
                limit = f"{task.tokenizer.max_length:,} tokens"
                limit += ", with those that it is to write" if isinstance(task, Generation) and task.continues else ""
                _settle([(request, HttpError(422, f"Input {cut[0]} is more than this model reads: {limit}."))])
            else:
                self._started.append(request)

    def _next_round(self) -> Iterator[_Request]:
        tokens = 0
        while self._started and tokens < ROUND_TOKENS:
            if not (request := self._started.popleft()).future.done():
                tokens += sum(map(_cost, _turn_of(request)))
                yield request

    def _run(self, requests: list[_Request]) -> None:
        task, module, found = requests[0].task, requests[0].version.module, dict[_Place, Any]()

        def give_way() -> bool:
            """Whether nobody waits for these answers any more."""
            self._turns.give_way(_SMALL_TURN_SECONDS if self._is_small else _LONG_TURN_SECONDS, module.device)
            return all(request.future.done() for request in requests)

        with self._turns, torch.no_grad():
            model = interruptible(module, give_way)
            for batch in like_lengths([place for request in requests for place in _turn_of(request)], _length):
                if give_way():
                    return
                outputs = task.infer(model, [request.examples[n] for request, n in batch])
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


def _cost(place: _Place) -> int:
    beams = place[0].question.beams
    return beams * (_length(place) + _TOKENS_FOR_A_BEAM) if beams else _length(place)


def _turn_of(request: _Request) -> Iterator[_Place]:
    tokens = 0
    for number in range(len(request.outputs), len(request.examples)):
        yield request, number
        if (tokens := tokens + _cost((request, number))) >= _TURN_TOKENS:
            return


def _alike(requests: Iterator[_Request]) -> list[list[_Request]]:
    groups = defaultdict(list)
    for request in requests:
        parameters = request.task.parameters if isinstance(request.task, Generation) else None
        groups[id(request.version), type(request.task), parameters].append(request)
    return list(groups.values())


def _truncated(request: _Request) -> list[int]:
    return [number for number, item in enumerate(request.items) if item.truncated]


def _answered(request: _Request) -> Answered:
    outputs, parameters = (request.outputs[n] for n in range(len(request.examples))), request.question.parameters
    replies = [
        capabilities.reply(request.task, item, [next(outputs) for _ in item.examples], parameters)
        for item in request.items
    ]
    return Answered(replies, _truncated(request), sum(len(example["input_ids"]) for example in request.examples))


def _settle(outcomes: Sequence[tuple[_Request, Answered | HttpError]]) -> None:
    def on_the_loop() -> None:
        for request, outcome in outcomes:
            if request.future.done():
                continue
            if isinstance(outcome, HttpError):
                request.future.set_exception(outcome)
            else:
                request.future.set_result(outcome)

    if outcomes:
        outcomes[0][0].future.get_loop().call_soon_threadsafe(on_the_loop)
