"""Continuous batching (Yu et al., 2022): each pass gives every text its next token, and texts come and go freely.

transformers has its own, but that draws every request's tokens from one generator, so a seed could not fix an answer.
"""

import inspect
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from raytrain.inference.decoding import Draft, Token
from raytrain.kernels.sequences import Sequences, rotary_limit, takes_sequences
from raytrain.tasks.core.token_logits import logits_at

MOST_TEXTS = 64
PROMPT_TOKENS_IN_A_PASS = 256
"""A long prompt is read in parts of this size, so that the other texts go on meanwhile."""
_PASSES_OF_OVERTAKING = 256
"""For this long, smaller texts may go before one for which there is no room yet."""


@dataclass(eq=False)
class _Running:
    draft: Draft
    read: int = 0
    """How many of its tokens the model has read."""
    layers: dict[int, torch.Tensor] = field(default_factory=dict)
    """Each layer's keys and values, if it shares passes with other texts."""
    cache: Any = None
    """transformers' cache, if it has passes of its own."""

    @property
    def unread(self) -> int:
        return len(self.draft.ids) - self.read


class _WithCaches(Sequences):
    def __init__(self, parts: Sequence[tuple[_Running, int]]) -> None:
        super().__init__([count for _, count in parts])
        self._texts = [text for text, _ in parts]

    def with_earlier(self, number: int, layer: int, key: torch.Tensor, value: torch.Tensor) -> Sequence[torch.Tensor]:
        text = self._texts[number]
        if layer not in text.layers:
            text.layers[layer] = key.new_empty(2, 1, key.shape[1], _longest(text.draft), key.shape[3])
        keys, values = text.layers[layer].narrow(3, 0, text.read + key.shape[2])
        keys[:, :, text.read :] = key
        values[:, :, text.read :] = value
        return keys, values


class ContinuousBatch:
    """The texts that one model is writing. A text starts only when there is room for all its keys and values."""

    def __init__(self, model: Any, budget_bytes: int) -> None:
        self._model = model
        self.budget_tokens = budget_bytes // bytes_for_a_token(model.config, model.dtype)
        self._waiting: list[Draft] = []
        self._running: list[_Running] = []
        self._overtaken_passes = 0

    def __len__(self) -> int:
        return len(self._waiting) + len(self._running)

    def add(self, draft: Draft) -> None:
        self._waiting.append(draft)

    def drop(self, drafts: Sequence[Draft]) -> None:
        self._waiting = [each for each in self._waiting if each not in drafts]
        self._running = [each for each in self._running if each.draft not in drafts]

    @torch.inference_mode()
    def step(self) -> list[tuple[Draft, Token | Exception]]:
        """Make one pass, and return the tokens that it gave. A text that has ended, or has failed, leaves."""
        self._admit()
        parts = self._next_parts()
        shared = [part for part in parts if takes_sequences(self._model, _longest(part[0].draft))]
        outcomes = self._pass(shared) if shared else []
        for part in parts:
            if part not in shared:
                outcomes += self._pass([part])
        self.drop([draft for draft, outcome in outcomes if isinstance(outcome, Exception) or outcome.finish])
        return outcomes

    def _admit(self) -> None:
        free = self.budget_tokens - sum(_longest(each.draft) for each in self._running)
        first = self._waiting[:1]
        for draft in list(self._waiting):
            if len(self._running) < MOST_TEXTS and (_longest(draft) <= free or not self._running):
                self._waiting.remove(draft)
                self._running.append(_Running(draft))
                free -= _longest(draft)
            elif self._overtaken_passes > _PASSES_OF_OVERTAKING:
                break
        self._overtaken_passes = self._overtaken_passes + 1 if first and first == self._waiting[:1] else 0

    def _next_parts(self) -> list[tuple[_Running, int]]:
        """Return how many tokens of each text to read now. The shortest prompts go first, but the oldest always moves.

        A prompt is always cut at the same places, whatever else is being read.
        """
        parts = [(text, 1) for text in self._running if text.unread == 1]
        prompts = [text for text in self._running if text.unread > 1]
        left = PROMPT_TOKENS_IN_A_PASS
        for text in prompts[:1] + sorted(prompts[1:], key=lambda text: text.unread):
            count = min(text.unread, PROMPT_TOKENS_IN_A_PASS)
            if text is prompts[0] or count <= left:
                parts.append((text, count))
                left -= 0 if text is prompts[0] else count
        return parts

    def _pass(self, parts: list[tuple[_Running, int]]) -> list[tuple[Draft, Token | Exception]]:
        """If a pass fails, each text is tried alone, so that only the culprit sees the error."""
        due = [text.draft for text, count in parts if count == text.unread]
        try:
            is_shared = takes_sequences(self._model, _longest(parts[0][0].draft))
            logits = (self._shared_logits(parts) if is_shared else self._own_logits(*parts[0])).cpu()
        except Exception as error:  # noqa: BLE001 - it goes to whoever asked for the text
            if len(parts) == 1:
                return [(parts[0][0].draft, error)]
        else:
            for text, count in parts:
                text.read += count
            return [(draft, _advanced(draft, row)) for draft, row in zip(due, logits, strict=False)]
        return [outcome for part in parts for outcome in self._pass([part])]

    def _shared_logits(self, parts: list[tuple[_Running, int]]) -> torch.Tensor:
        device = self._model.device
        ids: list[int] = []
        places: list[int] = []
        lasts = []
        for text, count in parts:
            ids += text.draft.ids[text.read : text.read + count]
            places += range(text.read, text.read + count)
            if count == text.unread:
                lasts.append(len(ids) - 1)
        inputs = {
            "input_ids": torch.tensor([ids], device=device),
            "position_ids": torch.tensor([places], device=device),
        }
        with _WithCaches(parts).keywords(device) as keywords:
            return logits_at(self._model, inputs | keywords, torch.tensor(lasts or [0], device=device))

    def _own_logits(self, text: _Running, count: int) -> torch.Tensor:
        """A model that has no cache of the usual kind reads its whole text again."""
        has_a_cache = "cache" in inspect.signature(self._model.forward).parameters
        limit = rotary_limit(self._model.config)
        if limit and text.read <= limit < text.read + count:  # the keys so far have the wrong frequencies now
            text.cache = None
        ids = text.draft.ids[0 if text.cache is None else text.read : text.read + count]
        settings = {"cache": text.cache, "use_cache": True} if has_a_cache else {}
        output = self._model(input_ids=torch.tensor([ids], device=self._model.device), **settings)
        text.cache = output.cache if has_a_cache else None
        logits: torch.Tensor = output.logits[:, -1].float()
        return logits


def bytes_for_a_token(config: Any, dtype: torch.dtype) -> int:
    """Return the size of one token's keys and values in all layers."""
    heads = getattr(config, "num_attention_heads", 1)
    width = getattr(config, "head_dim", None) or config.hidden_size // heads
    key_heads = getattr(config, "num_key_value_heads", None) or heads
    return int(2 * config.num_hidden_layers * key_heads * width * dtype.itemsize)


def _longest(draft: Draft) -> int:
    return draft.prompt_length + draft.room


def _advanced(draft: Draft, logits: torch.Tensor) -> Token | Exception:
    try:
        return draft.advance(logits)
    except RuntimeError as error:  # such as logits that are not numbers
        return error
