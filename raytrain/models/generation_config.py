"""A model's `generation_config.json`: where its texts end, and how it is meant to be searched."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import transformers

from raytrain.data.tokenizer import Tokenizer
from raytrain.errors import InputError

FILE = "generation_config.json"

_ONLY_FOR_SAMPLING = ("temperature", "top_k", "top_p", "min_p", "typical_p")
_ONLY_FOR_BEAMS = ("early_stopping", "length_penalty")
_OF_THE_SEARCH = ("num_beams", "length_penalty", "repetition_penalty", "no_repeat_ngram_size", "min_new_tokens")


def read(folder: Path) -> dict[str, Any]:
    """Older models have these settings in `config.json`, which is where transformers looks next."""
    file = folder / FILE if (folder / FILE).is_file() else folder / "config.json"
    try:
        return dict(json.loads(file.read_bytes()))
    except (ValueError, TypeError) as error:
        raise InputError(f"{file} is not a JSON object: {error}") from None


def listed(ends: int | Sequence[int] | None) -> list[int]:
    """`eos_token_id` is one id, several or none."""
    return [ends] if isinstance(ends, int) else list(ends or ())


def search_in(stored: Mapping[str, Any], has_decoder: bool) -> dict[str, Any]:
    """What these settings say of a search, under the names of a task's options."""
    found = {name: stored.get(name) for name in _OF_THE_SEARCH} | {"stop": stored.get("stop_strings")}
    if has_decoder and found["min_new_tokens"] is None and stored.get("min_length"):
        found["min_new_tokens"] = stored["min_length"] - 1  # that counts the decoder's first token
    return {name: value for name, value in found.items() if value is not None}


def ends_after_training(start: Path | None, tokenizer: Tokenizer, rules: int) -> list[int]:
    """The end that is trained, and the other special ones of the starting model. A target may hold any ordinary one."""
    named = listed(read(start).get("eos_token_id")) if start and rules > 1 else []
    return list(dict.fromkeys([tokenizer.end_id, *filter(tokenizer.is_special, named)]))


def stage(folder: Path, config: Any, ends: Sequence[int]) -> None:
    """For a model that is about to be trained. It is evaluated with these ends, and saved with them."""
    settings = transformers.GenerationConfig.from_model_config(config)
    settings.update(eos_token_id=_as_stored(ends), _from_model_config=False)
    settings.to_json_file(folder / FILE)


def revise(folder: Path, search: Mapping[str, Any], tokenizer: Tokenizer, ends: Sequence[int], limit: int) -> None:
    """So that plain transformers searches and stops as the task does.

    `max_new_tokens` is the caller's choice, not the model's. With no `max_length`, transformers would stop after 20.
    """
    stored = transformers.GenerationConfig.from_pretrained(folder)
    unused = _ONLY_FOR_SAMPLING + (_ONLY_FOR_BEAMS if search["num_beams"] == 1 else ())
    tokens = {"eos_token_id": _as_stored(ends), "pad_token_id": tokenizer.pad_id}
    stored.update(**dict.fromkeys(unused) | dict(search) | tokens | {"max_new_tokens": None, "max_length": limit})
    stored.save_pretrained(folder)


def _as_stored(ends: Sequence[int]) -> int | list[int]:
    return ends[0] if len(ends) == 1 else list(ends)
