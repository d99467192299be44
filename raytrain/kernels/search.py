"""Greedy and beam search that write what transformers' own do, with less work.

A text leaves the batch as soon as it is settled. The beams of a text also share its source, which transformers would
project, store and copy once for each of them. `generate` still prepares the settings, and is given `search` to call.
"""

import functools
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from transformers.modeling_outputs import BaseModelOutput

from raytrain.kernels import compat
from raytrain.kernels.sequences import DECODERS, rotary_limit
from raytrain.kernels.switch import kernels_are_on

_CROSS_ATTENTION = {"t5": ("EncDecAttention", "mask"), "bart": ("encoder_attn", "attention_mask")}
"""The name of each such model type's attention over the source, and that of its argument for the mask."""
_SETTINGS_BY_ROW = (
    "encoder_no_repeat_ngram_size",
    "encoder_repetition_penalty",
    "guidance_scale",
    "watermarking_config",
    "cache_implementation",
    "num_beam_groups",
    "penalty_alpha",
    "prompt_lookup_num_tokens",
)
"""A generation config with one of these keeps something for each row, or searches in another way."""
_ENCODED_AT_A_TIME = 512
"""So many tokens keep a CPU's matrix products efficient, and their activations in its cache."""
_NEVER = -1e9
"""The score that transformers gives to a beam that must not be chosen."""


def can_search(model: Any, inputs: Mapping[str, torch.Tensor], settings: Mapping[str, Any]) -> bool:
    """Return whether `search` can stand in for what `generate` would do with these inputs and settings."""
    config = model.config
    # A decoder's penalties keep each row's padding, so no row can leave.
    has_penalties = settings.get("repetition_penalty", 1) != 1 or settings.get("no_repeat_ngram_size")
    return (
        kernels_are_on()
        and (config.is_encoder_decoder or not has_penalties)
        and config.model_type in ("gpt2", *DECODERS, *_CROSS_ATTENTION)
        and inputs.keys() == {"input_ids", "attention_mask"}
        and not (settings["do_sample"] or rotary_limit(config) or hasattr(model, "own_head"))
        and not any(getattr(model.generation_config, key, None) for key in _SETTINGS_BY_ROW)
    )


