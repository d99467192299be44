"""The HTTP routes of one replica."""

import hmac
import importlib.metadata
import json
import threading
import time
import traceback
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from fastapi import Depends, FastAPI, Request, Response
from fastapi.security import HTTPBearer
from prometheus_client import CONTENT_TYPE_LATEST
from starlette.requests import ClientDisconnect

from raytrain.config.service import Service
from raytrain.serving.batching import Batcher
from raytrain.serving.metrics import Board, Metrics
from raytrain.serving.requests import SCHEMA, Refusal, parse
from raytrain.serving.versions import Slot, log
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
        app.add_exception_handler(Refusal, lambda _, refusal: _refused(refusal))
        guarded: dict[str, Any] = {"dependencies": [Depends(HTTPBearer(auto_error=False))] * bool(self._token)}
        app.post(
            "/models/{name}",
            responses={status: {"description": text} for status, text in _REFUSALS.items()},
            openapi_extra={"requestBody": {"required": True, "content": {"application/json": {"schema": SCHEMA}}}},
            **guarded,
        )(self.predict)
        app.get("/models", **guarded)(self.models)
        app.get("/metrics", **guarded)(self.metrics)
        app.get("/health")(self.health)
        app.get("/ready")(self.ready)
        return app

    def close(self) -> None:
        self._closed.set()

    async def predict(self, name: str, request: Request) -> Response:
        """Answer one text, or a list of them, in the Hugging Face inference format."""
        began, slot = time.perf_counter(), self._slots.get(name)
        self._held += 1
        try:
            self._admit(request)
            if slot is None:
                raise Refusal(404, f"There is no such model. This service has: {', '.join(self._slots)}.")
            if self._held > self._service.max_queue:
                raise Refusal(429, "The queue is full. Try again shortly.")
            response, inputs = await self._answer(slot, await self._body(request))
        except Refusal as refusal:
            self._metrics.count(name if slot else "", refusal.status)
            return _refused(refusal)
        finally:
            self._held -= 1
        self._metrics.count(name, 200, inputs, time.perf_counter() - began)
        return response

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

    async def _answer(self, slot: Slot, body: bytes) -> tuple[Response, int]:
        version = slot.version  # this one to the end, even if another is swapped in meanwhile
        question = parse(body, version.trained, self._service.max_inputs)
        try:
            answered = await self._batcher.answer(version, question.records, question.parameters)
        except Exception as error:  # noqa: BLE001 - its message may quote the text, so only its place is logged
            frames = "".join(traceback.format_tb(error.__traceback__))
            log.error("%s raised %s at:\n%s", version.trained.name, type(error).__name__, frames)
            raise Refusal(422, f"The model could not process these inputs ({type(error).__name__}).") from None
        headers = {"X-Model-Hash": version.hash}
        headers |= {"X-Truncated": ",".join(map(str, answered.truncated))} if answered.truncated else {}
        bare = question.lone and not version.trained.task.lone_reply_in_list
        return _json(answered.replies[0] if bare else answered.replies, headers=headers), len(question.records)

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
    return about | {"max_length": task.tokenizer.max_length, "labels": task.labels, "problem": slot.problem}


def _refused(refusal: Any) -> Response:
    return _json({"error": str(refusal)}, refusal.status, _HEADERS.get(refusal.status))


def _json(content: Any, status: int = 200, headers: dict[str, str] | None = None) -> Response:
    try:
        text = json.dumps(content, allow_nan=False)
    except ValueError:
        text = json.dumps(without_nan(content))
    return Response(text, status, headers, "application/json")
