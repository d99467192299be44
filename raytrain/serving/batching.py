"""Dynamic batching: requests that wait together are run together, in batches of similar length.

There is no timer. A lone request runs at once, and batches form from what arrives while the last one runs. A round
takes a few examples from each request in turn. Encoding a text and decoding its outputs cannot be cut up like that, so
each model has a lane for each size of request. A lane is a queue with a thread of its own, and the lanes take turns at
running their models.
"""

import asyncio
import bisect
import threading
from collections import defaultdict, deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from raytrain.data.io.reading import in_chunks
from raytrain.data.preparation.encoding import EVALUATION_CHUNK
from raytrain.data.records import Encoded, Example
from raytrain.inference.decoding import Token
from raytrain.serving.locks import FairLock, fast_thread_switching, interruptible
from raytrain.serving.reloader import ModelVersion
from raytrain.serving.replies import http_error_for
from raytrain.serving.requests import HttpError, InferenceRequest
from raytrain.tasks.chat import Chat
from raytrain.tasks.core import capabilities
from raytrain.tasks.core.generation import Generation
from raytrain.tasks.core.task import Task

ROUND_TOKENS = 4096
_REQUEST_TOKENS_IN_A_ROUND = 512
_TOKENS_FOR_A_BEAM = 16  # each has logits over the whole vocabulary, however short its prompt
_MAX_PADDING = 0.25
_NEW_TOKEN_BOUNDS = (8, 16, 32, 64, 128, 256, 512)
"""A lane generates one batch to its end before the next, so small requests are also parted by their new tokens."""
_FEW_TOKENS = 64
_SMALL_TURN_SECONDS = 0.2
_LONG_TURN_SECONDS = 0.02


@dataclass(frozen=True)
class InferenceResult:
    """A result holds a model's replies to one request, before they are put into an HTTP format."""

    replies: list[Any]
    truncated: list[int]
    """These are the numbers of the inputs that were cut."""
    tokens: int
    """This counts the tokens that the model read."""
    written: Sequence[Sequence[Token]] = ()
    """These are the tokens of each reply, if it was written a token at a time."""


@dataclass(eq=False)
class _Pending:
    """This is a request on its way through a lane, with the outputs that it has so far."""

    version: ModelVersion
    task: Task
    inference: InferenceRequest
    future: "asyncio.Future[InferenceResult]"
    items: list[Encoded] = field(default_factory=list)
    examples: list[Example] = field(default_factory=list)
    outputs: dict[int, Any] = field(default_factory=dict)


class _ExampleRef(NamedTuple):
    request: _Pending
    number: int


class Batcher:
    """A batcher runs the requests of all models in a replica. `on_batch` is told the size of each batch."""

    def __init__(self, on_batch: Callable[[int], None] = lambda size: None) -> None:
        self.model_lock = FairLock()
        self._on_batch = on_batch
        self._lanes: dict[tuple[str, int, int], _Lane] = {}

    async def answer(self, version: ModelVersion, inference: InferenceRequest) -> InferenceResult:
        """Run a request, raising only `HttpError`. If the caller is cancelled, the rest of its work is dropped."""
        lane = self._lane_for(version, inference)
        task = inference.task
        if isinstance(task, Generation):
            task = task.with_parameters(inference.parameters)
        future: asyncio.Future[InferenceResult] = asyncio.get_running_loop().create_future()
        lane.add(_Pending(version, task, inference, future))
        return await future

    def _lane_for(self, version: ModelVersion, inference: InferenceRequest) -> "_Lane":
        has_a_small_input = inference.size_class == 0
        length_class = bisect.bisect_left(_NEW_TOKEN_BOUNDS, inference.new_tokens) if has_a_small_input else 0
        key = version.saved.name, inference.size_class, length_class
        if key not in self._lanes:
            is_small = has_a_small_input and inference.new_tokens <= _FEW_TOKENS
            self._lanes[key] = _Lane(self.model_lock, self._on_batch, is_small)
        return self._lanes[key]


