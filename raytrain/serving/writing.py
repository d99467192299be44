"""Requests whose texts are written a token at a time, by one thread for each version of a model."""

import asyncio
import threading
from collections.abc import AsyncIterator, Callable
from dataclasses import dataclass, field
from typing import Any

from raytrain.data.records import Encoded
from raytrain.inference.continuous import ContinuousBatch
from raytrain.inference.decoding import Draft, Token
from raytrain.serving.batching import InferenceResult, too_long
from raytrain.serving.locks import FairLock
from raytrain.serving.reloader import ModelVersion
from raytrain.serving.replies import http_error_for
from raytrain.serving.requests import HttpError, InferenceRequest
from raytrain.tasks.completion import Completion


@dataclass(frozen=True)
class Writing:
    """A request's texts on their way."""

    tokens: AsyncIterator[tuple[int, Token]]
    """Each token, after the number of the input that it answers."""
    prompt_tokens: int
    truncated: list[int]
    cancel: Callable[[], None] = lambda: None
    drafts: list[Draft] = field(default_factory=list)

    @classmethod
    def of(cls, result: InferenceResult) -> "Writing":
        """Return texts that were written whole, as by a beam search. Each stands as one token."""

        async def tokens() -> AsyncIterator[tuple[int, Token]]:
            for number, reply in enumerate(result.replies):
                details = reply["details"]
                yield number, Token(0, reply["generated_text"], details["generated_tokens"], details["finish_reason"])

        return cls(tokens(), result.tokens, result.truncated)

    async def result(self, inference: InferenceRequest) -> InferenceResult:
        """Wait for the texts' ends, and return the replies that the task gives for them."""
        written: list[list[Token]] = [[] for _ in self.drafts]
        async for number, token in self.tokens:
            written[number].append(token)
        task: Any = inference.task
        replies = [task.reply(draft.item, [draft.generated], inference.parameters) for draft in self.drafts]
        return InferenceResult(replies, self.truncated, self.prompt_tokens, written)


class Writers:
    """The writers of a replica. They take turns with its other threads between two passes."""

    def __init__(self, model_lock: FairLock, budget_bytes: int, on_batch: Callable[[int], None]) -> None:
        self._model_lock = model_lock
        self._budget_bytes = budget_bytes
        self._on_batch = on_batch
        self._lock = threading.Lock()
        self._at_work: dict[int, _Writer] = {}

    def start(self, version: ModelVersion, inference: InferenceRequest, items: list[Encoded]) -> Writing:
        """Begin a request's texts. The caller must call `cancel` in the end, whether or not they were finished."""
        assert isinstance(inference.task, Completion)
        task = inference.task.with_parameters(inference.parameters)
        truncated = [number for number, item in enumerate(items) if item.truncated]
        if truncated and not inference.may_truncate:
            raise too_long(task, truncated[0])
        drafts = [Draft(task, item, version.module, inference.likeliest or 0) for item in items]
        most = ContinuousBatch(version.module, self._budget_bytes).budget_tokens // 2
        if (needed := max(draft.prompt_length + draft.room for draft in drafts)) > most:
            raise HttpError(
                413,
                f"A prompt and its new tokens come to {needed:,}, and half of the service's cache_megabytes holds "
                f"{most:,}. Ask for fewer tokens.",
            )
        loop = asyncio.get_running_loop()
        queue: asyncio.Queue[tuple[int, Token | HttpError]] = asyncio.Queue()

        def sender(number: int) -> Callable[[Token | HttpError], object]:
            return lambda outcome: loop.call_soon_threadsafe(queue.put_nowait, (number, outcome))

        async def tokens() -> AsyncIterator[tuple[int, Token]]:
            left = len(drafts)
            while left:
                number, outcome = await queue.get()
                if isinstance(outcome, HttpError):
                    raise outcome
                left -= outcome.finish is not None
                yield number, outcome

        with self._lock:
            writer = self._at_work.get(id(version))
            if writer is None:
                writer = self._at_work[id(version)] = _Writer(
                    version, ContinuousBatch(version.module, self._budget_bytes)
                )
                threading.Thread(target=self._work, args=[writer], daemon=True, name="writer").start()
            writer.senders |= {draft: sender(number) for number, draft in enumerate(drafts)}
            writer.arrived += drafts

        def cancel() -> None:
            with self._lock:
                writer.cancelled += drafts

        return Writing(tokens(), sum(draft.prompt_length for draft in drafts), truncated, cancel, drafts)

    def _work(self, writer: "_Writer") -> None:
        while self._has_work(writer):
            with self._model_lock:
                outcomes = writer.batch.step()
            if outcomes:
                self._on_batch(len(outcomes))
            for draft, outcome in outcomes:
                sent = http_error_for(outcome, writer.version.saved.name) if isinstance(outcome, Exception) else outcome
                writer.senders[draft](sent)

    def _has_work(self, writer: "_Writer") -> bool:
        """Take in what has come and gone. A writer with nothing to do ends, and lets go of its version."""
        with self._lock:
            for draft in writer.arrived:
                writer.batch.add(draft)
            writer.batch.drop(writer.cancelled)
            for draft in writer.cancelled:
                writer.senders.pop(draft, None)
            writer.arrived, writer.cancelled = [], []
            if not len(writer.batch):
                del self._at_work[id(writer.version)]
            return bool(len(writer.batch))


@dataclass(eq=False)
class _Writer:
    version: ModelVersion
    batch: ContinuousBatch
    senders: dict[Draft, Callable[[Token | HttpError], object]] = field(default_factory=dict)
    arrived: list[Draft] = field(default_factory=list)
    cancelled: list[Draft] = field(default_factory=list)
