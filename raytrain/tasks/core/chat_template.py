"""A model's own chat template, as tokens. The template's markers are tokens, and the same letters in a text are not.

An assistant's turn is found with no help from the template: it is what the conversation up to that turn has beyond the
prompt that asks for it. So a model is always trained on the very prompt that it will be given.
"""

import copy
import datetime
import functools
import os
import re
import secrets
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import jinja2
import numpy as np

from raytrain.data.conversations import Conversation, Message
from raytrain.data.records import BadRow
from raytrain.data.tokenizer import PLACEHOLDER, PLACEHOLDER_MARK, Tokenizer
from raytrain.errors import InputError
from raytrain.tasks.core import tool_calls

_ESCAPE = secrets.token_hex(8)
"""This goes inside a marker that a text spells, until the template's own markers have been found."""
_CLOCK = re.compile(r"""strftime_now\(\s*(["'])(.*?)\1\s*\)""")
_MAY_BE_CONSUMED = re.compile(rf"<[^\s<>]{{1,40}}>|/\w+|{_ESCAPE}")
"""A marker may have become a token, and a flag such as /no_think is for the template itself."""
_QUESTION, _ANSWER = "probequestion", "probeanswer"
_USER: Message = {"role": "user", "content": _QUESTION}
_ASSISTANT: Message = {"role": "assistant", "content": _ANSWER}


class Passage(NamedTuple):
    """A conversation's tokens, and whether each is the assistant's."""

    ids: np.ndarray
    learnt: np.ndarray


