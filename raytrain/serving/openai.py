"""OpenAI's `embeddings` and `completions` routes, put into and out of the terms of `requests`."""

import base64
import dataclasses
import time
import uuid
from typing import Any, ClassVar, Literal, Self

import numpy as np
from pydantic import BaseModel, ConfigDict, Field, ValidationError

from raytrain.config.service import Service
from raytrain.inference.saved_model import SavedModel
from raytrain.serving.batching import Answered
from raytrain.serving.requests import HttpError, InferenceRequest, json_in, problem_in, request_for
from raytrain.tasks.core import capabilities


class OpenAiCall(BaseModel):
    """A key that would change the answer and is not supported is refused, never passed over."""

    model_config = ConfigDict(frozen=True, extra="forbid")
    route: ClassVar[str]
    may_cut: ClassVar[bool] = True

    model: str
    user: str | None = None

    @classmethod
    def parse(cls, body: bytes) -> Self:
        tree = json_in(body, "what OpenAI's API takes")
        try:
            return cls.model_validate({key: value for key, value in tree.items() if value is not None})
        except ValidationError as error:
            if problem := problem_in(error, cls.model_fields):
                raise HttpError(422, problem) from None
            raise HttpError(422, f"This route takes only {', '.join(cls.model_fields)}.") from None

    def question(self, model: SavedModel, service: Service, body_bytes: int) -> InferenceRequest:
        if (task := capabilities.for_route(model.task, self.route)) is None:
            raise HttpError(422, f"This is a model for {model.description.task}, which has no {self.route}.")
        return request_for(dataclasses.replace(model, task=task), *self.asked(), service, body_bytes, self.may_cut)

    def asked(self) -> tuple[str | list[str], dict[str, Any]]:
        raise NotImplementedError

    def reply(self, answered: Answered) -> dict[str, Any]:
        raise NotImplementedError


class Embeddings(OpenAiCall):
    route = "embeddings"

    input: str | list[str] = Field(min_length=1)
    encoding_format: Literal["float", "base64"] = "float"

    def asked(self) -> tuple[str | list[str], dict[str, Any]]:
        return self.input, {}

    def reply(self, answered: Answered) -> dict[str, Any]:
        vectors = answered.replies
        if self.encoding_format == "base64":
            vectors = [base64.b64encode(np.array(vector, dtype="<f4").tobytes()).decode() for vector in vectors]
        data = [{"object": "embedding", "index": number, "embedding": each} for number, each in enumerate(vectors)]
        usage = dict.fromkeys(("prompt_tokens", "total_tokens"), answered.tokens)
        return {"object": "list", "model": self.model, "data": data, "usage": usage}


class Completions(OpenAiCall):
    route = "completions"
    may_cut = False

    prompt: str | list[str] = Field(min_length=1)
    max_tokens: int | None = Field(default=None, ge=1, le=1024)
    temperature: float | None = None
    top_p: float | None = None
    seed: int | None = None
    stop: str | list[str] | None = None
    stream: bool = False
    stream_options: dict[str, bool] | None = None
    logit_bias: dict[str, float] | None = Field(default=None, max_length=0)
    n: Literal[1] = 1
    best_of: Literal[1] = 1
    echo: Literal[False] = False
    frequency_penalty: float = Field(default=0, ge=0, le=0)
    presence_penalty: float = Field(default=0, ge=0, le=0)

    def asked(self) -> tuple[str | list[str], dict[str, Any]]:
        given = self.model_dump(include={"temperature", "top_p", "seed", "stop"}, exclude_none=True)
        return self.prompt, given | {"details": True} | ({"max_new_tokens": self.max_tokens} if self.max_tokens else {})

    def reply(self, answered: Answered) -> dict[str, Any]:
        choices = [
            {"index": number, "text": each["generated_text"], "logprobs": None}
            | {"finish_reason": "length" if each["details"]["finish_reason"] == "length" else "stop"}
            for number, each in enumerate(answered.replies)
        ]
        read, written = answered.tokens, sum(each["details"]["generated_tokens"] for each in answered.replies)
        usage = {"prompt_tokens": read, "completion_tokens": written, "total_tokens": read + written}
        about = {"id": f"cmpl-{uuid.uuid4().hex}", "object": "text_completion", "created": int(time.time())}
        return about | {"model": self.model, "choices": choices, "usage": usage}


def error_of(refusal: HttpError) -> tuple[dict[str, Any], int]:
    """Its clients know a bad request as 400."""
    kind = "server_error" if refusal.status >= 500 else "invalid_request_error"
    kind = "rate_limit_error" if refusal.status == 429 else kind
    error = {"message": str(refusal), "type": kind, "param": None, "code": None}
    return {"error": error}, 400 if refusal.status == 422 else refusal.status


def entry_for(name: str) -> dict[str, Any]:
    return {"id": name, "object": "model", "created": 0, "owned_by": "raytrain"}
