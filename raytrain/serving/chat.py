"""OpenAI's `chat/completions` route: parsing its requests, and wording its replies and their streams."""

import json
import secrets
from collections.abc import AsyncIterator, Sequence
from typing import Any, Literal

from pydantic import Field, PositiveInt

from raytrain.inference.decoding import Token, start_of_a_part
from raytrain.inference.saved_model import SavedModel
from raytrain.serving.batching import InferenceResult
from raytrain.serving.openai import WritingCall, finish_reason, usage
from raytrain.serving.requests import HttpError, InferenceRequest
from raytrain.serving.writing import Writing
from raytrain.tasks.chat import MAX_NEW_TOKENS, Chat, chat_task_of
from raytrain.tasks.core.task import Task


class ChatCompletions(WritingCall):
    """This is the body of a request to `/v1/chat/completions`."""

    messages: list[dict[str, Any]] = Field(min_length=1)
    max_tokens: PositiveInt | None = None
    max_completion_tokens: PositiveInt | None = None
    logprobs: bool = False
    top_logprobs: int = Field(default=0, ge=0, le=20)
    tools: list[dict[str, Any]] = Field(default_factory=list)
    tool_choice: Literal["auto", "none"] = "auto"
    parallel_tool_calls: Literal[True] = True
    response_format: dict[Literal["type"], Literal["text"]] | None = None

    @property
    def likeliest(self) -> int | None:
        return self.top_logprobs if self.logprobs else None

    def task_of(self, model: SavedModel) -> Task:
        task = chat_task_of(model.task)
        if task is None:
            raise HttpError(422, f"This is a model for {model.metadata.task} with no chat template, so it cannot chat.")
        return task

    def inputs_and_parameters(self) -> tuple[Any, dict[str, Any]]:
        if self.messages[-1].get("role") == "assistant":
            raise HttpError(422, "messages: the last must be the user's or a tool's. A reply cannot be continued.")
        if self.top_logprobs and not self.logprobs:
            raise HttpError(422, "top_logprobs needs logprobs.")
        most = self.max_completion_tokens or self.max_tokens
        cells = {"messages": self.messages, "tools": self.tools if self.tool_choice == "auto" else []}
        return cells, self.parameters(min(most, MAX_NEW_TOKENS) if most else None)

    def reply(self, inference: InferenceRequest, result: InferenceResult) -> dict[str, Any]:
        (written,) = result.replies
        details = written["details"]
        content, calls = _content_and_calls(inference, written["generated_text"])
        message: dict[str, Any] = {"role": "assistant", "content": content}
        if calls:
            message |= {"content": content.strip() or None, "tool_calls": calls}
        choice = {
            "index": 0,
            "message": message,
            "logprobs": _logprobs(result.written[0]) if self.logprobs else None,
            "finish_reason": "tool_calls" if calls else finish_reason(details["finish_reason"]),
        }
        counts = usage(result.tokens, details["generated_tokens"])
        return self.heading("chatcmpl", "chat.completion") | {"choices": [choice], "usage": counts}

    async def events(self, inference: InferenceRequest, writing: Writing) -> AsyncIterator[dict[str, Any]]:
        """Text that may be a call is held back. The calls come whole, in the last event."""
        heading = self.heading("chatcmpl", "chat.completion.chunk")
        assert isinstance(inference.task, Chat)
        opening = inference.task.template.call_opening if inference.records[0].extra["tools"] else ""
        text = ""
        sent = 0
        delta: dict[str, Any] = {"role": "assistant"}
        async for _, token in writing.tokens:
            text += token.text
            content, calls = _content_and_calls(inference, text) if token.finish else (_before(text, opening), [])
            delta["content"], sent = content[sent:], max(sent, len(content))
            finish = finish_reason(token.finish)
            if calls:
                delta["tool_calls"] = [call | {"index": number} for number, call in enumerate(calls)]
                finish = "tool_calls"
            logprobs = _logprobs([token]) if self.logprobs else None
            yield heading | {"choices": [{"index": 0, "delta": delta, "logprobs": logprobs, "finish_reason": finish}]}
            delta = {}
        if self.streams_usage:
            yield heading | {"choices": [], "usage": usage(writing.prompt_tokens, token.number)}


def _before(text: str, opening: str) -> str:
    if not opening:
        return text
    return text[: text.index(opening) if opening in text else start_of_a_part(text, opening)]


def _content_and_calls(inference: InferenceRequest, text: str) -> tuple[str, list[dict[str, Any]]]:
    """A call's id has nine letters or digits, as Mistral's templates demand when it is sent back."""
    assert isinstance(inference.task, Chat)
    content, calls = inference.task.calls_in(inference.records[0], text)
    functions = (call | {"arguments": json.dumps(call["arguments"], ensure_ascii=False)} for call in calls)
    return content, [{"id": secrets.token_hex(5)[:9], "type": "function", "function": each} for each in functions]


def _logprobs(tokens: Sequence[Token]) -> dict[str, Any]:
    def entry(spelling: str, logprob: float | None) -> dict[str, Any]:
        """A token that is only a part of a character has no bytes here."""
        return {"token": spelling, "logprob": logprob, "bytes": None if "\ufffd" in spelling else [*spelling.encode()]}

    content = [
        entry(token.spelling, token.logprob) | {"top_logprobs": [entry(*other) for other in token.likeliest]}
        for token in tokens
        if token.finish != "eos_token"
    ]
    return {"content": content}
