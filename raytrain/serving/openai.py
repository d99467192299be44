"""OpenAI's `embeddings` and `completions` routes: parsing their requests, and wording their replies."""

import base64
import dataclasses
import time
import uuid
from typing import Any, ClassVar, Literal, Self

import numpy as np
from pydantic import BaseModel, ConfigDict, Field, ValidationError

from raytrain.config.service import Service
from raytrain.inference.saved_model import SavedModel
from raytrain.serving.batching import InferenceResult
from raytrain.serving.requests import HttpError, InferenceRequest, json_in, problem_in, request_for
from raytrain.tasks.core import capabilities


class OpenAiCall(BaseModel):
    """A call is the body of one request. An unsupported key that would change the answer is refused, never ignored."""

    model_config = ConfigDict(frozen=True, extra="forbid")
    route: ClassVar[str]
    may_truncate: ClassVar[bool] = True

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

    def inference_request(self, model: SavedModel, service: Service, body_bytes: int) -> InferenceRequest:
        task = capabilities.for_route(model.task, self.route)
        if task is None:
            raise HttpError(422, f"This is a model for {model.metadata.task}, which has no {self.route}.")
        inputs, parameters = self.inputs_and_parameters()
        model = dataclasses.replace(model, task=task)
        return request_for(model, inputs, parameters, service, body_bytes, self.may_truncate)

    def inputs_and_parameters(self) -> tuple[str | list[str], dict[str, Any]]:
        raise NotImplementedError

    def reply(self, result: InferenceResult) -> dict[str, Any]:
        raise NotImplementedError


class Embeddings(OpenAiCall):
    """This is the body of a request to `/v1/embeddings`."""

    route = "embeddings"

    input: str | list[str] = Field(min_length=1)
    encoding_format: Literal["float", "base64"] = "float"

    def inputs_and_parameters(self) -> tuple[str | list[str], dict[str, Any]]:
        return self.input, {}

    def reply(self, result: InferenceResult) -> dict[str, Any]:
        vectors = result.replies
        if self.encoding_format == "base64":
            vectors = [base64.b64encode(np.array(vector, dtype="<f4").tobytes()).decode() for vector in vectors]
        data = [{"object": "embedding", "index": number, "embedding": each} for number, each in enumerate(vectors)]
        usage = dict.fromkeys(("prompt_tokens", "total_tokens"), result.tokens)
        return {"object": "list", "model": self.model, "data": data, "usage": usage}


class Completions(OpenAiCall):
    """This is the body of a request to `/v1/completions`."""

    route = "completions"
    may_truncate = False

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

    def inputs_and_parameters(self) -> tuple[str | list[str], dict[str, Any]]:
        parameters = self.model_dump(include={"temperature", "top_p", "seed", "stop"}, exclude_none=True)
        parameters["details"] = True
        if self.max_tokens:
            parameters["max_new_tokens"] = self.max_tokens
        return self.prompt, parameters

    def reply(self, result: InferenceResult) -> dict[str, Any]:
        choices = [
            {
                "index": number,
                "text": each["generated_text"],
                "logprobs": None,
                "finish_reason": "length" if each["details"]["finish_reason"] == "length" else "stop",
            }
            for number, each in enumerate(result.replies)
        ]
        generated = sum(each["details"]["generated_tokens"] for each in result.replies)
        usage = {
            "prompt_tokens": result.tokens,
            "completion_tokens": generated,
            "total_tokens": result.tokens + generated,
        }
        return {
            "id": f"cmpl-{uuid.uuid4().hex}",
            "object": "text_completion",
            "created": int(time.time()),
            "model": self.model,
            "choices": choices,
            "usage": usage,
        }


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
