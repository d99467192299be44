"""The HTTP routes of one replica."""

import asyncio
import gc
import hmac
import importlib.metadata
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from fastapi import Depends, FastAPI, Request, Response
from fastapi.security import HTTPBearer
from prometheus_client import CONTENT_TYPE_LATEST
from starlette.requests import ClientDisconnect

from raytrain.config.service import Service
from raytrain.inference.decoding import writes_token_by_token
from raytrain.kernels.sequences import takes_sequences
from raytrain.serving import hugging_face, openai
from raytrain.serving.batching import Batcher
from raytrain.serving.chat import ChatCompletions
from raytrain.serving.locks import fast_thread_switching
from raytrain.serving.metrics import Metrics, MetricsStoreProtocol
from raytrain.serving.reloader import ModelReloader, ModelVersion
from raytrain.serving.replies import as_json, http_error_for, json_chunks
from raytrain.serving.requests import SMALL_BYTES, HttpError, InferenceRequest
from raytrain.serving.streams import EventStream, unless_the_client_leaves
from raytrain.serving.writing import Writers, Writing
from raytrain.storage.location import digest
from raytrain.tasks.core import capabilities
from raytrain.tasks.core.generation import Generation

T = TypeVar("T")

_METRICS_SECONDS = 2
_ERRORS = {
    401: "The bearer token is missing or wrong.",
    404: "There is no such model.",
    408: "The body did not arrive in time.",
    413: "The body, the list of inputs or what is to be written is too long.",
    422: "The body is not what this model takes.",
    429: "The queue is full.",
    500: "The server failed.",
    503: "The server ran out of memory.",
}
_HEADERS = {
    401: {"WWW-Authenticate": "Bearer"},
    408: {"Connection": "close"},
    429: {"Retry-After": "1"},
    503: {"Retry-After": "1"},
}
_LIMITS = {"max_body", "max_inputs", "max_queue", "max_written", "upload_timeout", "long_texts", "cache_megabytes"}


@dataclass
class _RequestInfo:
    """This collects what the metrics are told about a request."""

    model: str = ""
    inputs: int = 0


