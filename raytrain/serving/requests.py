"""The body of a request, in the Hugging Face inference format. No message here quotes a text."""

import json
from dataclasses import dataclass
from typing import Any

from pydantic import ValidationError

from raytrain.data.records import Record
from raytrain.errors import InputError
from raytrain.inference.trained import Input, Trained
from raytrain.tasks.base import Task

_TEXT = {"type": "string"}
_CELLS = {"type": "object", "description": "Such as text and text_pair, or question and context."}
SCHEMA = {
    "type": "object",
    "required": ["inputs"],
    "properties": {
        "inputs": {"anyOf": [_TEXT, _CELLS, {"type": "array", "items": {"anyOf": [_TEXT, _CELLS]}}]},
        "parameters": {"type": "object"},
    },
    "example": {"inputs": "Invoices are due within thirty days."},
}


class Refusal(Exception):
    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status


@dataclass(frozen=True)
class Question:
    task: Task
    records: list[Record]
    parameters: Any
    lone: bool
    """Whether `inputs` was one input and not a list."""


def json_in(body: bytes, example: str) -> dict[str, Any]:
    try:
        tree = json.loads(body)
    except (ValueError, RecursionError):
        raise Refusal(422, f"The body is not JSON. Send {example}.") from None
    return tree if isinstance(tree, dict) else {}


def parse(body: bytes, model: Trained, max_inputs: int) -> Question:
    tree = json_in(body, '{"inputs": "a text"}')
    if tree.get("inputs") in (None, []):
        raise Refusal(422, 'The body needs "inputs": a text, or a list of texts.')
    return question_for(model, tree["inputs"], tree.get("parameters"), max_inputs)


def question_for(model: Trained, given: Any, parameters: Any, max_inputs: int) -> Question:
    inputs = given if isinstance(given, list) else [given]
    if len(inputs) > max_inputs:
        raise Refusal(413, f"There are {len(inputs):,} inputs, and a request may have {max_inputs:,}.")
    try:
        records = [model.record(number, _input(number, item)) for number, item in enumerate(inputs)]
    except InputError as error:
        raise Refusal(422, str(error)) from None
    return Question(model.task, records, _parameters(parameters, model), lone=inputs is not given)


def reply_to(question: Question, replies: list[Any]) -> Any:
    return replies[0] if question.lone and not question.task.lone_reply_in_list else replies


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


def _parameters(given: Any, model: Trained) -> Any:
    kind = model.task.Parameters
    try:
        return kind.model_validate(given)
    except ValidationError as error:
        problem = error.errors()[0]
        if problem["loc"] and problem["loc"][0] in kind.model_fields:
            raise Refusal(422, f"parameters.{problem['loc'][0]}: {problem['msg']}.") from None
        raise Refusal(422, f"This model's parameters are: {', '.join(kind.model_fields) or 'none'}.") from None
