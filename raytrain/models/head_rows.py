"""Matching the rows of a trained head to a new set of labels, by their names."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from raytrain.data.tags import UNTYPED, is_tag

UNNAMED = re.compile(r"LABEL_\d+")
"""transformers gives names like this to outputs that have none."""
_IN_IOB2 = {"S": "B", "U": "B", "E": "I", "L": "I"}

Rows = list[tuple[int, ...]]
"""Each new output starts as the mean of the stored rows that are listed for it. An output with none starts fresh."""


class _Tag(NamedTuple):
    domain: str
    prefix: str
    """It is B, I or O, whatever the scheme that the tag was written in."""
    type: str


def output_layer(model: Any, width: int) -> tuple[str, torch.nn.Linear]:
    """Return the name and the layer that give the model's outputs.

    transformers has no common name for that layer, but always makes it the last one of the head.
    """
    layers = [
        (name, layer)
        for name, layer in model.named_modules()
        if isinstance(layer, torch.nn.Linear) and layer.out_features == width and not name.startswith("own_head")
    ]
    in_head = [(name, layer) for name, layer in layers if not name.startswith(f"{model.base_model_prefix}.")]
    return in_head[-1] if in_head else layers[-1]


def rows_by_name(stored: Sequence[str], wanted: Sequence[str], tags: bool = False) -> Rows:
    """Return the stored rows for each wanted label.

    A name is first looked for exactly, and then in any spelling. A name that could mean two labels matches neither.
    """
    if all(map(UNNAMED.fullmatch, stored)) and "0" in wanted and all(name.isdecimal() for name in wanted):
        stored = [name.removeprefix("LABEL_") for name in stored]
    rows: Rows = [() for _ in wanted]
    for normalize in (str, _fold):
        found = _tag_rows(stored, wanted, normalize) if tags else _label_rows(stored, wanted, normalize)
        rows = [old or new for old, new in zip(rows, found, strict=True)]
    return rows


def _label_rows(stored: Sequence[str], wanted: Sequence[str], normalize: Callable[[str], str]) -> Rows:
    stored_rows = _rows_of_keys([normalize(name) for name in stored])
    wanted_rows = _rows_of_keys([normalize(name) for name in wanted])
    unique = {name: rows for name, rows in stored_rows.items() if len(rows) == len(wanted_rows.get(name, ())) == 1}
    return [unique.get(normalize(name), ()) for name in wanted]


def _tag_rows(stored: Sequence[str], wanted: Sequence[str], normalize: Callable[[str], str]) -> Rows:
    """Match entity tags. B takes over from B and S, and I from I and E.

    If a stored type has only one of the two, or no prefix at all, both B and I start from that row.
    """
    stored_tags = _parse_tags(stored)
    wanted_tags = _parse_tags(wanted)
    stored_spellings = _spellings(stored_tags, normalize)
    wanted_spellings = _spellings(wanted_tags, normalize)
    stored_rows = _rows_of_keys([_Tag(tag.domain, tag.prefix, normalize(tag.type)) for tag in stored_tags])
    domains = {tag.domain for tag in stored_tags}
    rows: Rows = []
    for tag in wanted_tags:
        # The rows of different domains' heads are on different scales, so they are never mixed.
        source = next(iter(domains)) if len(domains) == 1 else tag.domain
        kind = normalize(tag.type)
        if len(stored_spellings[source, kind]) != 1 or len(wanted_spellings[tag.domain, kind]) != 1:
            rows.append(())
            continue
        prefixes = ["O"] if tag.prefix == "O" else [tag.prefix, "I", "B"]
        candidates = [_Tag(source, prefix, kind) for prefix in prefixes]
        rows.append(next((stored_rows[each] for each in candidates if each in stored_rows), ()))
    return rows


def _spellings(tags: Sequence[_Tag], normalize: Callable[[str], str]) -> Mapping[tuple[str, str], set[str]]:
    """Return the ways in which these tags spell each normalized type of each domain."""
    spellings = defaultdict(set)
    for tag in tags:
        spellings[tag.domain, normalize(tag.type)].add(tag.type)
    return spellings


def _parse_tags(names: Sequence[str]) -> list[_Tag]:
    by_domain = all("/" in name for name in names if name)
    tags = []
    for name in names:
        domain, _, tag = name.partition("/") if by_domain else ("", "", name)
        if not is_tag(tag):
            tags.append(_Tag(domain, "I", tag))
        elif tag[0].upper() == "O":
            tags.append(_Tag(domain, "O", ""))
        else:
            prefix = tag[0].upper()
            tags.append(_Tag(domain, _IN_IOB2.get(prefix, prefix), tag[2:] or UNTYPED))
    return tags


def _rows_of_keys(keys: Sequence[Hashable]) -> Mapping[Hashable, tuple[int, ...]]:
    rows: dict[Hashable, tuple[int, ...]] = {}
    for row, key in enumerate(keys):
        rows[key] = (*rows.get(key, ()), row)
    return rows


def _fold(name: str) -> str:
    """Fold a name's case and accents to one form, and drop the decimals that a data frame gives a whole number."""
    return re.sub(r"^(-?\d+)\.0+$", r"\1", unicodedata.normalize("NFC", name.strip().casefold()))
