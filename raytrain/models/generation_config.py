"""A model's `generation_config.json`, which says which tokens end its texts and how it is meant to decode."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import transformers

from raytrain.data.tokenizer import Tokenizer
from raytrain.errors import InputError
from raytrain.models import compat

FILE = "generation_config.json"

_ONLY_FOR_SAMPLING = ("temperature", "top_k", "top_p", "min_p", "typical_p")
_ONLY_FOR_BEAMS = ("early_stopping", "length_penalty")
_DECODING_OPTIONS = ("num_beams", "length_penalty", "repetition_penalty", "no_repeat_ngram_size", "min_new_tokens")


def read(folder: Path) -> dict[str, Any]:
    """Return the stored settings. Older models have them in `config.json`, which is where transformers looks next."""
    file = folder / FILE if (folder / FILE).is_file() else folder / "config.json"
    try:
        return dict(json.loads(file.read_bytes()))
    except (ValueError, TypeError) as error:
        raise InputError(f"{file} is not a JSON object: {error}") from None


def listed(eos_ids: int | Sequence[int] | None) -> list[int]:
    """Return an `eos_token_id`, which may be one id, several or none, as a list."""
    return [eos_ids] if isinstance(eos_ids, int) else list(eos_ids or ())


def decoding_options(stored: Mapping[str, Any], has_decoder: bool) -> dict[str, Any]:
    """Return what the stored settings say about decoding, under the names of a task's options."""
    found = {name: stored.get(name) for name in _DECODING_OPTIONS} | {"stop": stored.get("stop_strings")}
    if has_decoder and found["min_new_tokens"] is None and stored.get("min_length"):
        found["min_new_tokens"] = stored["min_length"] - 1  # that counts the decoder's first token
    return {name: value for name, value in found.items() if value is not None}


def eos_ids_after_training(start: Path | None, tokenizer: Tokenizer, rules: int) -> list[int]:
    """Return the end token that is trained, and the starting model's other end tokens if they are special.

    An ordinary token cannot end a text any more, since a target may contain it.
    """
    named = listed(read(start).get("eos_token_id")) if start and rules > 1 else []
    return list(dict.fromkeys([tokenizer.end_id, *filter(tokenizer.is_special, named)]))


def write_initial(folder: Path, config: Any, eos_ids: Sequence[int]) -> None:
    """Write the file for a model that is about to be trained. It is evaluated and saved with these end tokens."""
    settings = transformers.GenerationConfig.from_model_config(config)
    settings.update(eos_token_id=_as_stored(eos_ids))
    compat.mark_as_chosen(settings)
    settings.to_json_file(folder / FILE)


def revise(
    folder: Path, generate_kwargs: Mapping[str, Any], tokenizer: Tokenizer, eos_ids: Sequence[int], limit: int
) -> None:
    """Change a trained model's file so that plain transformers decodes and stops as the task does.

    `max_new_tokens` is left out, as it is the caller's choice. `max_length` is set, or transformers would stop after 20
    tokens.
    """
    stored = transformers.GenerationConfig.from_pretrained(folder)
    unused = _ONLY_FOR_SAMPLING + (_ONLY_FOR_BEAMS if generate_kwargs["num_beams"] == 1 else ())
    tokens = {"eos_token_id": _as_stored(eos_ids), "pad_token_id": tokenizer.pad_id}
    lengths = {"max_new_tokens": None, "max_length": limit}
    stored.update(**dict.fromkeys(unused) | dict(generate_kwargs) | tokens | lengths)
    stored.save_pretrained(folder)


def _as_stored(eos_ids: Sequence[int]) -> int | list[int]:
    return eos_ids[0] if len(eos_ids) == 1 else list(eos_ids)
