"""Direct preference optimisation (Rafailov et al., 2023): of two replies, the chosen is made likelier than it was."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from pydantic import Field, PositiveFloat
from torch.nn.functional import logsigmoid

from raytrain.config.data import ReadOptions
from raytrain.data.conversations import (
    Conversation,
    Message,
    conversation_columns,
    conversation_in,
    messages_in,
    spelt_out,
    text_of,
)
from raytrain.data.records import BadRow, Column, Encoded, Example, Record
from raytrain.tasks.chat import Chat, ChatOptions, packed
from raytrain.tasks.core.batch import Batch, bundle
from raytrain.tasks.core.capabilities import CustomArchitecture, ScoredByReference
from raytrain.tasks.core.task import Scores

_SIDES = ("chosen", "rejected")
_ALIKE = "have two replies that are the same within data.max_length, and teach nothing"


class PreferenceOptions(ChatOptions):
    """The options of chat, and how far the model may stray."""

    label_smoothing: float = Field(default=0, ge=0, le=0)
    """DPO's loss has no use for it, so any other value is refused."""
    beta: PositiveFloat = 0.1
    """The larger it is, the nearer the model stays to the one that it started from."""


class Preference(Chat, ScoredByReference, CustomArchitecture):
    """A labelled record's `extra` is the prompt, and its `answer` has the chosen and the rejected message.

    Its example is a bundle of the two conversations. In training it has in `soft` the log-probability that the starting
    model gives to each reply. The metrics need no such reference, so any chat model can be scored.
    """

    Options = PreferenceOptions
    options: PreferenceOptions
    metrics = ("accuracy", "margin", "chosen_loss")
    lower_is_better = frozenset({"chosen_loss"})
    properties = dataclasses.replace(
        Chat.properties,
        scoring="accuracy goes by a reply's mean log-probability for a token, and margin by its sum",
        why_no_student="The preference task takes no teacher. Its reference is the model that it starts from.",
    )

    @classmethod
    def architecture(cls, config: Any, options: PreferenceOptions, tokenizer: Any) -> Any:
        """Turn dropout off, or the model would differ from its reference before it had learnt anything."""
        for name, value in config.to_dict().items():
            if name.endswith(("dropout", "pdrop")) and isinstance(value, float):
                setattr(config, name, 0.0)
        return config

    @property
    def blank_answer(self) -> Any:
        return None

    def columns(self, reading: ReadOptions, labelled: bool) -> dict[str, Column]:
        columns = conversation_columns(reading, required=not labelled or bool(reading.text))
        return columns | {side: Column("data.columns", (side,)) for side in _SIDES} if labelled else columns

    def parse(self, cells: Mapping[str, Any], labelled: bool) -> Record:
        if not labelled:
            return super().parse(cells, labelled)
        prompt = conversation_in(cells, from_a_training_file=True)
        chosen, rejected = (messages_in(spelt_out(cells[side]), "assistant") for side in _SIDES)
        if not (chosen and rejected and chosen[-1]["role"] == rejected[-1]["role"] == "assistant"):
            raise BadRow("chosen and rejected must each end with a reply of the assistant")
        if chosen[:-1] != rejected[:-1]:
            raise BadRow("chosen and rejected differ before their last message")
        prompt["messages"] = _joined(prompt["messages"], chosen)
        if not prompt["messages"]:
            raise BadRow("there is no prompt; name its column in data.text")
        replies = [chosen[-1], rejected[-1]]
        for reply in replies:
            self.check_replies(_answered(prompt, reply))
        return Record("\n".join(map(text_of, prompt["messages"])), None, replies, prompt)

    def _to_learn_from(self, record: Record) -> Encoded:
        answered = (Record(record.text, None, [], _answered(record.extra, reply)) for reply in record.answer)
        items = list(map(super()._to_learn_from, answered))
        rows = [item.examples[0] for item in items]
        are_alike = np.array_equal(rows[0]["input_ids"], rows[1]["input_ids"])
        caution = items[0].caution or (_ALIKE if are_alike else None)
        tokens = max(item.tokens for item in items)
        return Encoded(record, [bundle(rows)], tokens, tokens > self.tokenizer.max_length, caution)

    def shown_example(self, example: Example) -> list[tuple[str, bool]]:
        chosen, rejected = map(super().shown_example, _rows_of([example]))
        return [*chosen, ("\n\nand, rejected:\n", False), *rejected[1:]]

    def reference_scores(self, model: Any, examples: Sequence[Example]) -> list[np.ndarray]:
        return [-sums[:, 0].astype(np.float32) for sums in self.infer(model, examples)]

    def collate(self, examples: Sequence[Example], rng: np.random.Generator) -> Batch:
        rows = _rows_of(examples)
        batch = packed(rows)
        owners = np.repeat(np.arange(len(rows)), [row["learnt"][1:].sum() for row in rows])
        answers = {"owners": owners, "reference": np.concatenate([example["soft"] for example in examples])}
        tensors = {name: torch.from_numpy(values) for name, values in answers.items()}
        return dataclasses.replace(batch, answers=batch.answers | tensors, targets=len(examples))

    def loss(self, model: Any, batch: Batch) -> torch.Tensor:
        reference = batch.answers["reference"]
        token_losses = self.row_losses(self.logits(model, batch), batch)
        owned = batch.answers["owners"] == torch.arange(len(reference), device=reference.device)[:, None]
        chosen, rejected = (-(token_losses * owned).sum(dim=1) - reference).view(-1, 2).unbind(dim=1)
        return -logsigmoid(self.options.beta * (chosen - rejected)).sum()

    def infer(self, model: Any, examples: Sequence[Example]) -> list[Any]:
        if "learnt" not in examples[0]:
            return super().infer(model, examples)
        return list(np.stack(self.token_sums(model, _rows_of(examples))).reshape(len(examples), 2, -1))

    def judge(self, item: Encoded, outputs: Sequence[Any]) -> Any:
        """Return the summed loss and the number of tokens of the chosen reply, and then of the rejected."""
        return outputs[0][:, [0, 2]].flatten().tolist()

    def score(self, outcomes: Sequence[Any]) -> Scores:
        """A tie counts as half right."""
        chosen, chosen_tokens, rejected, rejected_tokens = np.array(outcomes, dtype=float).T
        lead = rejected / rejected_tokens.clip(min=1) - chosen / chosen_tokens.clip(min=1)
        accuracy = np.where(np.abs(lead) < 1e-5, 0.5, lead > 0).mean()
        values = accuracy, (rejected - chosen).mean(), chosen.sum() / max(chosen_tokens.sum(), 1)
        return Scores(dict(zip(self.metrics, map(float, values), strict=True)))


def _joined(prompt: list[Message], chosen: list[Message]) -> list[Message]:
    """Return all that comes before the two replies. The prompt may go on in `chosen`, or be repeated there."""
    *shared, reply = chosen
    if prompt[-1:] == [reply]:  # it is the whole chosen conversation
        prompt = prompt[:-1]
    system = [each for each in prompt[:1] if each["role"] == "system"]
    if shared and all(each in shared for each in prompt[len(system) :]):
        return shared if shared[0]["role"] == "system" else system + shared
    messages = prompt + shared
    if messages and messages[-1]["role"] == "assistant":
        raise BadRow("the prompt ends with a reply of the assistant")
    return messages


def _answered(prompt: Conversation, reply: Message) -> Conversation:
    """Return the conversation in which only this last reply is learnt."""
    earlier = [each | {"weight": 0} if each["role"] == "assistant" else each for each in prompt["messages"]]
    return {"messages": [*earlier, reply | {"weight": 1}], "tools": prompt["tools"]}


def _rows_of(examples: Sequence[Example]) -> list[Example]:
    return [
        {name: example[name][part] for name in ("input_ids", "learnt")}
        for example in examples
        for part in (slice(example["lengths"][0]), slice(example["lengths"][0], None))
    ]