def search(
    model: Any,
    input_ids: torch.Tensor,
    logits_processor: Any,
    stopping_criteria: Any,
    generation_config: Any,
    **more: Any,
) -> torch.Tensor:
    """Return the tokens of each text, after its prompt and before any padding. Each row comes once for each beam."""
    beams = generation_config.num_beams
    rows = _Rows(model, input_ids, more.get("attention_mask"), more.get("encoder_outputs"), beams)
    written = input_ids.new_full(
        (len(input_ids) // beams, generation_config.max_length), generation_config.pad_token_id
    )
    if beams == 1:
        _greedy(rows, logits_processor, stopping_criteria, written)
    else:
        _beam_search(rows, logits_processor, stopping_criteria, generation_config, written)
    return written


class _Rows:
    """The beams that are still being written, with what the model has kept of them."""

    def __init__(self, model: Any, ids: torch.Tensor, mask: torch.Tensor | None, encoded: Any, beams: int) -> None:
        self.ids = ids
        self.texts = torch.arange(len(ids) // beams, device=ids.device)
        """The number of each text that is left."""
        self._model = model
        self._source = encoded.last_hidden_state if encoded else None
        if mask is None:  # `generate` drops a mask that hides nothing
            mask = ids.new_ones(ids.shape if self._source is None else self._source.shape[:2])
        self._mask = mask
        self._beams = beams
        self._cache: Any = None

    def next_logits(self) -> torch.Tensor:
        unread = self.ids if self._cache is None else self.ids[:, -1:]
        if self._source is None:
            places = (self._mask.cumsum(dim=1) - 1).clamp(min=0)[:, -unread.shape[1] :]
            inputs = {"input_ids": unread, "position_ids": places, "logits_to_keep": 1}
        else:
            inputs = {"decoder_input_ids": unread, "encoder_outputs": BaseModelOutput(self._source)}
        with _sharing_the_source(self._model, self._beams):  # for one pass only, since a server lets others in between
            output = self._model(**inputs, attention_mask=self._mask, cache=self._cache, use_cache=True)
        self._cache = output.cache
        logits: torch.Tensor = output.logits[:, -1].float()
        return logits

    def go_on(self, ids: torch.Tensor, parents: torch.Tensor, unsettled: torch.Tensor) -> None:
        """Take each row's `ids`, which continue those of the row in `parents`, and keep only the `unsettled` texts."""
        kept = unsettled.nonzero()[:, 0]
        some_left = len(kept) < len(self.texts)
        rows = unsettled.repeat_interleave(self._beams).nonzero()[:, 0]
        self.ids = ids[rows]
        self.texts = self.texts[kept]
        self._mask = self._mask[rows]
        if self._source is None:
            self._mask = torch.nn.functional.pad(self._mask, (0, 1), value=1)
        elif some_left:
            self._source = self._source[rows]
            self._cache.cross_attention_cache.reorder_cache(kept)
        if some_left or self._beams > 1:
            own = self._cache if self._source is None else self._cache.self_attention_cache
            own.reorder_cache(parents[rows])


def _greedy(rows: _Rows, process: Any, stops: Any, written: torch.Tensor) -> None:
    while len(rows.texts):
        tokens = process(rows.ids, rows.next_logits()).argmax(dim=1, keepdim=True)
        ids = torch.cat([rows.ids, tokens], dim=1)
        written[rows.texts, : ids.shape[1]] = ids
        rows.go_on(ids, torch.arange(len(ids), device=ids.device), ~stops(ids, None))


def _beam_search(rows: _Rows, process: Any, stops: Any, config: Any, written: torch.Tensor) -> None:
    """Keep the scores of each text's best ended beams, and write the best of all. The rules are transformers'."""
    beams, prompt = config.num_beams, rows.ids.shape[1]
    candidates = beams * max(2, 1 + len(config.eos_token_id))  # so that enough of them go on, whichever end
    running = torch.zeros(len(rows.texts), beams, device=written.device)
    running[:, 1:] = _NEVER
    ended = torch.full_like(running, _NEVER)
    while count := len(rows.texts):
        logs = process(rows.ids, rows.next_logits().log_softmax(dim=1))
        scores, places = logs.add_(running.view(-1, 1)).view(count, -1).topk(candidates)
        parents = places // logs.shape[1] + beams * torch.arange(count, device=places.device)[:, None]
        ids = torch.cat([rows.ids[parents], (places % logs.shape[1])[..., None]], dim=2)
        ends = stops(ids.flatten(0, 1), None).view(count, -1)
        length = ids.shape[2] - prompt

        newly_ended = torch.where(ends, scores / length**config.length_penalty, _NEVER)[:, :beams]
        best, which = newly_ended.max(dim=1)
        better = (best > ended[:, 0]).nonzero()[:, 0]
        written[rows.texts[better], : ids.shape[2]] = ids[better, which[better]]
        ended = torch.cat([ended, newly_ended], dim=1).topk(beams).values

        running, chosen = (scores + ends * _NEVER).topk(beams)
        if config.early_stopping == "never" and config.length_penalty > 0:
            length = config.max_length - prompt
        unsettled = (running[:, 0] / length**config.length_penalty > ended[:, -1]) & ~ends.all(dim=1)
        if config.early_stopping is True:
            unsettled &= ended[:, -1] <= _NEVER
        ids = ids.take_along_dim(chosen[..., None], dim=1)
        rows.go_on(ids.flatten(0, 1), parents.gather(1, chosen).flatten(), unsettled)
        running, ended = running[unsettled], ended[unsettled]


@contextmanager
def _sharing_the_source(model: Any, beams: int) -> Iterator[None]:
    """Show attention over the source one row for each text, with its beams in the places of tokens."""
    name, mask = _CROSS_ATTENTION.get(model.config.model_type, (None, ""))

    def fold(_: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        one_each = {key: kwargs[key][::beams] for key in ("key_value_states", mask) if kwargs[key] is not None}
        return (args[0].reshape(-1, beams * args[0].shape[1], args[0].shape[2]), *args[1:]), kwargs | one_each

    def unfold(_: Any, args: Any, output: tuple[Any, ...]) -> tuple[Any, ...]:
        return output[0].reshape(len(output[0]) * beams, -1, output[0].shape[2]), *output[1:]

    with ExitStack() as hooks:
        for path, module in model.named_modules() if name and beams > 1 else ():
            if path.rpartition(".")[2] == name:
                hooks.enter_context(module.register_forward_pre_hook(fold, with_kwargs=True))
                hooks.enter_context(module.register_forward_hook(unfold))
        yield


@contextmanager
def encoding_once(model: Any) -> Iterator[None]:
    """Within the block, have a model's encoder read each text once, and on a CPU with little padding.

    Writing a text and scoring its reference both need its source, in batches of different sizes.
    """
    if not kernels_are_on() or model.config.model_type not in _CROSS_ATTENTION:
        yield
        return
    encoder = model.get_encoder()
    forward = encoder.forward
    known: dict[tuple[int, ...], torch.Tensor] = {}

    @functools.wraps(forward)  # `generate` passes only the arguments that the signature names
    def remembering(input_ids: torch.Tensor, attention_mask: torch.Tensor | None = None, **more: Any) -> Any:
        mask = torch.ones_like(input_ids) if attention_mask is None else attention_mask
        if not mask[:, 0].all():  # it is padded on the left
            return forward(input_ids=input_ids, attention_mask=mask, **more)
        lengths = mask.sum(dim=1).tolist()
        texts = [tuple(row[:length]) for row, length in zip(input_ids.tolist(), lengths, strict=True)]
        unread = sorted((row for row, text in enumerate(texts) if text not in known), key=lambda row: -lengths[row])
        while unread:
            width = lengths[unread[0]]
            count = max(_ENCODED_AT_A_TIME // width, 1) if input_ids.is_cpu else len(unread)
            rows, unread = unread[:count], unread[count:]
            found = forward(input_ids=input_ids[rows, :width], attention_mask=mask[rows, :width], **more)
            for row, states in zip(rows, found.last_hidden_state, strict=True):
                known[texts[row]] = states[: lengths[row]]
        first = known[texts[0]]
        padded = first.new_zeros(*input_ids.shape, first.shape[1])
        for row, text in enumerate(texts):
            padded[row, : len(text)] = known[text]
        return BaseModelOutput(padded)

    with compat.replaced_forward(encoder, remembering):
        yield