class ChatTemplate:
    """Renders conversations. A method raises `BadRow` for one that the template cannot show whole."""

    def __init__(
        self, tokenizer: Tokenizer, source: str | None, variables: Mapping[str, Any], today: datetime.date
    ) -> None:
        """`source` takes the place of the tokenizer's template. `today` is shown in place of the clock's date."""
        self._pretrained = tokenizer.pretrained
        if not (source or self._pretrained.chat_template):
            raise InputError(
                "This model has no chat template. Choose an instruction model, name one of the same family in "
                "`tokenizer`, or give a template in options.chat_template."
            )
        self._source = source
        self._variables = variables
        self._today = today
        try:
            self._plain = self._apply([_USER, _ASSISTANT, _USER])
        except BadRow as reason:
            raise InputError(f"No conversation can be shown to this model: {reason}.") from None
        added = self._pretrained.backend_tokenizer.get_added_tokens_decoder().values()
        sources = self._source_for(None) + self._source_for([{}])
        markers = {each.content for each in added if not each.special and each.content.strip()}
        markers = {marker for marker in markers if marker in sources}
        special = {each.content for each in added if each.special}
        # Every character that could begin a marker is escaped, since a template may cut words out of a text.
        firsts = "|".join(map(re.escape, {marker[0] for marker in special | markers})) or "(?!)"
        written = {"<think>", "</think>", *markers} - special - {each for each in markers if each in self._plain}
        self._in_a_text = re.compile(firsts)
        self._in_a_reply = re.compile(f"(?!{'|'.join(map(re.escape, written)) or '(?!)'})(?:{firsts})")
        self._tokenizer = _with_special(tokenizer, markers)

    def check(self, conversation: Conversation, asking: bool) -> None:
        """Raise what `prompt`, or else `passages`, would. Nothing is tokenized."""
        if asking:
            self._prompt_text(conversation)
        else:
            list(self._texts(conversation))

    def prompt(self, conversation: Conversation) -> np.ndarray:
        """Return the tokens after which the model is to write its next turn."""
        return self._tokenizer.encode_with_offsets([self._prompt_text(conversation)])[0][0]

    def passages(self, conversation: Conversation) -> list[Passage]:
        """Return a conversation to learn from. It is one passage, unless the template rewrites its earlier turns."""
        return [self._tokenized(text, spans) for text, spans in self._texts(conversation)]

    def _prompt_text(self, conversation: Conversation) -> str:
        messages, tools = self._prepared(conversation)
        text = self._apply(messages, tools, asking=True)
        _refuse_omissions(messages, text)
        return self._marked(text)

    def _texts(self, conversation: Conversation) -> Iterator[tuple[str, list[tuple[int, int]]]]:
        """Yield the text of each passage, with the characters that the assistant writes."""
        messages, tools = self._prepared(conversation)
        text = ""
        spans: list[tuple[int, int]] = []
        for number, message in enumerate(messages):
            if message["role"] != "assistant" or message.get("weight") == 0:
                continue
            prompt = self._apply(messages[:number], tools, asking=True)
            _refuse_omissions(messages[:number], prompt)
            prompt = self._marked(prompt)
            reply = self._reply(prompt, messages[: number + 1], tools)
            _refuse_omissions([message], reply, whole=True)
            if spans:
                kept = _common_length(text, prompt)
                is_closed = text[spans[-1][0] : kept].rstrip().endswith(PLACEHOLDER_MARK)
                if is_closed and text[kept:].strip() in ("", self._end_of_a_conversation):
                    spans[-1] = (spans[-1][0], kept)
                else:
                    yield text, spans
                    spans = []
            text = prompt + reply + self._closings["tool_calls" in message]
            spans.append((len(prompt), len(text)))
        if spans:
            yield text, spans

    def _reply(self, prompt: str, messages: list[Message], tools: list[dict[str, Any]] | None) -> str:
        """Return the last message as the model is to write it after its prompt."""
        answered = self._marked(self._apply(messages, tools))
        if answered.startswith(prompt):
            return answered[len(prompt) :]
        # The template shows the prompt otherwise once it has its reply. Mistral's then drops the system's message.
        probe = self._marked(self._apply([*messages[:-1], _ASSISTANT], tools))
        return answered[min(_common_length(answered, probe), probe.rindex(_ANSWER) - self._lead_length) :]

    @functools.cached_property
    def _lead_length(self) -> int:
        """How many characters the template puts between a prompt and the words of its reply."""
        prompt = self._marked(self._apply([_USER], asking=True))
        answered = self._marked(self._apply([_USER, _ASSISTANT]))
        return answered.rindex(_ANSWER) - _common_length(prompt, answered)

    @functools.cached_property
    def end_of_turn(self) -> list[int]:
        """The special tokens with which the assistant ends its turn."""
        after = self._marked(self._apply([_USER, _ASSISTANT])).rpartition(_ANSWER)[2]
        encoded = self._tokenizer.encode_with_offsets([after + closing for closing in self._closings])
        ends = (next(filter(self._tokenizer.is_special, ids.tolist()), None) for ids, _ in encoded)
        return [token for token in dict.fromkeys(ends) if token is not None]

    @functools.cached_property
    def _closings(self) -> tuple[str, str]:
        """What must be added to a reply, and to a call, for the model to learn where it ends.

        Most templates close a turn themselves. GLM's leaves that to the marker of the next, and some have no marker.
        """
        if PLACEHOLDER.search(self._marked(self._apply([_USER, _ASSISTANT])).rpartition(_ANSWER)[2]):
            return "", ""
        opening = PLACEHOLDER.search(self._marked(self._plain).rpartition(_ANSWER)[2])
        closing = opening[0] if opening else self._marked(self._pretrained.eos_token or "")
        if not self.knows_tools:
            return closing, closing
        messages, tools = [_USER, tool_calls.PROBE_CALL, tool_calls.PROBE_RESULT], [tool_calls.PROBE_TOOL]
        called, answered = (self._marked(self._apply(part, tools)) for part in (messages[:2], messages))
        opening = PLACEHOLDER.search(answered, _common_length(called, answered))
        return closing, opening[0] if opening else closing

    @functools.cached_property
    def shows_reasoning(self) -> bool:
        return "probereason" in self._apply([_USER, _ASSISTANT | {"reasoning_content": "probereason"}])

    @functools.cached_property
    def knows_tools(self) -> bool:
        """Whether the template shows tools, calls and results. If not, they are written into the messages."""
        return self._shows([_USER, tool_calls.PROBE_CALL, tool_calls.PROBE_RESULT])

    @functools.cached_property
    def _takes_any_id(self) -> bool:
        """Mistral's templates take only ids of nine characters."""
        return self._shows(tool_calls.with_ids([_USER, tool_calls.PROBE_CALL, tool_calls.PROBE_RESULT], length=12))

    def _shows(self, probe: list[Message]) -> bool:
        try:
            text = self._apply(probe, [tool_calls.PROBE_TOOL])
        except BadRow:
            return False
        return all(word in text for word in tool_calls.PROBE_WORDS)

    @functools.cached_property
    def call_opening(self) -> str:
        """The text with which the model begins a call, as it reads once special tokens are left out."""
        conversation: Conversation = {"messages": [_USER, tool_calls.PROBE_CALL], "tools": [tool_calls.PROBE_TOOL]}
        ((ids, learnt),) = self.passages(conversation)
        return tool_calls.opening_of(self._pretrained.decode(ids[learnt].tolist(), skip_special_tokens=True))

    def _prepared(self, conversation: Conversation) -> tuple[list[Message], list[dict[str, Any]] | None]:
        messages, tools = conversation["messages"], conversation["tools"]
        if self._plain_joint and any(self._plain_joint in message["content"] for message in messages):
            raise BadRow(f"a message has {self._plain_joint!r}, with which this model's template ends a user's turn")
        messages = [
            _escaped(message, self._in_a_reply if message["role"] == "assistant" else self._in_a_text)
            for message in messages
        ]
        tools = _escaped(tools, self._in_a_text)
        if tools or any("tool_calls" in message for message in messages):
            if not self.knows_tools:
                messages, tools = tool_calls.written_out(messages, tools), []
            elif not self._takes_any_id:
                messages = tool_calls.with_ids(messages, length=9)
        if len(messages) > 1 and messages[0]["role"] == "system" and not self._knows_the_system:
            system, first, *rest = messages
            messages = [first | {"content": f"{system['content']}\n\n{first['content']}"}, *rest]
        return messages, tools or None

    def _apply(self, messages: list[Message], tools: list[dict[str, Any]] | None = None, asking: bool = False) -> str:
        source = self._source_for(tools)
        try:
            return str(
                self._pretrained.apply_chat_template(
                    messages,
                    tools=tools,
                    chat_template=source,
                    add_generation_prompt=asking,
                    tokenize=False,
                    **self._variables,
                )
            )
        except (jinja2.TemplateError, TypeError, ValueError, IndexError) as error:
            said = str(error) if str(error) in source else type(error).__name__  # any other words may be a user's
            raise BadRow(f"the model's chat template refuses it ({said})") from None

    def _source_for(self, tools: list[dict[str, Any]] | None) -> str:
        source = self._source or self._pretrained.get_chat_template(tools=tools)
        return _CLOCK.sub(lambda call: repr(self._today.strftime(call[2])), source)

    def _marked(self, text: str) -> str:
        return self._tokenizer.marked(text).replace(_ESCAPE, "")

    def _tokenized(self, text: str, spans: list[tuple[int, int]]) -> Passage:
        """One token may span the joint of a prompt and its reply. The prompt then keeps its own, as it will in use."""
        ids, offsets = self._tokenizer.encode_with_offsets([text])[0]
        learnt = np.zeros(len(ids), dtype=bool)
        for number, (start, end) in enumerate(spans):
            if ((offsets[:, 0] < start) & (start < offsets[:, 1])).any() and text[start - 1] != " ":
                before = self._tokenized(text[:start], spans[:number])
                after = self._tokenized(text[start:], [(first - start, last - start) for first, last in spans[number:]])
                return Passage(*(np.concatenate(parts) for parts in zip(before, after, strict=True)))
            # Some tokenizers leave white space out of a token's offsets, which may then be empty.
            learnt |= (offsets[:, 0] < end) & (offsets[:, 1] > start)
        return Passage(ids, learnt)

    @functools.cached_property
    def _knows_the_system(self) -> bool:
        try:
            return _ANSWER in self._apply([{"role": "system", "content": _ANSWER}, _USER], asking=True)
        except BadRow:
            return False

    @functools.cached_property
    def _plain_joint(self) -> str:
        """The words between a question and its answer, if no marker is among them. A text could spell those."""
        joint = self._plain.partition(_QUESTION)[2].partition(_ANSWER)[0].strip()
        return "" if self._tokenizer.contains_special_token(joint) else joint

    @functools.cached_property
    def _end_of_a_conversation(self) -> str:
        """What the template puts after a last turn, and after no other."""
        texts = self._apply([_USER, _ASSISTANT]), self._plain
        last, earlier = (self._marked(text).partition(_ANSWER)[2] for text in texts)
        return last[_common_length(last, earlier) :].strip()