class Endpoint:
    """An endpoint loads a service's models, keeps them up to date and answers HTTP requests with them.

    The docstrings of the routes are shown on the API's page, and their names make its operation ids.
    """

    def __init__(
        self,
        service: Service,
        cache_dir: Path,
        token: str | None = None,
        replica: str = "0",
        metrics_store: MetricsStoreProtocol | None = None,
    ) -> None:
        self._service = service
        self._token = token
        self._queued = 0
        gc.freeze()  # a long text sets off full collections, and each would stop all threads to go through the imports
        device = "cpu" if service.gpus == 0 else None
        self._reloaders = {
            name: ModelReloader(source, cache_dir / digest([name, source]), device, service.threads)
            for name, source in service.models.items()
        }
        self._metrics = Metrics(replica, metrics_store, lambda: self._queued)
        self._batcher = Batcher(self._metrics.batch_size.observe)
        budget = (service.cache_megabytes << 20) // len(service.models)
        self._writers = Writers(self._batcher.model_lock, budget, self._metrics.batch_size.observe)
        self._closed = threading.Event()
        self._every(_METRICS_SECONDS, self._metrics.post)
        for name, reloader in self._reloaders.items():
            self._metrics.watch_model(name, partial(_is_stale, reloader))
            self._every(service.watch, reloader.refresh)

    def app(self) -> FastAPI:
        app = FastAPI(title="raytrain", version=importlib.metadata.version("raytrain"), redoc_url=None)
        app.add_exception_handler(HttpError, _error_response)
        guarded: dict[str, Any] = {"dependencies": [Depends(HTTPBearer(auto_error=False))] if self._token else []}
        content = {"application/json": {"schema": hugging_face.SCHEMA}}
        app.post(
            "/models/{name}",
            responses={status: {"description": text} for status, text in _ERRORS.items()},
            openapi_extra={"requestBody": {"required": True, "content": content}},
            **guarded,
        )(self.predict)
        app.post("/v1/embeddings", **guarded)(self.embeddings)
        app.post("/v1/completions", **guarded)(self.completions)
        app.post("/v1/chat/completions", **guarded)(self.chat)
        app.post("/models/{name}/v1/chat/completions", **guarded)(self.chat_with)
        app.get("/v1/models", **guarded)(self.names)
        app.get("/v1/models/{name}", **guarded)(self.name)
        app.get("/models", **guarded)(self.models)
        app.get("/metrics", **guarded)(self.metrics)
        app.get("/health")(self.health)
        app.get("/ready")(self.ready)
        return app

    def close(self) -> None:
        self._closed.set()

    async def predict(self, name: str, request: Request) -> Response:
        """Answer one text, or a list of them, in the Hugging Face inference format."""
        with ExitStack() as held:
            info = held.enter_context(self._tracked(request))
            self._check_model(name, info)
            body = await self._body(request)
            version = held.enter_context(self._in_the_queue(name))
            parse = partial(hugging_face.HuggingFaceCall.parse, body, version.saved, self._service)
            call = await _off_the_loop(parse, len(body) > SMALL_BYTES)
            info.inputs = len(call.inference.records)
            return await self._answer(request, version, call, call.inference, held)

    async def embeddings(self, request: Request) -> Response:
        """Return a retrieval model's vectors, in OpenAI's format."""
        return await self._as_openai(openai.Embeddings, request)

    async def completions(self, request: Request) -> Response:
        """Return what a model writes after a prompt, in OpenAI's format."""
        return await self._as_openai(openai.Completions, request)

    async def chat(self, request: Request) -> Response:
        """Return a model's next turn in a conversation, in OpenAI's format."""
        return await self._as_openai(ChatCompletions, request)

    async def chat_with(self, name: str, request: Request) -> Response:
        """Do the same at the address that Hugging Face's client makes from a model's."""
        return await self._as_openai(ChatCompletions, request, name)

    async def names(self, request: Request) -> Response:
        """List the models, in OpenAI's format."""
        self._authorize(request)
        return _json({"object": "list", "data": list(map(openai.model_entry, self._reloaders))})

    async def name(self, name: str, request: Request) -> Response:
        """Describe one model, in OpenAI's format."""
        self._authorize(request)
        self._check_model(name, _RequestInfo())
        return _json(openai.model_entry(name))

    async def models(self, request: Request) -> Response:
        """Return each model's task, labels and hash, and the limits on a request."""
        self._authorize(request)
        limits = self._service.model_dump(include=_LIMITS)
        return _json(
            {"models": [_describe(name, reloader) for name, reloader in self._reloaders.items()], "limits": limits}
        )

    def metrics(self, request: Request) -> Response:
        """Return the Prometheus metrics of every replica."""
        self._authorize(request)
        return Response(self._metrics.of_all_replicas(), media_type=CONTENT_TYPE_LATEST)

    async def health(self) -> Response:
        """Answer 200 as long as the replica is alive."""
        return _json({"status": "ok"})

    async def ready(self) -> Response:
        """Answer 200 if the replica has its models and room in its queue, and 503 otherwise."""
        full = self._queued >= self._service.max_queue
        return _json({"status": "busy" if full else "ready"}, 503 if full else 200)

    async def _as_openai(self, kind: type[openai.OpenAiCall], request: Request, name: str | None = None) -> Response:
        with ExitStack() as held:
            info = held.enter_context(self._tracked(request))
            body = await self._body(request)
            call = await _off_the_loop(partial(kind.parse, body, name), len(body) > SMALL_BYTES)
            self._check_model(call.model, info)
            version = held.enter_context(self._in_the_queue(call.model))
            make_request = partial(call.inference_request, version.saved, self._service, len(body))
            inference = await _off_the_loop(make_request, len(body) > SMALL_BYTES)
            info.inputs = len(inference.records)
            return await self._answer(request, version, call, inference, held)

    @contextmanager
    def _tracked(self, request: Request) -> Iterator[_RequestInfo]:
        """Authorize a request, count it in the metrics, and turn any exception into an `HttpError`."""
        began = time.perf_counter()
        info = _RequestInfo()
        try:
            self._authorize(request)
            yield info
        except Exception as error:  # noqa: BLE001 - the web server would log its message, which may quote a text
            http_error = http_error_for(error, info.model)
            self._metrics.count(info.model, http_error.status)
            raise http_error from None
        self._metrics.count(info.model, 200, info.inputs, time.perf_counter() - began)

    def _check_model(self, name: str, info: _RequestInfo) -> None:
        if name not in self._reloaders:
            raise HttpError(404, f"There is no such model. This service has: {', '.join(self._reloaders)}.")
        info.model = name

    @contextmanager
    def _in_the_queue(self, name: str) -> Iterator[ModelVersion]:
        """Hold a place in the queue for a request whose body has arrived.

        The request keeps the version that is yielded, even if another is swapped in.
        """
        if self._queued >= self._service.max_queue:
            raise HttpError(429, "The queue is full. Try again shortly.")
        self._queued += 1
        try:
            yield self._reloaders[name].version
        finally:
            self._queued -= 1

    async def _answer(
        self,
        request: Request,
        version: ModelVersion,
        call: hugging_face.HuggingFaceCall | openai.OpenAiCall,
        inference: InferenceRequest,
        held: ExitStack,
    ) -> Response:
        """`held` has all that the request holds. A stream takes that over, since it outlasts this call."""
        writing = await self._start_writing(version, inference, held)
        if inference.stream and writing:
            headers = _headers(version, writing.truncated)
            return EventStream(call.events(inference, writing), call.word_error, headers, held.pop_all())
        answering = writing.result(inference) if writing else self._batcher.answer(version, inference)
        # Any other answer is too quick to be worth watching for its client.
        result = await (unless_the_client_leaves(request.receive, answering) if inference.beams else answering)
        headers = _headers(version, result.truncated)
        if inference.stream:
            return EventStream(call.events(inference, Writing.of(result)), call.word_error, headers, held.pop_all())
        worded = partial(call.reply, inference, result)
        body = await _off_the_loop(lambda: b"".join(json_chunks(worded())), inference.size_class > 0)
        return Response(body, 200, headers, "application/json")

    async def _start_writing(
        self, version: ModelVersion, inference: InferenceRequest, held: ExitStack
    ) -> Writing | None:
        """Begin to write a token at a time, or return None for a request that is better answered in a lane's batch."""
        task = inference.task
        if isinstance(task, Generation):
            task = task.with_parameters(inference.parameters)
        if not writes_token_by_token(task, version.module):
            if inference.likeliest is not None:
                raise HttpError(422, "logprobs are given only by a causal model that has one beam.")
            return None
        if not (inference.stream or inference.likeliest is not None or takes_sequences(version.module, 1)):
            return None
        items = await _off_the_loop(partial(task.encode, inference.records), inference.size_class > 0)
        writing = self._writers.start(version, inference, items)
        held.callback(writing.cancel)
        return writing

    def _authorize(self, request: Request) -> None:
        if self._token:
            scheme, _, given = request.headers.get("authorization", "").partition(" ")
            if scheme.lower() != "bearer" or not hmac.compare_digest(given.encode("latin-1"), self._token.encode()):
                raise HttpError(401, _ERRORS[401])

    async def _body(self, request: Request) -> bytes:
        limit = self._service.max_body
        body = bytearray()
        declared = int(request.headers.get("content-length", 0))
        try:
            if declared <= limit:
                async with asyncio.timeout(self._service.upload_timeout):
                    async for part in request.stream():
                        body += part
                        if len(body) > limit:
                            break
        except TimeoutError:
            raise HttpError(408, f"The body did not arrive within {self._service.upload_timeout:g} s.") from None
        except ClientDisconnect:
            raise HttpError(422, "The body did not all arrive.") from None
        if max(declared, len(body)) > limit:
            raise HttpError(413, f"The body is over {limit:,} bytes.")
        return bytes(body)

    def _every(self, seconds: float, action: Callable[[], None]) -> None:
        def repeat() -> None:
            while not self._closed.wait(seconds):
                action()

        if seconds:
            threading.Thread(target=repeat, daemon=True).start()


