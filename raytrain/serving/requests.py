"""What a request asks of a model, in whichever format it came. No message here quotes a text."""

import bisect
import json
from collections.abc import Container
from dataclasses import dataclass
from typing import Any

from pydantic import ValidationError

from raytrain.config.service import Service
from raytrain.data.records import Record
from raytrain.errors import InputError
from raytrain.inference.saved_model import Input, SavedModel
from raytrain.tasks.core import capabilities
from raytrain.tasks.core.generation import Generation
from raytrain.tasks.core.task import Task

SMALL_BYTES = 8192
_SIZE_CLASS_BOUNDS = (SMALL_BYTES, 16 * SMALL_BYTES)
# A request is not small either if it has over 32 inputs, or over 4 beams to write in all.
_BYTES_FOR_AN_INPUT, _BYTES_FOR_A_BEAM = SMALL_BYTES // 32, SMALL_BYTES // 4


class HttpError(Exception):
    """This failure is sent to the client with its status and its message."""

    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status


@dataclass(frozen=True)
class InferenceRequest:
    """An inference request holds the parsed inputs and parameters of one HTTP request."""

    task: Task
    records: list[Record]
    parameters: Any
    is_single: bool
    """This is true if `inputs` was one input rather than a list."""
    body_bytes: int = 0
    may_truncate: bool = True
    beams: int = 0
    """Each input has this many beams. It is 0 for a model that does not generate."""
    new_tokens: int = 0
    stream: bool = False
    likeliest: int | None = None
    """If log-probabilities are wanted, how many alternatives each token comes with."""

    @property
    def size_class(self) -> int:
        """Return 0 for a small request, 1 for a medium one and 2 for a large one."""
        each = max(_BYTES_FOR_AN_INPUT, self.beams * _BYTES_FOR_A_BEAM)
        return bisect.bisect_left(_SIZE_CLASS_BOUNDS, max(self.body_bytes, len(self.records) * each))


def json_in(body: bytes, example: str) -> dict[str, Any]:
    """Parse a body as a JSON object. An error tells the client to send `example`."""
    try:
        tree = json.loads(body)
    except (ValueError, RecursionError):
        raise HttpError(422, f"The body is not JSON. Send {example}.") from None
    return tree if isinstance(tree, dict) else {}


def request_for(
    model: SavedModel, given: Any, parameters: Any, service: Service, body_bytes: int, may_truncate: bool = True
) -> InferenceRequest:
    """Check a request's inputs and parameters against the model and the service's limits."""
    is_single = not isinstance(given, list)
    inputs = [given] if is_single else given
    if len(inputs) > service.max_inputs:
        raise HttpError(413, f"There are {len(inputs):,} inputs, and a request may have {service.max_inputs:,}.")
    try:
        records = [model.record(number, _input(number, item)) for number, item in enumerate(inputs)]
    except InputError as error:
        raise HttpError(422, str(error)) from None
    parameters = _parameters(parameters, model)
    beams, tokens = 0, 0
    if isinstance(model.task, Generation):
        decoding = model.task.with_parameters(parameters).decoding
        beams, tokens = decoding.num_beams, decoding.max_new_tokens
    written = len(inputs) * beams * tokens
    if written > service.max_written:
        raise HttpError(
            413,
            f"Inputs times beams times new tokens is {len(inputs):,} x {beams} x {tokens:,} = {written:,}, and a "
            f"request may have {service.max_written:,}. Send fewer inputs at a time, or ask for fewer beams or tokens.",
        )
    may_truncate = may_truncate and service.long_texts == "cut"
    return InferenceRequest(model.task, records, parameters, is_single, body_bytes, may_truncate, beams, tokens)


def problem_in(error: ValidationError, keys: Container[str]) -> str | None:
    """Say what is wrong with the value of one of these keys.

    Return None if the fault is another key, since that key may be a user's text.
    """
    problem = error.errors(include_input=False)[0]
    return f"{problem['loc'][0]}: {problem['msg']}." if problem["loc"] and problem["loc"][0] in keys else None


def _input(number: int, item: Any) -> Input:
    if isinstance(item, str):
        return item
    if isinstance(item, dict) and item.keys() == {"text", "text_pair"}:
        return item["text"], item["text_pair"]
    if isinstance(item, dict):
        return item
    if isinstance(item, list) and len(item) == 2:
        return item[0], item[1]
    raise InputError(f"Input {number}: expected a text, or a pair as text and text_pair.")


def _parameters(given: Any, model: SavedModel) -> Any:
    kind = capabilities.parameters_class(model.task)
    try:
        return kind.model_validate(given)
    except ValidationError as error:
        if problem := problem_in(error, kind.model_fields):
            raise HttpError(422, f"parameters.{problem}") from None
        raise HttpError(422, f"This model's parameters are: {', '.join(kind.model_fields) or 'none'}.") from None