def _common_length(first: str, second: str) -> int:
    """Return the length of the start that two marked texts share. It never ends inside a placeholder."""
    length = len(os.path.commonprefix([first, second]))  # noqa: RUF071 - these are no paths
    for placeholder in PLACEHOLDER.finditer(first, max(length - 64, 0)):
        if placeholder.start() < length < placeholder.end():
            return placeholder.start()
    return length


def _refuse_omissions(messages: list[Message], text: str, whole: bool = False) -> None:
    """A template may drop the reasoning of earlier turns, and nothing else. With `whole`, not even that."""
    text = PLACEHOLDER.sub(" ", text)
    for message in messages:
        content = message["content"] if whole else message["content"].rpartition("</think>")[2]
        content = _MAY_BE_CONSUMED.sub(" ", content)
        words = re.findall(r"\w+", f"{content[:200]} {content[-200:]}")
        names = [call["function"]["name"] for call in message.get("tool_calls", ())]
        if not all(word in text for word in {*words, *names}):
            raise BadRow(f"the model's chat template leaves out a message of the {message['role']}, or a part of it")


def _escaped(value: Any, markers: re.Pattern[str]) -> Any:
    if isinstance(value, str):
        return markers.sub(lambda first: first[0] + _ESCAPE, value)
    if isinstance(value, list):
        return [_escaped(each, markers) for each in value]
    if isinstance(value, dict):
        return {_escaped(key, markers): _escaped(each, markers) for key, each in value.items()}
    return value


def _with_special(tokenizer: Tokenizer, markers: set[str]) -> Tokenizer:
    """Return a tokenizer that reads these added tokens as plain text too, unless they are marked."""
    if not markers:
        return tokenizer
    pretrained = copy.deepcopy(tokenizer.pretrained)
    backend = pretrained.backend_tokenizer
    chosen = [each for each in backend.get_added_tokens_decoder().values() if each.content in markers]
    for token in chosen:
        token.special = True
    backend.add_special_tokens(chosen)
    return Tokenizer(pretrained, tokenizer.max_length)
