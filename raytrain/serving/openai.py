"""OpenAI's `embeddings` and `completions` routes: parsing their requests, and wording their replies."""

import base64
import dataclasses
import time
import uuid
from collections.abc import AsyncIterator, Sequence
from typing import Any, ClassVar, Literal, Self

import numpy as np
from pydantic import BaseModel, ConfigDict, Field, ValidationError

from raytrain.config.service import Service
from raytrain.inference.decoding import Token
from raytrain.inference.saved_model import SavedModel
from raytrain.serving.batching import InferenceResult
from raytrain.serving.requests import HttpError, InferenceRequest, json_in, problem_in, request_for
from raytrain.serving.writing import Writing
from raytrain.tasks.core import capabilities
from raytrain.tasks.core.task import Task


class OpenAiCall(BaseModel):
    """A call is the body of one request. An unsupported key that would change the answer is refused, never ignored."""

    model_config = ConfigDict(frozen=True, extra="forbid")
    route: ClassVar[str]
    may_truncate: ClassVar[bool] = True

    model: str
    user: str | None = None

    @classmethod
    def parse(cls, body: bytes, model: str | None = None) -> Self:
        """A `model` that the route's own path names takes the place of the body's."""
        tree = json_in(body, "what OpenAI's API takes") | ({"model": model} if model else {})
        try:
            return cls.model_validate({key: value for key, value in tree.items() if value is not None})
        except ValidationError as error:
            if problem := problem_in(error, cls.model_fields):
                raise HttpError(422, problem) from None
            raise HttpError(422, f"This route takes only {', '.join(cls.model_fields)}.") from None

    @property
    def likeliest(self) -> int | None:
        """How many alternatives each token comes with, or None if no log-probabilities are wanted."""
        return None

    def inference_request(self, model: SavedModel, service: Service, body_bytes: int) -> InferenceRequest:
        model = dataclasses.replace(model, task=self.task_of(model))
        inputs, parameters = self.inputs_and_parameters()
        request = request_for(model, inputs, parameters, service, body_bytes, self.may_truncate)
        return dataclasses.replace(request, likeliest=self.likeliest, stream=getattr(self, "stream", False))

    def task_of(self, model: SavedModel) -> Task:
        task = capabilities.for_route(model.task, self.route)
        if task is None:
            raise HttpError(422, f"This is a model for {model.metadata.task}, which has no {self.route}.")
        return task

    def inputs_and_parameters(self) -> tuple[Any, dict[str, Any]]:
        raise NotImplementedError

    def reply(self, inference: InferenceRequest, result: InferenceResult) -> dict[str, Any]:
        raise NotImplementedError

    def events(self, inference: InferenceRequest, writing: Writing) -> AsyncIterator[dict[str, Any]]:
        raise NotImplementedError

    @staticmethod
    def word_error(error: HttpError) -> dict[str, Any]:
        return error_body(error)[0]


class Embeddings(OpenAiCall):
    """This is the body of a request to `/v1/embeddings`."""

    route = "embeddings"

    input: str | list[str] = Field(min_length=1)
    encoding_format: Literal["float", "base64"] = "float"

    def inputs_and_parameters(self) -> tuple[str | list[str], dict[str, Any]]:
        return self.input, {}

    def reply(self, inference: InferenceRequest, result: InferenceResult) -> dict[str, Any]:
        vectors = result.replies
        if self.encoding_format == "base64":
            vectors = [base64.b64encode(np.array(vector, dtype="<f4").tobytes()).decode() for vector in vectors]
        data = [{"object": "embedding", "index": number, "embedding": each} for number, each in enumerate(vectors)]
        counts = dict.fromkeys(("prompt_tokens", "total_tokens"), result.tokens)
        return {"object": "list", "model": self.model, "data": data, "usage": counts}


