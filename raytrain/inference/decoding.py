"""One text while it is being written: the choice of each token, and the text that is safe to send so far."""

from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

import torch
import transformers

from raytrain.data.records import Encoded
from raytrain.tasks.completion import Completion
from raytrain.tasks.core import overrides
from raytrain.tasks.core.generation import Generated
from raytrain.tasks.core.task import Task

Finish = Literal["eos_token", "stop_sequence", "length"]

_PROMPT_TOKENS_DECODED = 8
"""Decoded alone, a text would lose its leading space to some tokenizers."""
_ONLY_IN_GENERATE = (
    "bad_words_ids",
    "suppress_tokens",
    "begin_suppress_tokens",
    "sequence_bias",
    "forced_eos_token_id",
)


class Token(NamedTuple):
    """One step of a text."""

    id: int
    text: str
    """The text that has become final with this token. It is empty while a character or a stop string is half done."""
    number: int
    """How many tokens have been written, with this one."""
    finish: Finish | None = None
    spelling: str = ""
    """The token by itself."""
    logprob: float | None = None
    """The model's own, before any temperature or penalty."""
    likeliest: Sequence[tuple[str, float]] = ()


def writes_token_by_token(task: Task, model: Any) -> bool:
    """Return whether a `Draft` writes what the task's own `infer` would."""
    if not isinstance(task, Completion) or task.decoding.num_beams > 1:
        return False
    changed = any(overrides.is_overridden(task, name) for name in ("infer", "generate", "generate_ids", "reply"))
    return not changed and not any(getattr(model.generation_config, key, None) for key in _ONLY_IN_GENERATE)


class Draft:
    """Holds all that decides a text but the model, with random numbers of its own. So no other text can change it."""

    def __init__(
        self, task: Completion, item: Encoded, model: Any, likeliest: int = 0, choices: Sequence[Sequence[int]] = ()
    ) -> None:
        """Each token comes with the `likeliest` alternatives. With `choices`, the tokens are those of one of them."""
        self.item = item
        self.ids: list[int] = item.examples[0]["input_ids"].tolist()
        self.prompt_length = len(self.ids)
        self.room = task.room_after(self.prompt_length)
        self.generated: Generated | None = None
        """The whole text, once it has ended."""
        self._task = task
        self._likeliest = likeliest
        self._choices = choices
        self._ends = task.ends(model.generation_config.eos_token_id)
        self._stops = task.stop_strings
        self._sent = 0
        self._start = max(self.prompt_length - _PROMPT_TOKENS_DECODED, 0)
        while self._start and task.tokenizer.text(self.ids[self._start :]).startswith("\ufffd"):  # it is in a character
            self._start -= 1
        self._prompt_characters = len(task.tokenizer.text(self.ids[self._start :]))
        settings = task.generate_kwargs()
        self._processors = _processors(settings, self.prompt_length, self._ends)
        self._generator = torch.Generator() if settings["do_sample"] else None
        if self._generator:
            seed = task.decoding.seed
            self._generator.manual_seed(self._generator.seed() if seed is None else seed)

    def advance(self, logits: torch.Tensor) -> Token:
        """Choose the next token, given its logits on the host."""
        token = self._choose(logits)
        self.ids.append(token)
        text, finish = self._text()
        number = len(self.ids) - self.prompt_length
        if finish:
            self.generated = Generated(text, number, ended=finish != "length")
        final = self._task.spaced_as_asked(self.item.record, text if finish else self._settled(text))
        new, self._sent = final[self._sent :], max(self._sent, len(final))
        logs = logits.log_softmax(dim=0)
        values, others = logs.topk(self._likeliest)
        likeliest = [
            (self._spelling(other), value) for other, value in zip(others.tolist(), values.tolist(), strict=True)
        ]
        return Token(token, new, number, finish, self._spelling(token), float(logs[token]), likeliest)

    def _choose(self, logits: torch.Tensor) -> int:
        scores = self._processors(torch.tensor([self.ids]), logits[None].clone()) if self._processors else logits[None]
        if self._choices:
            written = self.ids[self.prompt_length :]
            open_choices = (each[len(written) :] for each in self._choices if list(each[: len(written)]) == written)
            allowed = sorted({token for rest in open_choices for token in (rest[:1] or self._ends)})
            return allowed[int(logits[allowed].argmax())]
        if self._generator:
            return int(torch.multinomial(scores.softmax(dim=1), 1, generator=self._generator))
        return int(scores.argmax())

    def _text(self) -> tuple[str, Finish | None]:
        has_ended = self.ids[-1] in self._ends
        text = self._task.tokenizer.text(self.ids[self._start : len(self.ids) - has_ended])[self._prompt_characters :]
        if places := [text.index(stop) for stop in self._stops if stop in text]:
            return text[: min(places)], "stop_sequence"
        if has_ended:
            return text, "eos_token"
        return text, "length" if len(self.ids) - self.prompt_length >= self.room else None

    def _settled(self, text: str) -> str:
        text = text.rstrip("\ufffd")
        return text[: min((start_of_a_part(text, stop) for stop in self._stops), default=len(text))]

    def _spelling(self, token: int) -> str:
        return str(self._task.tokenizer.pretrained.backend_tokenizer.decode([token], skip_special_tokens=False))


def start_of_a_part(text: str, marker: str) -> int:
    """Return where a text ends in the beginning of a marker, or else its length."""
    first = max(len(text) - len(marker) + 1, 0)
    return next((start for start in range(first, len(text)) if marker.startswith(text[start:])), len(text))


def _processors(settings: dict[str, Any], prompt_length: int, ends: list[int]) -> Any:
    """Return what transformers' `generate` applies under these settings, in its order."""
    found = transformers.LogitsProcessorList()
    if settings["repetition_penalty"] != 1:
        found.append(transformers.RepetitionPenaltyLogitsProcessor(float(settings["repetition_penalty"])))
    if settings["no_repeat_ngram_size"]:
        found.append(transformers.NoRepeatNGramLogitsProcessor(settings["no_repeat_ngram_size"]))
    if settings["min_new_tokens"]:
        found.append(transformers.MinNewTokensLengthLogitsProcessor(prompt_length, settings["min_new_tokens"], ends))
    if settings["do_sample"]:
        found.append(transformers.TemperatureLogitsWarper(float(settings["temperature"])))
        if settings["top_k"]:
            found.append(transformers.TopKLogitsWarper(settings["top_k"]))
        if settings["top_p"] < 1:
            found.append(transformers.TopPLogitsWarper(settings["top_p"]))
    return found
