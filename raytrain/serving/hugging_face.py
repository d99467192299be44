"""The Hugging Face inference format, put into and out of the terms of `requests`."""

import dataclasses
from dataclasses import dataclass
from typing import Any, Self

from raytrain.config.service import Service
from raytrain.inference.saved_model import SavedModel
from raytrain.serving.batching import Answered
from raytrain.serving.requests import HttpError, InferenceRequest, json_in, request_for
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
    question: InferenceRequest
    stream: bool = False
    with_prompt: bool = False
    """Whether a completion is to come behind its prompt."""

    @classmethod
    def parse(cls, body: bytes, model: SavedModel, service: Service) -> Self:
        tree = json_in(body, '{"inputs": "a text"}')
        if tree.get("inputs") in (None, []):
            raise HttpError(422, 'The body needs "inputs": a text, or a list of texts.')
        for key, allowed in _NEUTRAL_FOR_VECTORS.items():
            if tree.get(key) not in [None, *allowed] and capabilities.for_route(model.task, "embeddings"):
                raise HttpError(422, f"{key} would change the vectors, and is not supported.")
        parameters, stream, may_cut = (
            tree.get("parameters"),
            tree.get("stream") is True,
            tree.get("truncate") is not False,
        )
        if (stream or parameters) and (writer := capabilities.for_route(model.task, "completions")):
            model = dataclasses.replace(model, task=writer)  # a language model that is asked for more than its loss
        if stream and (not isinstance(model.task, Generation) or isinstance(tree["inputs"], list)):
            raise HttpError(422, "Only a model that writes can stream, and only for one input.")
        with_prompt = False
        if isinstance(model.task, Generation) and isinstance(parameters := parameters or {}, dict):
            parameters = _search(parameters, model.task) | ({"details": True} if stream else {})
            with_prompt = _switch(parameters, "return_full_text") is True and model.task.continues
            if parameters.get("truncation") in ("do_not_truncate", False):
                may_cut = False
                del parameters["truncation"]
        return cls(request_for(model, tree["inputs"], parameters, service, len(body), may_cut), stream, with_prompt)

    def reply(self, answered: Answered) -> Any:
        question, replies = self.question, answered.replies
        written = replies[0]
        if self.with_prompt:
            pairs = zip(question.records, replies, strict=True)
            replies = [each | {"generated_text": record.text + each["generated_text"]} for record, each in pairs]
        if self.stream:  # the whole text stands as one token, which has no id or probability of its own
            token = {"id": 0, "text": written["generated_text"], "logprob": None, "special": False}
            details = written["details"] | {"input_length": answered.tokens, "seed": question.parameters.seed}
            return {"index": 0, "token": token, "generated_text": replies[0]["generated_text"], "details": details}
        return replies[0] if question.lone and not capabilities.lone_reply_in_list(question.task) else replies


def _search(given: dict[str, Any], task: Generation) -> dict[str, Any]:
    """What the client's `text_generation`, `summarization` and `translation` send, in the task's terms."""
    if isinstance(inner := given.get("generate_parameters"), dict):
        given = {key: value for key, value in given.items() if key != "generate_parameters"} | inner
    search = {key: value for key, value in given.items() if value is not None and value not in _NEUTRAL.get(key, ())}
    for whole, new, least in [("max_length", "max_new_tokens", 1), ("min_length", "min_new_tokens", 0)]:
        if not task.continues and isinstance(search.get(whole), int):  # these count the decoder's first token too
            search.setdefault(new, max(search.pop(whole) - 1, least))
    match _switch(search, "do_sample"):
        case True:
            search.setdefault("temperature", 1)
        case False:
            search["temperature"] = 0
    return search


def _switch(parameters: dict[str, Any], key: str) -> bool | None:
    """Take a parameter out that the task does not know."""
    if not isinstance(value := parameters.pop(key, None), bool | None):
        raise HttpError(422, f"parameters.{key}: Input should be true or false.")
    return value
