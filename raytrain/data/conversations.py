"""Conversations as users keep them, in OpenAI's, ShareGPT's or Alpaca's form, read into the form of chat templates."""

import json
from collections.abc import Mapping
from typing import Any, TypedDict

from raytrain.config.data import ReadOptions
from raytrain.data.cells import parse_cell, with_json_types
from raytrain.data.records import BadRow, Column, as_text, fold

MAX_MESSAGES = 512

Message = dict[str, Any]
"""It has a `role` and a text as its `content`. An assistant's may have `tool_calls`, and a `weight` of 0."""

_ROLES = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "model", "bot", "function_call"), "assistant"),
    **dict.fromkeys(("tool", "function", "observation", "ipython"), "tool"),
}


class Conversation(TypedDict):
    """Messages, with the JSON schemas of the functions that the assistant may call."""

    messages: list[Message]
    tools: list[dict[str, Any]]


def conversation_columns(reading: ReadOptions, required: bool = True) -> dict[str, Column]:
    """Return the columns that `conversation_in` reads."""
    names = ("messages", "conversations", "conversation", "instruction", "prompt", "question", "text")
    columns = {"text": Column.named("data.text", reading.text, *names, required=required)}
    columns["input"] = Column.named("data.text_pair", reading.text_pair, "input", required=bool(reading.text_pair))
    return columns | {name: Column("data.text", (name,), required=False) for name in ("system", "history", "tools")}


def conversation_in(cells: Mapping[str, Any], from_a_training_file: bool) -> Conversation:
    """Return a row's conversation. Only in a training file may a text spell a list, or a user could forge a turn."""
    messages = []
    if system := as_text(cells.get("system"), "system prompt", required=False):
        messages.append({"role": "system", "content": system})
    for pair in _listed(cells.get("history"), "history"):
        if not (isinstance(pair, list) and len(pair) == 2):
            raise BadRow("the history must be a list of pairs, each with a question and its answer")
        messages += messages_in(pair[0], "user") + messages_in(pair[1], "assistant")
    own = spelt_out(cells.get("text")) if from_a_training_file else cells.get("text")
    if isinstance(own, str) and (given := as_text(cells.get("input"), "input", required=False)):
        own = f"{own}\n\n{given}"
    found = messages_in(own, "user") if own else []
    if system and found and found[0]["role"] == "system":
        del messages[0]
    return {"messages": messages + found, "tools": list(map(_tool, _listed(cells.get("tools"), "tools")))}


def spelt_out(cell: Any) -> Any:
    """Return the messages that a table's cell spells as JSON or as Python prints them, or else the cell itself."""
    parsed = parse_cell(cell)
    first = parsed[0] if isinstance(parsed, list) and parsed else parsed
    return parsed if isinstance(first, dict) and {"role", "from"} & set(map(fold, first)) else cell


def messages_in(cell: Any, role: str) -> list[Message]:
    """Return the messages in a cell. A bare text is one message with this role."""
    if not isinstance(cell, list | dict):
        return [{"role": role, "content": as_text(cell, f"{role}'s message")}]
    listed = cell if isinstance(cell, list) else [cell]
    if len(listed) > MAX_MESSAGES:
        raise BadRow(f"a conversation has over {MAX_MESSAGES} messages, which is the limit")
    messages: list[Message] = []
    for item in listed:
        messages.append(_message(item, messages))
    return messages


def without_replies(messages: list[Message]) -> list[Message]:
    """Return the messages up to the last that is not the assistant's."""
    end = len(messages)
    while end and messages[end - 1]["role"] == "assistant":
        end -= 1
    return messages[:end]


def text_of(message: Message) -> str:
    """Return a message's content, and the JSON of any calls that it makes."""
    calls = (json.dumps(call["function"], ensure_ascii=False) for call in message.get("tool_calls", ()))
    return "\n".join(filter(None, [message["content"], *calls]))


def _message(item: Any, earlier: list[Message]) -> Message:
    if not isinstance(item, dict):
        raise BadRow("a message must be an object with a role and a content")
    keys = {fold(key): value for key, value in item.items() if value is not None}
    speaker = fold(as_text(keys.get("role", keys.get("from")), "role of a message"))
    if speaker not in _ROLES:
        raise BadRow("a message's role is none of system, user, assistant and tool")
    message: Message = {"role": _ROLES[speaker], "content": _content(keys.get("content", keys.get("value")))}
    calls = _listed(keys.get("tool_calls", keys.get("function_call")), "tool calls")
    if speaker == "function_call":
        calls, message["content"] = _listed(message["content"], "tool calls"), ""
    if calls:
        message["tool_calls"] = [_call(call, f"{len(earlier):05d}{n:04d}") for n, call in enumerate(calls)]
    if message["role"] == "tool":
        message |= _call_that_is_answered(keys, earlier)
    if message["role"] == "assistant":
        if reasoning := keys.get("reasoning_content"):
            message["reasoning_content"] = as_text(reasoning, "reasoning", required=False)
        if str(keys.get("weight")) in ("0", "0.0", "false"):
            message["weight"] = 0
    return message


def _content(value: Any) -> str:
    if not isinstance(value, list):
        return as_text(value, "content of a message", required=False)
    if not all(isinstance(part, dict) and part.get("type") == "text" for part in value):
        raise BadRow("a message has a part that is not text, such as an image")
    return "\n".join(as_text(part.get("text"), "content of a message", required=False) for part in value)


def _call(item: Any, default_id: str) -> dict[str, Any]:
    """An id that is made up has nine letters or digits, as Mistral's templates demand."""
    function = _function(item, "tool call")
    arguments = function.get("arguments", function.get("parameters")) or {}
    arguments = _json(arguments, "arguments of a tool call")
    if not isinstance(arguments, dict):
        raise BadRow("the arguments of a tool call must be an object")
    named = {"name": function["name"], "arguments": arguments}
    return {"id": str(item.get("id") or default_id), "type": "function", "function": named}


def _call_that_is_answered(keys: Mapping[str, Any], earlier: list[Message]) -> dict[str, str]:
    results = next((count for count, each in enumerate(reversed(earlier)) if each["role"] != "tool"), 0)
    calls = earlier[-1 - results].get("tool_calls", []) if earlier else []
    named = [call for call in calls if call["id"] == str(keys.get("tool_call_id"))] or calls[results:]
    if not named:
        raise BadRow("a tool's result follows no call")
    return {"tool_call_id": named[0]["id"], "name": named[0]["function"]["name"]}


def _tool(item: Any) -> dict[str, Any]:
    return {"type": "function", "function": _function(item, "tool")}


def _function(item: Any, what: str) -> dict[str, Any]:
    function = item.get("function") or item if isinstance(item, dict) else None
    if not (isinstance(function, dict) and isinstance(function.get("name"), str)):
        raise BadRow(f"a {what} must be an object with a function's name")
    return function


def _listed(cell: Any, what: str) -> list[Any]:
    value = _json(cell, what) if cell else []
    return value if isinstance(value, list) else [value]


def _json(cell: Any, what: str) -> Any:
    """Return a list or an object with its own numbers, whether the cell holds it or only spells it."""
    try:
        value = with_json_types(parse_cell(cell), keep_nulls=isinstance(cell, str))
    except RecursionError:
        raise BadRow(f"the {what} are nested too deeply") from None
    if not isinstance(value, list | dict):
        raise BadRow(f"cannot read the {what} as JSON")
    as_text(json.dumps(value, ensure_ascii=False), what)  # which refuses half of a surrogate pair
    return value
