"""Calls of tools as text: written out for a template that knows of none, and found again in what a model writes."""

import json
import re
from collections.abc import Sequence
from typing import Any

from raytrain.data.conversations import Message
from raytrain.storage.location import digest

_NAME = "probefunction"
PROBE_WORDS = ("probedescription", "probeargument", "proberesult")
PROBE_TOOL = {
    "type": "function",
    "function": {
        "name": _NAME,
        "description": "probedescription",
        "parameters": {"type": "object", "properties": {"a": {"type": "string", "description": "a"}}},
    },
}
PROBE_CALL: Message = {
    "role": "assistant",
    "content": "",
    "tool_calls": [
        {"id": "000000001", "type": "function", "function": {"name": _NAME, "arguments": {"a": "probeargument"}}}
    ],
}
PROBE_RESULT: Message = {"role": "tool", "content": "proberesult", "name": _NAME, "tool_call_id": "000000001"}

_OFFER = (
    "You may call these functions:\n{tools}\n"
    'To call one, write <tool_call>{{"name": NAME, "arguments": ARGUMENTS}}</tool_call>.'
)
_MOST_TRIES = 256
_CLOSING = re.compile(r"\A\s*\]?\s*(</\w+>)?")


def written_out(messages: Sequence[Message], tools: Sequence[dict[str, Any]]) -> list[Message]:
    """Return messages that need no more of a template than a role and a content."""
    written: list[Message] = []
    for number, message in enumerate(messages):
        if message["role"] == "tool":
            result = f"<tool_response>{message['content']}</tool_response>"
            if messages[number - 1]["role"] == "tool":
                result = f"{written.pop()['content']}\n{result}"
            written.append({"role": "user", "content": result})
        else:
            calls = (f"<tool_call>{_json(call['function'])}</tool_call>" for call in message.get("tool_calls", ()))
            kept = {key: value for key, value in message.items() if key != "tool_calls"}
            written.append(kept | {"content": "\n".join(filter(None, [message["content"], *calls]))})
    if not tools:
        return written
    offer = _OFFER.format(tools="\n".join(_json(tool["function"]) for tool in tools))
    if written and written[0]["role"] == "system":
        offer = f"{written.pop(0)['content']}\n\n{offer}"
    return [{"role": "system", "content": offer}, *written]


def with_ids(messages: Sequence[Message], length: int) -> list[Message]:
    """Return the messages with ids of this length for their calls."""

    def fitted(given: str) -> str:
        return given if len(given) == length else digest(given)[:length]

    changed = []
    for message in messages:
        if "tool_calls" in message:
            message = message | {"tool_calls": [call | {"id": fitted(call["id"])} for call in message["tool_calls"]]}
        elif "tool_call_id" in message:
            message = message | {"tool_call_id": fitted(message["tool_call_id"])}
        changed.append(message)
    return changed


def opening_of(probe: str) -> str:
    """Return how calls begin, given the text of `PROBE_CALL` as a template has it."""
    before = probe.rpartition("</think>")[2].partition(_NAME)[0].strip()
    wrapper = re.split(r"\[?\{", before)[0].strip()
    return wrapper or before.rstrip('": ')


def calls_in(text: str, opening: str, tools: Sequence[dict[str, Any]]) -> tuple[str, list[dict[str, Any]]]:
    """Return the text around the calls, and the `name` and `arguments` of each call that is written as JSON.

    If there is none, or one names a function that was not offered, all of it is returned as text.
    """
    start = text.find(opening) if tools and opening else -1
    if start < 0:
        return text, []
    calls = []
    position = start
    for _ in range(_MOST_TRIES):
        if (brace := text.find("{", position)) < 0:
            break
        try:
            found, position = json.JSONDecoder().raw_decode(text, brace)
        except (ValueError, RecursionError):
            return text, []
        calls.append({"name": found.get("name"), "arguments": found.get("arguments", found.get("parameters"))})
    offered = [tool["function"]["name"] for tool in tools]
    if calls and all(call["name"] in offered and isinstance(call["arguments"], dict) for call in calls):
        return text[:start] + _CLOSING.sub("", text[position:]), calls
    return text, []


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)
