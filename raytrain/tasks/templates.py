"""A record's texts, put into a template and cut to fit without losing any of the template's own words."""

import re
from collections.abc import Mapping, Sequence
from typing import Annotated

import numpy as np
from pydantic import AfterValidator

from raytrain.data.records import Record
from raytrain.data.tokenizer import Tokenizer
from raytrain.errors import InputError

_FIELD = re.compile(r"(\{text(?:_pair)?\})")


def _has_the_text(template: str) -> str:
    if "{text}" not in template:
        raise ValueError("put {text} where the text goes")
    return template


Template = Annotated[str, AfterValidator(_has_the_text)]
Part = tuple[str, bool]
"""Some of a prompt, and whether it may be cut."""


def filled(template: str, record: Record) -> list[Part]:
    fields: Mapping[str, str] = {"{text}": record.text, "{text_pair}": record.pair or ""}
    return [(fields.get(piece, piece), piece in fields) for piece in _FIELD.split(template)]


def fitted(
    tokenizer: Tokenizer, prompts: Sequence[list[Part]], room: int, continued: bool = False
) -> list[tuple[np.ndarray, int]]:
    """Each prompt's pieces, and how many it had.

    The longest texts lose their ends. If a prompt is to be `continued`, the text that ends it loses its start instead.
    """
    found = []
    texts = ["".join(text for text, _ in parts) for parts in prompts]
    for parts, (ids, spans) in zip(prompts, tokenizer.ids_and_spans(texts), strict=True):
        owners = np.cumsum([len(text) for text, _ in parts]).searchsorted(spans[:, 1])
        loose = np.flatnonzero(np.array([may_be_cut for _, may_be_cut in parts])[owners])
        if len(ids) - len(loose) >= room:
            raise InputError("The template leaves no room for a text. Shorten it, or raise data.max_length.")
        depths = loose - owners.searchsorted(owners[loose])
        if continued:
            depths = np.where(owners[loose] == owners[-1:], len(ids) - 1 - loose, depths)
        found.append((np.delete(ids, loose[np.argsort(-depths, kind="stable")[: max(len(ids) - room, 0)]]), len(ids)))
    return found


def refuse_a_stray_pair(template: str, column: str | None) -> None:
    if column and "{text_pair}" not in template:
        raise InputError("data.text_pair is set, but options.template has no {text_pair} to put it in.")