async def _off_the_loop(work: Callable[[], T], is_long: bool) -> T:
    """Run the work, on another thread if it is long, since every request waits while the event loop is busy."""

    def work_and_share_the_interpreter() -> T:
        with fast_thread_switching():
            return work()

    return await asyncio.to_thread(work_and_share_the_interpreter) if is_long else work()


def _headers(version: ModelVersion, truncated: list[int]) -> dict[str, str]:
    return {"X-Model-Hash": version.hash} | ({"X-Truncated": ",".join(map(str, truncated))} if truncated else {})


def _is_stale(reloader: ModelReloader) -> bool:
    return reloader.problem is not None


def _describe(name: str, reloader: ModelReloader) -> dict[str, Any]:
    version = reloader.version
    task = version.saved.task
    metadata = version.saved.metadata
    runtime = f"onnxruntime {metadata.onnx}" if metadata.onnx else f"pytorch {version.module.device.type}"
    return {
        "name": name,
        "task": metadata.task,
        "hash": version.hash,
        "runtime": runtime,
        "parameters": list(capabilities.parameters_class(task).model_fields),
        "max_length": task.tokenizer.max_length,
        "labels": task.labels,
        "problem": reloader.problem,
    }


async def _error_response(request: Request, http_error: Any) -> Response:
    if "/v1/" in request.scope["route"].path:
        content, status = openai.error_body(http_error)
    else:
        content, status = {"error": str(http_error)}, http_error.status
    return _json(content, status, _HEADERS.get(status))


def _json(content: Any, status: int = 200, headers: dict[str, str] | None = None) -> Response:
    return Response(as_json(content), status, headers, "application/json")