class _Lane:
    def __init__(self, model_lock: FairLock, on_batch: Callable[[int], None], is_small: bool) -> None:
        self._arrived: deque[_Pending] = deque()
        self._started: deque[_Pending] = deque()
        self._awake = threading.Event()
        self._model_lock = model_lock
        self._on_batch = on_batch
        self._is_small = is_small
        threading.Thread(target=self._work, daemon=True, name="batcher").start()

    def add(self, request: _Pending) -> None:
        self._arrived.append(request)
        self._awake.set()

    def _work(self) -> None:
        while True:
            self._awake.clear()
            if not (self._arrived or self._started):
                self._awake.wait()
            with nullcontext() if self._is_small else fast_thread_switching():
                self._round()

    def _round(self) -> None:
        arrived = [self._arrived.popleft() for _ in range(len(self._arrived))]
        for requests in _batchable_groups(request for request in arrived if not request.future.done()):
            self._together_or_alone(self._encode, requests)
        for requests in _batchable_groups(self._next_round()):
            self._together_or_alone(self._run, requests)

    def _together_or_alone(self, step: Callable[[list[_Pending]], None], requests: list[_Pending]) -> None:
        """Run a step for all the requests, and if that fails for each alone, so that only the culprit sees an error."""
        try:
            step(requests)
            return
        except BaseException as error:  # noqa: BLE001 - a panic in the tokenizer is no Exception, and the lane must go on
            if all(request.future.done() for request in requests):  # it was stopped halfway
                return
            if len(requests) == 1:
                _resolve([(requests[0], http_error_for(error, requests[0].version.saved.name))])
                return
        for request in requests:  # the exception is gone by now, and with it the memory of the batch that failed
            self._together_or_alone(step, [request])

    def _encode(self, requests: list[_Pending]) -> None:
        task = requests[0].task
        records = (record for request in requests for record in request.inference.records)
        items = (item for chunk in in_chunks(records, *EVALUATION_CHUNK) for item in task.encode(chunk))
        for request in requests:
            request.items = [next(items) for _ in request.inference.records]
            request.examples = [example for item in request.items for example in item.examples]
        for request in requests:
            cut = _truncated(request)
            if cut and not request.inference.may_truncate:
                _resolve([(request, too_long(task, cut[0]))])
            else:
                self._started.append(request)

    def _next_round(self) -> Iterator[_Pending]:
        tokens = 0
        while self._started and tokens < ROUND_TOKENS:
            request = self._started.popleft()
            if not request.future.done():
                tokens += sum(map(_cost, _next_examples(request)))
                yield request

    def _run(self, requests: list[_Pending]) -> None:
        task = requests[0].task
        module = requests[0].version.module
        turn_seconds = _SMALL_TURN_SECONDS if self._is_small else _LONG_TURN_SECONDS
        examples = [example for request in requests for example in _next_examples(request)]
        found: dict[_ExampleRef, Any] = {}

        def should_stop() -> bool:
            """Let other lanes have a turn, and then return whether nobody waits for these answers any more."""
            self._model_lock.yield_to_waiters(turn_seconds, module.device)
            return all(request.future.done() for request in requests)

        with self._model_lock, torch.no_grad():
            model = interruptible(module, should_stop)
            for batch in batches_of_similar_length(examples, _length):
                if should_stop():
                    return
                outputs = task.infer(model, [request.examples[n] for request, n in batch])
                found.update(zip(batch, outputs, strict=True))
                self._on_batch(len(batch))
        for (request, number), output in found.items():
            request.outputs[number] = output
        finished = [(each, _result_of(each)) for each in requests if len(each.outputs) == len(each.examples)]
        self._started.extend(each for each in requests if len(each.outputs) < len(each.examples))
        _resolve(finished)


def too_long(task: Task, number: int) -> HttpError:
    """Return the error for an input that would have to be cut."""
    limit = f"{task.context if isinstance(task, Chat) else task.tokenizer.max_length:,} tokens"
    if isinstance(task, Generation) and task.continues:
        limit += ", with those that it is to write"
    return HttpError(422, f"Input {number} is more than this model reads: {limit}.")


def batches_of_similar_length(items: Sequence[Any], length: Callable[[Any], int]) -> Iterator[list[Any]]:
    """Yield the items, longest first, in batches in which no item is mostly padding."""
    batch: list[Any] = []
    for item in sorted(items, key=length, reverse=True):
        if batch and length(item) + 4 < length(batch[0]) * (1 - _MAX_PADDING):
            yield batch
            batch = []
        batch.append(item)
    if batch:
        yield batch


def _length(example: _ExampleRef) -> int:
    return len(example.request.examples[example.number]["input_ids"])


def _cost(example: _ExampleRef) -> int:
    beams = example.request.inference.beams
    return beams * (_length(example) + _TOKENS_FOR_A_BEAM) if beams else _length(example)


def _next_examples(request: _Pending) -> Iterator[_ExampleRef]:
    """Yield the examples that this request has in the next round."""
    tokens = 0
    for number in range(len(request.outputs), len(request.examples)):
        example = _ExampleRef(request, number)
        yield example
        tokens += _cost(example)
        if tokens >= _REQUEST_TOKENS_IN_A_ROUND:
            return


def _batchable_groups(requests: Iterator[_Pending]) -> list[list[_Pending]]:
    groups = defaultdict(list)
    for request in requests:
        parameters = request.task.parameters if isinstance(request.task, Generation) else None
        groups[id(request.version), type(request.task), parameters].append(request)
    return list(groups.values())


def _truncated(request: _Pending) -> list[int]:
    return [number for number, item in enumerate(request.items) if item.truncated]


def _result_of(request: _Pending) -> InferenceResult:
    outputs = (request.outputs[n] for n in range(len(request.examples)))
    parameters = request.inference.parameters
    replies = [
        capabilities.reply(request.task, item, [next(outputs) for _ in item.examples], parameters)
        for item in request.items
    ]
    return InferenceResult(replies, _truncated(request), sum(len(example["input_ids"]) for example in request.examples))


def _resolve(outcomes: Sequence[tuple[_Pending, InferenceResult | HttpError]]) -> None:
    """Hand each request its result or its error, on the thread of the event loop."""

    def on_the_loop() -> None:
        for request, outcome in outcomes:
            if request.future.done():
                continue
            if isinstance(outcome, HttpError):
                request.future.set_exception(outcome)
            else:
                request.future.set_result(outcome)

    if outcomes:
        first, _ = outcomes[0]
        first.future.get_loop().call_soon_threadsafe(on_the_loop)
