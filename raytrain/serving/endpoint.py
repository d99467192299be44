"""The HTTP routes of one replica."""

import asyncio
import gc
import hmac
import importlib.metadata
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from fastapi import Depends, FastAPI, Request, Response
from fastapi.security import HTTPBearer
from prometheus_client import CONTENT_TYPE_LATEST
from starlette.requests import ClientDisconnect

from raytrain.config.service import Service
from raytrain.serving import hugging_face, openai
from raytrain.serving.batching import Batcher
from raytrain.serving.locks import long_work
from raytrain.serving.metrics import Metrics, MetricsStoreProtocol
from raytrain.serving.reloader import ModelReloader, ModelVersion
from raytrain.serving.replies import as_json, http_error_for, in_pieces
from raytrain.serving.requests import SMALL_BYTES, HttpError, InferenceRequest
from raytrain.storage.location import digest
from raytrain.tasks.core import capabilities

T = TypeVar("T")

_POST_SECONDS = 2
_REFUSALS = {
    401: "The bearer token is missing or wrong.",
    404: "There is no such model.",
    408: "The body did not arrive in time.",
    413: "The body, the list of inputs or what is to be written is too long.",
    422: "The body is not what this model takes.",
    429: "The queue is full.",
    500: "The server failed.",
    503: "The server ran out of memory.",
}
_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 408: {"Connection": "close"}}
_HEADERS |= {status: {"Retry-After": "1"} for status in (429, 503)}
_LIMITS = {"max_body", "max_inputs", "max_queue", "max_written", "upload_timeout", "long_texts"}


@dataclass
class _Visit:
    """What the metrics are told of a request."""

    model: str = ""
    inputs: int = 0


