"""The Hugging Face inference format: parsing its requests, and wording its replies."""

import dataclasses
from collections.abc import AsyncIterator
from dataclasses import dataclass
from typing import Any, Self

from raytrain.config.service import Service
from raytrain.inference.saved_model import SavedModel
from raytrain.serving.batching import InferenceResult
from raytrain.serving.requests import HttpError, InferenceRequest, json_in, request_for
from raytrain.serving.writing import Writing
from raytrain.tasks.core import capabilities
from raytrain.tasks.core.generation import Generation

_TEXT = {"type": "string"}
_CELLS = {"type": "object", "description": "Such as text and text_pair, or question and context."}
SCHEMA = {
    "type": "object",
    "required": ["inputs"],
    "properties": {
        "inputs": {"anyOf": [_TEXT, _CELLS, {"type": "array", "items": {"anyOf": [_TEXT, _CELLS]}}]},
        "parameters": {"type": "object"},
        "stream": {"type": "boolean"},
    },
    "example": {"inputs": "Invoices are due within thirty days."},
}
# With these values they ask for what is done anyway. With any other they are refused, as unknown parameters.
_NEUTRAL: dict[str, list[Any]] = {
    "best_of": [1],
    "clean_up_tokenization_spaces": [False],
    "decoder_input_details": [False],
    "early_stopping": [False],
    "frequency_penalty": [0],
    "num_return_sequences": [1],
    "top_n_tokens": [0],
    "truncation": ["longest_first", "only_first", True],
    "typical_p": [1],
    "use_cache": [True, False],
    "watermark": [False],
}
# The client's `feature_extraction` puts its parameters beside `inputs`.
_NEUTRAL_FOR_VECTORS: dict[str, list[Any]] = {"dimensions": [], "prompt_name": [], "truncation_direction": ["right"]}


@dataclass(frozen=True)
class HuggingFaceCall:
    """A call is one request in this format, with what is needed to word its reply."""

    inference: InferenceRequest
    with_prompt: bool = False
    """If this is true, each completion is given with its prompt in front."""

    @classmethod
    def parse(cls, body: bytes, model: SavedModel, service: Service) -> Self:
        tree = json_in(body, '{"inputs": "a text"}')
        if tree.get("inputs") in (None, []):
            raise HttpError(422, 'The body needs "inputs": a text, or a list of texts.')
        for key, allowed in _NEUTRAL_FOR_VECTORS.items():
            if tree.get(key) not in [None, *allowed] and capabilities.for_route(model.task, "embeddings"):
                raise HttpError(422, f"{key} would change the vectors, and is not supported.")
        parameters = tree.get("parameters")
        stream = tree.get("stream") is True
        may_truncate = tree.get("truncate") is not False
        generating = capabilities.for_route(model.task, "completions")
        if (stream or parameters) and generating and not isinstance(model.task, Generation):
            model = dataclasses.replace(model, task=generating)  # a language model that is asked for more than its loss
        if stream and (not isinstance(model.task, Generation) or isinstance(tree["inputs"], list)):
            raise HttpError(422, "Only a model that writes can stream, and only for one input.")
        with_prompt = False
        if isinstance(model.task, Generation) and isinstance(parameters or {}, dict):
            parameters = _decoding_parameters(parameters or {}, model.task)
            if stream:
                parameters["details"] = True
            with_prompt = _pop_flag(parameters, "return_full_text") is True and model.task.continues
            if parameters.get("truncation") in ("do_not_truncate", False):
                may_truncate = False
                del parameters["truncation"]
        inference = request_for(model, tree["inputs"], parameters, service, len(body), may_truncate)
        return cls(dataclasses.replace(inference, stream=stream), with_prompt)

    def reply(self, inference: InferenceRequest, result: InferenceResult) -> Any:
        replies = result.replies
        if self.with_prompt:
            pairs = zip(inference.records, replies, strict=True)
            replies = [each | {"generated_text": record.text + each["generated_text"]} for record, each in pairs]
        return replies[0] if inference.is_single and not capabilities.lone_reply_in_list(inference.task) else replies

    async def events(self, inference: InferenceRequest, writing: Writing) -> AsyncIterator[dict[str, Any]]:
        """The last event has the whole text and its details too."""
        text = inference.records[0].text if self.with_prompt else ""
        index = 0
        async for _, token in writing.tokens:
            text += token.text
            event: dict[str, Any] = {"index": index, "generated_text": None, "details": None}
            event["token"] = {"id": token.id, "text": token.text, "logprob": token.logprob, "special": False}
            if token.finish:
                details = {"finish_reason": token.finish, "generated_tokens": token.number}
                details |= {"input_length": writing.prompt_tokens, "seed": inference.parameters.seed}
                event |= {"generated_text": text, "details": details}
            index += 1
            yield event

    @staticmethod
    def word_error(error: HttpError) -> dict[str, Any]:
        return {"error": str(error)}


def _decoding_parameters(given: dict[str, Any], task: Generation) -> dict[str, Any]:
    """Translate what the client's `text_generation`, `summarization` and `translation` send into the task's terms."""
    inner = given.get("generate_parameters")
    if isinstance(inner, dict):
        given = {key: value for key, value in given.items() if key != "generate_parameters"} | inner
    decoding = {key: value for key, value in given.items() if value is not None and value not in _NEUTRAL.get(key, ())}
    for whole, new, least in [("max_length", "max_new_tokens", 1), ("min_length", "min_new_tokens", 0)]:
        if not task.continues and isinstance(decoding.get(whole), int):  # these count the decoder's first token too
            decoding.setdefault(new, max(decoding.pop(whole) - 1, least))
    match _pop_flag(decoding, "do_sample"):
        case True:
            decoding.setdefault("temperature", 1)
        case False:
            decoding["temperature"] = 0
    return decoding


def _pop_flag(parameters: dict[str, Any], key: str) -> bool | None:
    """Remove and return a true-or-false parameter that the task itself does not know."""
    value = parameters.pop(key, None)
    if not isinstance(value, bool | None):
        raise HttpError(422, f"parameters.{key}: Input should be true or false.")
    return value
