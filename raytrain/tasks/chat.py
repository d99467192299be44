"""An instruction model on conversations, in its own chat template. Only the assistant's turns count in the loss."""

import datetime
import functools
import itertools
import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar, Literal

import numpy as np
import torch
from pydantic import Field, JsonValue, field_validator

from raytrain.config.data import ReadOptions
from raytrain.data.conversations import (
    Conversation,
    conversation_columns,
    conversation_in,
    messages_in,
    spelt_out,
    text_of,
    without_replies,
)
from raytrain.data.records import BadRow, Column, Encoded, Example, Record
from raytrain.data.tokenizer import Tokenizer
from raytrain.kernels import sequences
from raytrain.models import hf
from raytrain.tasks.completion import Completion
from raytrain.tasks.core.batch import Batch
from raytrain.tasks.core.capabilities import PacksExamples, SampleRecord, ShowsExample
from raytrain.tasks.core.chat_template import ChatTemplate
from raytrain.tasks.core.generation import Generated
from raytrain.tasks.core.generation_options import GenerationOptions, GenerationParameters
from raytrain.tasks.core.sequence import flag_truncation
from raytrain.tasks.core.task import Scores, Task, TaskProperties
from raytrain.tasks.core.token_logits import logits_at
from raytrain.tasks.core.tool_calls import calls_in

MAX_NEW_TOKENS = 32_768
_LONGEST_CONTEXT = 1 << 20
"""A tokenizer that claims more than this knows nothing of its model."""
_SCORED_AT_A_TIME = 2048
_NOTHING_TO_LEARN = "have no reply within data.max_length, and are not trained on"
_REWRITTEN = "are learnt a turn at a time, since the model's template shows a turn otherwise once it is an earlier one"
_NO_REASONING = "have a reasoning_content, which is not learnt, since the model's template does not show it"
_TOOLS_WRITTEN_OUT = "have tools, which the model's template lacks, so they are written into the messages"
_SET_BY_RAYTRAIN = ("conversation", "messages", "tools", "chat_template", "tokenize", "add_generation_prompt")


class ChatOptions(GenerationOptions):
    """How a conversation is shown to the model, and how long a reply may be."""

    template: Literal["{text}"] = "{text}"
    max_new_tokens: int = Field(default=512, ge=1, le=MAX_NEW_TOKENS)
    chat_template: str | None = None
    """Jinja text to use in place of the tokenizer's own template."""
    template_variables: dict[str, JsonValue] = Field(default_factory=dict)
    today: datetime.date = datetime.date(2025, 1, 1)
    """The date that a template is shown. The clock's would make a resumed run differ."""

    @field_validator("template_variables")
    @classmethod
    def _are_the_templates_own(cls, value: dict[str, JsonValue]) -> dict[str, JsonValue]:
        if taken := [key for key in value if key in _SET_BY_RAYTRAIN]:
            raise ValueError(f"{taken[0]} is set by raytrain")
        return value


class ChatParameters(GenerationParameters):
    """What an HTTP request may set."""

    max_new_tokens: int = Field(default=512, ge=1, le=MAX_NEW_TOKENS)