class Endpoint:
    def __init__(
        self,
        service: Service,
        shelf: Path,
        token: str | None = None,
        replica: str = "0",
        board: MetricsStoreProtocol | None = None,
    ) -> None:
        self._service, self._token, self._held = service, token, 0
        gc.freeze()  # a long text sets off full collections, and each would stop all threads to go through the imports
        device = "cpu" if service.gpus == 0 else None
        self._slots = {
            name: ModelReloader(source, shelf / digest([name, source]), device, service.threads)
            for name, source in service.models.items()
        }
        self._metrics = Metrics(replica, board, lambda: self._held)
        self._batcher = Batcher(self._metrics.batch_size.observe)
        self._closed = threading.Event()
        self._every(_POST_SECONDS, self._metrics.post)
        for name, slot in self._slots.items():
            self._metrics.watch_model(name, partial(_is_stale, slot))
            self._every(service.watch, slot.refresh)

    def app(self) -> FastAPI:
        app = FastAPI(title="raytrain", version=importlib.metadata.version("raytrain"), redoc_url=None)
        app.add_exception_handler(HttpError, _refused)
        guarded: dict[str, Any] = {"dependencies": [Depends(HTTPBearer(auto_error=False))] * bool(self._token)}
        content = {"application/json": {"schema": hugging_face.SCHEMA}}
        app.post(
            "/models/{name}",
            responses={status: {"description": text} for status, text in _REFUSALS.items()},
            openapi_extra={"requestBody": {"required": True, "content": content}},
            **guarded,
        )(self.predict)
        for path, route in {"/v1/embeddings": self.embeddings, "/v1/completions": self.completions}.items():
            app.post(path, **guarded)(route)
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
        with self._admitted(request) as visit:
            self._name(name, visit)
            body = await self._body(request)
            with self._in_the_queue(name) as version:
                parse = partial(hugging_face.HuggingFaceCall.parse, body, version.trained, self._service)
                call = await _aside(parse, len(body) > SMALL_BYTES)
                return await self._answer(version, call, call.question, visit)

    async def embeddings(self, request: Request) -> Response:
        """A retrieval model's vectors, in OpenAI's format."""
        return await self._as_openai(openai.Embeddings, request)

    async def completions(self, request: Request) -> Response:
        """What a model writes after a prompt, in OpenAI's format."""
        return await self._as_openai(openai.Completions, request)

    async def names(self, request: Request) -> Response:
        """The models, in OpenAI's format."""
        self._admit(request)
        return _json({"object": "list", "data": list(map(openai.entry_for, self._slots))})

    async def name(self, name: str, request: Request) -> Response:
        """One model, in OpenAI's format."""
        self._admit(request)
        self._name(name, _Visit())
        return _json(openai.entry_for(name))

    async def models(self, request: Request) -> Response:
        """Each model's task, labels and hash, and the limits on a request."""
        self._admit(request)
        limits = self._service.model_dump(include=_LIMITS)
        return _json({"models": [_describe(name, slot) for name, slot in self._slots.items()], "limits": limits})

    def metrics(self, request: Request) -> Response:
        """Prometheus metrics of every replica."""
        self._admit(request)
        return Response(self._metrics.of_all_replicas(), media_type=CONTENT_TYPE_LATEST)

    async def health(self) -> Response:
        """A replica is alive."""
        return _json({"status": "ok"})

    async def ready(self) -> Response:
        """A replica has its models and room in its queue; otherwise 503."""
        full = self._held >= self._service.max_queue
        return _json({"status": "busy" if full else "ready"}, 503 if full else 200)

    async def _as_openai(self, kind: type[openai.OpenAiCall], request: Request) -> Response:
        with self._admitted(request) as visit:
            body = await self._body(request)
            call = await _aside(partial(kind.parse, body), len(body) > SMALL_BYTES)
            self._name(call.model, visit)
            with self._in_the_queue(call.model) as version:
                ask = partial(call.question, version.trained, self._service, len(body))
                return await self._answer(version, call, await _aside(ask, len(body) > SMALL_BYTES), visit)

    @contextmanager
    def _admitted(self, request: Request) -> Iterator[_Visit]:
        began, visit = time.perf_counter(), _Visit()
        try:
            self._admit(request)
            yield visit
        except Exception as error:  # noqa: BLE001 - the web server would log its message, which may quote a text
            refusal = http_error_for(error, visit.model)
            self._metrics.count(visit.model, refusal.status)
            raise refusal from None
        self._metrics.count(visit.model, 200, visit.inputs, time.perf_counter() - began)

    def _name(self, name: str, visit: _Visit) -> None:
        if name not in self._slots:
            raise HttpError(404, f"There is no such model. This service has: {', '.join(self._slots)}.")
        visit.model = name

    @contextmanager
    def _in_the_queue(self, name: str) -> Iterator[ModelVersion]:
        """Only a request that has all arrived takes a place. It keeps its version, even if another is swapped in."""
        if self._held >= self._service.max_queue:
            raise HttpError(429, "The queue is full. Try again shortly.")
        self._held += 1
        try:
            yield self._slots[name].version
        finally:
            self._held -= 1

    async def _answer(
        self,
        version: ModelVersion,
        call: hugging_face.HuggingFaceCall | openai.OpenAiCall,
        question: InferenceRequest,
        visit: _Visit,
    ) -> Response:
        answered = await self._batcher.answer(version, question)
        visit.inputs, headers = len(question.records), {"X-Model-Hash": version.hash}
        if answered.truncated:
            headers["X-Truncated"] = ",".join(map(str, answered.truncated))
        body = await _aside(lambda: b"".join(in_pieces(call.reply(answered))), question.size > 0)
        if getattr(call, "stream", False):  # the whole text comes in one event
            return Response(b"data: %b\n\ndata: [DONE]\n\n" % body, 200, headers, "text/event-stream")
        return Response(body, 200, headers, "application/json")

    def _admit(self, request: Request) -> None:
        if self._token:
            scheme, _, given = request.headers.get("authorization", "").partition(" ")
            if scheme.lower() != "bearer" or not hmac.compare_digest(given.encode("latin-1"), self._token.encode()):
                raise HttpError(401, _REFUSALS[401])

    async def _body(self, request: Request) -> bytes:
        limit, body = self._service.max_body, bytearray()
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


async def _aside(work: Callable[[], T], is_long: bool) -> T:
    """Long work goes to another thread, since every request waits while the event loop is busy."""
    return await asyncio.to_thread(long_work()(work)) if is_long else work()


def _is_stale(slot: ModelReloader) -> bool:
    return slot.problem is not None


def _describe(name: str, slot: ModelReloader) -> dict[str, Any]:
    version = slot.version
    task, description = version.trained.task, version.trained.description
    runtime = f"onnxruntime {description.onnx}" if description.onnx else f"pytorch {version.module.device.type}"
    about = {"name": name, "task": description.task, "hash": version.hash, "runtime": runtime}
    return about | {
        "parameters": list(capabilities.parameters_class(task).model_fields),
        "max_length": task.tokenizer.max_length,
        "labels": task.labels,
        "problem": slot.problem,
    }


async def _refused(request: Request, refusal: Any) -> Response:
    plain = {"error": str(refusal)}, refusal.status
    content, status = openai.error_of(refusal) if request.scope["route"].path.startswith("/v1/") else plain
    return _json(content, status, _HEADERS.get(status))


def _json(content: Any, status: int = 200, headers: dict[str, str] | None = None) -> Response:
    return Response(as_json(content), status, headers, "application/json")