class WritingCall(OpenAiCall):
    """What the requests for a completion and for a chat's next turn share."""

    may_truncate = False

    temperature: float | None = None
    top_p: float | None = None
    seed: int | None = None
    stop: str | list[str] | None = None
    stream: bool = False
    stream_options: dict[str, bool] | None = None
    logit_bias: dict[str, float] | None = Field(default=None, max_length=0)
    n: Literal[1] = 1
    frequency_penalty: float = Field(default=0, ge=0, le=0)
    presence_penalty: float = Field(default=0, ge=0, le=0)

    @property
    def streams_usage(self) -> bool:
        return bool((self.stream_options or {}).get("include_usage"))

    def parameters(self, max_tokens: int | None) -> dict[str, Any]:
        given = self.model_dump(include={"temperature", "top_p", "seed", "stop"}, exclude_none=True)
        return given | {"details": True} | ({"max_new_tokens": max_tokens} if max_tokens else {})

    def heading(self, prefix: str, kind: str) -> dict[str, Any]:
        return {"id": f"{prefix}-{uuid.uuid4().hex}", "object": kind, "created": int(time.time()), "model": self.model}


class Completions(WritingCall):
    """This is the body of a request to `/v1/completions`."""

    route = "completions"

    prompt: str | list[str] = Field(min_length=1)
    max_tokens: int | None = Field(default=None, ge=1, le=1024)
    logprobs: int | None = Field(default=None, ge=0, le=20)
    best_of: Literal[1] = 1
    echo: Literal[False] = False

    @property
    def likeliest(self) -> int | None:
        return self.logprobs

    def inputs_and_parameters(self) -> tuple[str | list[str], dict[str, Any]]:
        return self.prompt, self.parameters(self.max_tokens)

    def reply(self, inference: InferenceRequest, result: InferenceResult) -> dict[str, Any]:
        choices = []
        for number, each in enumerate(result.replies):
            tokens = result.written[number] if result.written else []
            choices.append(self._choice(number, each["generated_text"], each["details"]["finish_reason"], tokens))
        generated = sum(each["details"]["generated_tokens"] for each in result.replies)
        return self.heading("cmpl", "text_completion") | {"choices": choices, "usage": usage(result.tokens, generated)}

    async def events(self, inference: InferenceRequest, writing: Writing) -> AsyncIterator[dict[str, Any]]:
        """The last token's event has the usage too, unless that is asked for in an event of its own."""
        heading = self.heading("cmpl", "text_completion")
        counts: list[int] = []
        async for number, token in writing.tokens:
            event = heading | {"choices": [self._choice(number, token.text, token.finish, [token])]}
            if token.finish:
                counts.append(token.number)
            if len(counts) == len(inference.records) and not self.streams_usage:
                event["usage"] = usage(writing.prompt_tokens, sum(counts))
            yield event
        if self.streams_usage:
            yield heading | {"choices": [], "usage": usage(writing.prompt_tokens, sum(counts))}

    def _choice(self, number: int, text: str, finish: str | None, tokens: Sequence[Token]) -> dict[str, Any]:
        logprobs = {
            "tokens": [token.spelling for token in tokens],
            "token_logprobs": [token.logprob for token in tokens],
            "top_logprobs": [dict(reversed(token.likeliest)) for token in tokens],
        }
        wanted = None if self.logprobs is None else logprobs
        return {"index": number, "text": text, "logprobs": wanted, "finish_reason": finish_reason(finish)}


def finish_reason(finish: str | None) -> str | None:
    return finish if finish in ("length", None) else "stop"


def usage(prompt: int, completion: int) -> dict[str, int]:
    return {"prompt_tokens": prompt, "completion_tokens": completion, "total_tokens": prompt + completion}


def error_body(http_error: HttpError) -> tuple[dict[str, Any], int]:
    """Return an error's body and status as OpenAI's clients expect them. They know a bad request as 400."""
    if http_error.status >= 500:
        kind = "server_error"
    elif http_error.status == 429:
        kind = "rate_limit_error"
    else:
        kind = "invalid_request_error"
    error = {"message": str(http_error), "type": kind, "param": None, "code": None}
    return {"error": error}, 400 if http_error.status == 422 else http_error.status


def model_entry(name: str) -> dict[str, Any]:
    """Return what `/v1/models` lists for a model."""
    return {"id": name, "object": "model", "created": 0, "owned_by": "raytrain"}