class Chat(Completion, PacksExamples, SampleRecord, ShowsExample):
    """A record's `extra` is its `Conversation`, and its `text` is that in plain words, less the last reply.

    A labelled example has in `learnt` whether each token is the assistant's. Any other is a prompt. A micro-batch is
    one row with no padding, and its `lengths` keep the conversations apart.
    """

    Options = ChatOptions
    options: ChatOptions
    Parameters = ChatParameters
    metrics: ClassVar[tuple[str, ...]] = ("loss", "perplexity", "token_accuracy")
    properties = TaskProperties(
        scoring="over the tokens of the assistant's turns, each given the true ones before it",
        uses_pooler=False,
        default_max_length=2048,
        reads_conversations=True,
        why_no_student="The chat task takes no teacher. Train it on a teacher's replies, as on any conversations.",
    )

    @functools.cached_property
    def template(self) -> ChatTemplate:
        options = self.options
        return ChatTemplate(self.tokenizer, options.chat_template, options.template_variables, options.today)

    def with_parameters(self, parameters: Any) -> Any:
        task = super().with_parameters(parameters)
        vars(task)["template"] = self.template  # it is slow to make
        return task

    def check(self, config: Any) -> None:
        hf.refuse_an_encoder(config)

    def signature(self) -> Any:
        return [super().signature(), self.tokenizer.pretrained.chat_template]

    def for_route(self, route: str) -> Task | None:
        return Completion(self.tokenizer, GenerationOptions(), saved_ends=self.saved_ends).for_route(route)

    # Records and examples

    def columns(self, reading: ReadOptions, labelled: bool) -> dict[str, Column]:
        columns = conversation_columns(reading)
        if labelled:
            named = reading.target or reading.label
            names = ("output", "completion", "response", "answer", "target")
            columns["answer"] = Column.named("data.target", named, *names, required=bool(named))
            columns["completion"] = Column.named("data.target", named, "completion", required=False)
        return columns

    def parse(self, cells: Mapping[str, Any], labelled: bool) -> Record:
        conversation = conversation_in(cells, from_a_training_file=labelled)
        messages = conversation["messages"]
        if not labelled:
            conversation["messages"] = without_replies(messages) or [{"role": "user", "content": ""}]
            self.template.check(conversation, asking=True)
            return Record("\n".join(map(text_of, conversation["messages"])), extra=conversation)
        if not (messages and messages[-1]["role"] == "assistant"):
            if cells.get("answer") is not None:
                messages += messages_in(spelt_out(cells["answer"]) or "", "assistant")
        elif cells.get("completion"):  # any other column beside whole conversations is taken for a note on them
            raise BadRow("the prompt ends with a reply of the assistant, and there is a completion too")
        while messages and messages[-1]["role"] != "assistant":
            messages.pop()
        if not any(each["role"] == "assistant" and each.get("weight") != 0 for each in messages):
            raise BadRow("the conversation has no reply of the assistant to learn from")
        self.check_replies(conversation)
        return Record("\n".join(map(text_of, messages[:-1])), None, [text_of(messages[-1])], conversation)

    def check_replies(self, conversation: Conversation) -> None:
        messages = conversation["messages"]
        if next(each["role"] for each in messages if each["role"] != "system") == "assistant":
            raise BadRow("the assistant speaks before the user does")
        if not all(text_of(each).strip() for each in messages if each["role"] == "assistant"):
            raise BadRow("a reply of the assistant is empty")
        self.template.check(conversation, asking=False)

    def sample(self, reading: ReadOptions) -> Record:
        return self.parse({"text": "Hello."}, labelled=False)

    def encode(self, records: Sequence[Record]) -> list[Encoded]:
        return [self._prompt(each) if each.answer is None else self._to_learn_from(each) for each in records]

    def _prompt(self, record: Record) -> Encoded:
        """A prompt that is too long loses its start."""
        conversation = record.extra or self.parse({"text": record.text}, labelled=False).extra
        ids = self.template.prompt(self.after_the_shots(conversation))
        return Encoded(record, [{"input_ids": ids[-self.prompt_room :]}], len(ids), len(ids) > self.prompt_room)

    def _to_learn_from(self, record: Record) -> Encoded:
        passages = self.template.passages(self.after_the_shots(record.extra))
        most = self.tokenizer.max_length
        examples = [{"input_ids": ids[:most], "learnt": learnt[:most].astype(np.int8)} for ids, learnt in passages]
        caution = None
        if not self.pack(examples):
            caution = _NOTHING_TO_LEARN
        elif (
            any("reasoning_content" in each for each in record.extra["messages"]) and not self.template.shows_reasoning
        ):
            caution = _NO_REASONING
        elif len(examples) > 1:
            caution = _REWRITTEN
        elif record.extra["tools"] and not self.template.knows_tools:
            caution = _TOOLS_WRITTEN_OUT
        tokens = max(len(ids) for ids, _ in passages)
        return Encoded(record, examples, tokens, tokens > most, caution)

    def after_the_shots(self, conversation: Conversation) -> Conversation:
        """Put each shot in as a turn of the user and one of the assistant, which is not learnt."""
        turns: list[dict[str, Any]] = []
        for shot in self.options.shots:
            turns += [
                {"role": "user", "content": shot.text},
                {"role": "assistant", "content": shot.answer, "weight": 0},
            ]
        messages = conversation["messages"]
        first = int(messages[0]["role"] == "system")
        return {"messages": messages[:first] + turns + messages[first:], "tools": conversation["tools"]}

    def pack(self, examples: list[Example]) -> list[Example]:
        return [example for example in examples if example["learnt"].any()]

    def shown_example(self, example: Example) -> list[tuple[str, bool]]:
        runs = itertools.groupby(zip(example["input_ids"].tolist(), example["learnt"], strict=True), lambda x: x[1])
        return [(self.tokenizer.pretrained.decode([token for token, _ in run]), bool(learnt)) for learnt, run in runs]

    # Training

    def collate(self, examples: Sequence[Example], rng: np.random.Generator) -> Batch:
        return packed(examples)

    def logits(self, model: Any, batch: Batch) -> torch.Tensor:
        with sequences.kept_apart(model, batch.inputs, batch.lengths, batch.answers["positions"]) as (inputs, places):
            return logits_at(model, inputs, places)

    # Predicting and scoring

    @property
    def context(self) -> int:
        """The most tokens in a prompt and its reply. It is the model's own limit, whatever it was trained on."""
        limit = self.tokenizer.pretrained.model_max_length
        return int(max(self.tokenizer.max_length, limit if limit <= _LONGEST_CONTEXT else 0))

    @property
    def prompt_room(self) -> int:
        return self.context - 1

    def room_after(self, prompt_length: int) -> int:
        return min(self.decoding.max_new_tokens, self.context - prompt_length)

    @property
    def stop_strings(self) -> list[str]:
        return [stop for stop in self.decoding.stop if stop]

    def ends(self, named: int | Sequence[int] | None) -> list[int]:
        return list(dict.fromkeys([*self.template.end_of_turn, *super().ends(named)]))

    def save(self, folder: Path, config: Any) -> None:
        super().save(folder, config)
        if self.options.chat_template:
            (folder / "chat_template.jinja").write_text(self.options.chat_template, encoding="utf-8")

    def infer(self, model: Any, examples: Sequence[Example]) -> list[Any]:
        """Write a reply to each prompt. A labelled example gets its summed loss, and its right and total tokens."""
        if "learnt" not in examples[0]:
            return super().infer(model, examples)
        return self.token_sums(model, examples)

    def token_sums(self, model: Any, rows: Sequence[Example]) -> list[np.ndarray]:
        count = max(_SCORED_AT_A_TIME // max(len(row["input_ids"]) for row in rows), 1)
        sums = []
        for start in range(0, len(rows), count):
            batch = packed(rows[start : start + count]).to(model.device)
            logits = self.logits(model, batch)
            right = logits.argmax(dim=1) == batch.answers["labels"]
            table = torch.stack([self.row_losses(logits, batch), right, torch.ones_like(right)], dim=1).cpu().double()
            counts = [int(row["learnt"][1:].sum()) for row in rows[start : start + count]]
            sums += [part.sum(dim=0).numpy() for part in table.split(counts)]
        return sums

    def calls_in(self, record: Record, text: str) -> tuple[str, list[dict[str, Any]]]:
        """Return a reply's own words, and the calls that it makes of the tools that the record offers."""
        tools = record.extra["tools"] if record.extra else []
        return calls_in(text, self.template.call_opening if tools else "", tools)

    def decode(self, item: Encoded, outputs: Sequence[Generated]) -> dict[str, Any]:
        text, calls = self.calls_in(item.record, outputs[0].text)
        return {"output": text.strip()} | ({"tool_calls": calls} if calls else {}) | flag_truncation(item)

    def spaced_as_asked(self, record: Record, text: str) -> str:
        return text

    def judge(self, item: Encoded, outputs: Sequence[Any]) -> Any:
        return np.sum(outputs, axis=0).tolist()

    def score(self, outcomes: Sequence[Any]) -> Scores:
        total, right, tokens = np.sum(outcomes, axis=0).tolist()
        loss = total / tokens if tokens else math.nan
        return Scores({"loss": loss, "perplexity": math.exp(min(loss, 700)), "token_accuracy": right / max(tokens, 1)})


def packed(rows: Sequence[Example]) -> Batch:
    """Join conversations into one row. A token that is learnt is the label of the position before it."""
    ids = np.concatenate([row["input_ids"] for row in rows])
    positions = np.flatnonzero(np.concatenate([np.append(row["learnt"][1:], 0) for row in rows]))
    lengths = tuple(len(row["input_ids"]) for row in rows)
    inputs = {"input_ids": ids[None], "position_ids": np.concatenate([*map(np.arange, lengths)])[None]}
    answers = {"labels": ids[positions + 1], "positions": positions}
    tensors = ({name: torch.from_numpy(each).long() for name, each in part.items()} for part in (inputs, answers))
    return Batch(next(tensors), next(tensors), len(positions), lengths)


def chat_task_of(task: Task) -> Chat | None:
    """Return the task with which a model chats: its own, or one for any causal model that has a template."""
    if isinstance(task, Chat):
        return task
    can_chat = task.head == Chat.head and task.tokenizer.pretrained.chat_template
    return _plain_chat(task.tokenizer) if can_chat else None


@functools.lru_cache(8)
def _plain_chat(tokenizer: Tokenizer) -> Chat:
    return Chat(tokenizer, ChatOptions())
