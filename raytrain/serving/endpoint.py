"""The HTTP routes of one replica."""

import hmac
import importlib.metadata
import json
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from fastapi import Depends, FastAPI, Request, Response
from fastapi.security import HTTPBearer
from prometheus_client import CONTENT_TYPE_LATEST
from starlette.requests import ClientDisconnect

from raytrain.config.service import Service
from raytrain.serving import openai
from raytrain.serving.batching import Answered, Batcher
from raytrain.serving.metrics import Board, Metrics
from raytrain.serving.requests import SCHEMA, Question, Refusal, parse, reply_to
from raytrain.serving.versions import Slot, Version, log
from raytrain.storage.location import digest, without_nan

_POST_SECONDS = 2
_REFUSALS = {
    401: "The bearer token is missing or wrong.",
    404: "There is no such model.",
    413: "The body, or the list of inputs, is too long.",
    422: "The body is not what this model takes.",
    429: "The queue is full.",
}
_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}


@dataclass
class _Visit:
    """What the metrics are told of a request."""

    model: str = ""
    inputs: int = 0


class Endpoint:
    def __init__(
        self, service: Service, shelf: Path, token: str | None = None, replica: str = "0", board: Board | None = None
    ) -> None:
        self._service, self._token, self._held = service, token, 0
        device = "cpu" if service.gpus == 0 else None
        self._slots = {
            name: Slot(source, shelf / digest([name, source]), device, service.threads)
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
        app.add_exception_handler(Refusal, _refused)
        guarded: dict[str, Any] = {"dependencies": [Depends(HTTPBearer(auto_error=False))] * bool(self._token)}
        app.post(
            "/models/{name}",
            responses={status: {"description": text} for status, text in _REFUSALS.items()},
            openapi_extra={"requestBody": {"required": True, "content": {"application/json": {"schema": SCHEMA}}}},
            **guarded,
        )(self.predict)
        for path, route in {"/v1/embeddings": self.embeddings, "/v1/completions": self.completions}.items():
            app.post(path, **guarded)(route)
        app.get("/v1/models", **guarded)(self.names)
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
            version = self._version(name, visit)
            question = parse(await self._body(request), version.trained, self._service.max_inputs)
            answered, headers = await self._answer(version, question, visit)
            return _json(reply_to(question, answered.replies), headers=headers)

    async def embeddings(self, request: Request) -> Response:
        """A retrieval model's vectors, in OpenAI's format."""
        return await self._as_openai(openai.Embeddings, request)

    async def completions(self, request: Request) -> Response:
        """What a model writes after a prompt, in OpenAI's format."""
        return await self._as_openai(openai.Completions, request)

    async def names(self, request: Request) -> Response:
        """The models, in OpenAI's format."""
        self._admit(request)
        return _json(openai.listing(list(self._slots)))

    async def models(self, request: Request) -> Response:
        """Each model's task, labels and hash, and the limits on a request."""
        self._admit(request)
        limits = self._service.model_dump(include={"max_body", "max_inputs", "max_queue"})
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

    async def _as_openai(self, kind: type[openai.Call], request: Request) -> Response:
        with self._admitted(request) as visit:
            call = kind.parse(await self._body(request))
            version = self._version(call.model, visit)
            question = call.question(version.trained, self._service.max_inputs)
            answered, headers = await self._answer(version, question, visit)
            if getattr(call, "stream", False):
                return Response(openai.as_events(call.reply(answered)), 200, headers, "text/event-stream")
            return _json(call.reply(answered), headers=headers)

    @contextmanager
    def _admitted(self, request: Request) -> Iterator[_Visit]:
        began, visit = time.perf_counter(), _Visit()
        self._held += 1
        try:
            self._admit(request)
            yield visit
        except Refusal as refusal:
            self._metrics.count(visit.model, refusal.status)
            raise
        finally:
            self._held -= 1
        self._metrics.count(visit.model, 200, visit.inputs, time.perf_counter() - began)

    def _version(self, name: str, visit: _Visit) -> Version:
        """The request keeps it to the end, even if another is swapped in meanwhile."""
        if name not in self._slots:
            raise Refusal(404, f"There is no such model. This service has: {', '.join(self._slots)}.")
        visit.model = name
        if self._held > self._service.max_queue:
            raise Refusal(429, "The queue is full. Try again shortly.")
        return self._slots[name].version

    async def _answer(self, version: Version, question: Question, visit: _Visit) -> tuple[Answered, dict[str, str]]:
        try:
            answered = await self._batcher.answer(version, question)
        except Exception as error:  # noqa: BLE001 - its message may quote the text, so only its place is logged
            frames = "".join(traceback.format_tb(error.__traceback__))
            log.error("%s raised %s at:\n%s", version.trained.name, type(error).__name__, frames)
            raise Refusal(422, f"The model could not process these inputs ({type(error).__name__}).") from None
        visit.inputs, headers = len(question.records), {"X-Model-Hash": version.hash}
        return answered, headers | (
            {"X-Truncated": ",".join(map(str, answered.truncated))} if answered.truncated else {}
        )

    def _admit(self, request: Request) -> None:
        if self._token:
            scheme, _, given = request.headers.get("authorization", "").partition(" ")
            if scheme.lower() != "bearer" or not hmac.compare_digest(given.encode("latin-1"), self._token.encode()):
                raise Refusal(401, _REFUSALS[401])

    async def _body(self, request: Request) -> bytes:
        limit, body = self._service.max_body, bytearray()
        declared = int(request.headers.get("content-length", 0))
        try:
            if declared <= limit:
                async for part in request.stream():
                    body += part
                    if len(body) > limit:
                        break
        except ClientDisconnect:
            raise Refusal(422, "The body did not all arrive.") from None
        if max(declared, len(body)) > limit:
            raise Refusal(413, f"The body is over {limit:,} bytes.")
        return bytes(body)

    def _every(self, seconds: float, action: Callable[[], None]) -> None:
        def repeat() -> None:
            while not self._closed.wait(seconds):
                action()

        if seconds:
            threading.Thread(target=repeat, daemon=True).start()


def _is_stale(slot: Slot) -> bool:
    return slot.problem is not None


def _describe(name: str, slot: Slot) -> dict[str, Any]:
    version = slot.version
    task, description = version.trained.task, version.trained.description
    runtime = f"onnxruntime {description.onnx}" if description.onnx else f"pytorch {version.module.device.type}"
    about = {"name": name, "task": description.task, "hash": version.hash, "runtime": runtime}
    return about | {
        "parameters": list(task.Parameters.model_fields),
        "max_length": task.tokenizer.max_length,
        "labels": task.labels,
        "problem": slot.problem,
    }


async def _refused(request: Request, refusal: Any) -> Response:
    plain = {"error": str(refusal)}, refusal.status
    content, status = openai.error_of(refusal) if request.scope["route"].path.startswith("/v1/") else plain
    return _json(content, status, _HEADERS.get(status))


def _json(content: Any, status: int = 200, headers: dict[str, str] | None = None) -> Response:
    try:
        text = json.dumps(content, allow_nan=False)
    except ValueError:
        text = json.dumps(without_nan(content))
    return Response(text, status, headers, "application/json")
