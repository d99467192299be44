"""Entities as character spans in a cell. Offsets that were counted in other units are repaired."""

import dataclasses
import itertools
import unicodedata
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import regex

from raytrain.data.cells import parse_cell
from raytrain.data.records import BadRow, as_text

_SEARCH_CHARACTERS = 2000
"""How many characters to either side of its offsets an entity's own text is looked for."""

_LOST_IN_EXPORTS = regex.compile(r'\\[nrt]|[\s"]')
_COUNTED_DIFFERENTLY = regex.compile(r"[\n\U00010000-\U0010ffff]")
_INSIDE_A_WORD = regex.compile(r"(?V1)(?<=[\w--\p{Han}])[\w--\p{Han}]")


@dataclass(frozen=True)
class Entity:
    """A stretch of a text's characters, with its labels."""

    start: int
    end: int
    labels: tuple[str, ...]
    own_text: str = ""
    """What the annotation says that it covers, if it says so."""
    concepts: tuple[str, ...] = ()


def items_in(cell: Any, what: str) -> list[Any]:
    """Return the items in a cell, which may be a printed list or, as `datasets` has it, a list for each field."""
    cell = parse_cell(cell) or []
    if isinstance(cell, dict) and all(isinstance(values, list) for values in cell.values()):
        return [dict(zip(cell, values, strict=True)) for values in itertools.zip_longest(*cell.values())]
    if not isinstance(cell, list | tuple):
        raise BadRow(f"the {what} are not a list")
    return list(cell)


def entities_in(cell: Any, text: str, rules: int) -> tuple[list[Entity], str | None]:
    """Return the entities in their given order, without spaces at their edges, and any fault that was repaired."""
    entities = [_parse_entity(item, rules) for item in items_in(cell, "entities")]
    fault = None
    if rules > 1 and any(entity.own_text for entity in entities):
        entities, fault = _align_to_own_texts(entities, text)
    elif rules > 1:
        entities, fault = _align_to_words(entities, text)
    return [_trim(entity, text) for entity in entities], fault


def _parse_entity(item: Any, rules: int) -> Entity:
    """Parse a `{start, end, label}` object, which may have Label Studio's `labels`, or a `[start, end, label]` list."""
    try:
        fields = item if isinstance(item, dict) else dict(zip(("start", "end", "label"), item, strict=True))
        start, end = int(fields["start"]), int(fields["end"])
        label = fields.get("label") or fields["labels"]
    except (KeyError, TypeError, ValueError, OverflowError):
        raise BadRow("an entity needs a start, an end and a label") from None
    given = label if isinstance(label, list) and label and rules > 1 else [label]
    labels = tuple(as_text(each, "entity's label").strip() for each in given)
    own_text = fields["text"].strip() if isinstance(fields.get("text"), str) else ""
    return Entity(start, end, labels, own_text, concepts_in(fields.get("concept")))


def concepts_in(cell: Any) -> tuple[str, ...]:
    """Return the distinct concept ids in a cell. As in PubTator, a bar separates several, and -1 stands for none."""
    if cell is None:
        return ()
    items = cell if isinstance(cell, list) else [cell]
    concepts = (concept.strip() for item in items for concept in str(item).split("|"))
    return tuple(dict.fromkeys(concept for concept in concepts if concept not in ("", "-1")))


def _trim(entity: Entity, text: str) -> Entity:
    covered = text[entity.start : entity.end]
    if not 0 <= entity.start < entity.end <= len(text) or not covered.strip():
        raise BadRow(f"the entity at {entity.start} to {entity.end} covers no text")
    start = entity.start + len(covered) - len(covered.lstrip())
    return dataclasses.replace(entity, start=start, end=start + len(covered.strip()))


def _align_to_own_texts(entities: list[Entity], text: str) -> tuple[list[Entity], str | None]:
    """Count offsets in the way that puts most entities on their own text, and then search for the rest."""

    def misplaced(candidates: Sequence[Entity]) -> int:
        return sum(not _covers_its_text(each, text) for each in candidates)

    if not misplaced(entities):
        return entities, None
    fault = None
    for candidates, candidate_fault in list(_alternative_offsets(entities, text, with_bytes=True)):
        if misplaced(candidates) < misplaced(entities):
            entities, fault = candidates, candidate_fault
    moved = list(entities)
    drift = 0
    for number, entity in sorted(enumerate(entities), key=lambda each: each[1].start):
        if not _covers_its_text(entity, text):
            start = _find_nearest(entity.own_text, text, entity.start + drift)
            if start is None:
                raise BadRow(f"the entity at {entity.start} to {entity.end} has a text that is neither there nor near")
            moved[number] = dataclasses.replace(entity, start=start, end=start + len(entity.own_text))
            drift = start - entity.start
            fault = "an entity was not at its offsets, and was taken where its text is"
    return moved, fault


def _align_to_words(entities: list[Entity], text: str) -> tuple[list[Entity], str | None]:
    """Count offsets in another way only if that puts every entity on whole words, as there is no text to go by."""

    def on_words(entity: Entity) -> bool:
        covered = text[entity.start : entity.end]
        is_whole = 0 <= entity.start < entity.end <= len(text) and covered == covered.strip()
        return is_whole and not any(_INSIDE_A_WORD.match(text, edge) for edge in (entity.start, entity.end))

    if _COUNTED_DIFFERENTLY.search(text) and not all(map(on_words, entities)):
        for candidates, fault in _alternative_offsets(entities, text, with_bytes=False):
            if all(map(on_words, candidates)):
                return candidates, fault
    return entities, None


def _alternative_offsets(entities: Sequence[Entity], text: str, with_bytes: bool) -> Iterator[tuple[list[Entity], str]]:
    """Yield where the entities would be if their offsets were counted in each of the other usual ways."""
    codes = np.frombuffer(text.encode("utf-32-le"), dtype=np.uint32)
    widths = {"characters": np.ones(len(codes), dtype=np.int64), "UTF-16 units": 1 + (codes > 0xFFFF)}
    if with_bytes:
        widths["UTF-8 bytes"] = 1 + np.searchsorted([0x80, 0x800, 0x10000], codes, side="right")
    feeds = codes == ord("\n")
    after_return = np.append(False, codes == ord("\r"))[:-1]
    breaks = {
        "": np.zeros(len(codes), dtype=np.int64),
        ", with CRLF as one": -1 * (feeds & after_return),
        ", with a line break as two": 1 * (feeds & ~after_return),
    }
    for (unit, width), (way, change) in itertools.product(widths.items(), breaks.items()):
        if unit == "characters" and not way:
            continue  # this is how they are counted already
        offsets = np.append(0, np.cumsum(width + change))
        if offsets[-1] >= max(each.end for each in entities) and all(0 <= each.start < each.end for each in entities):
            edges = np.searchsorted(offsets, [[each.start, each.end] for each in entities], side="right") - 1
            moved = [
                dataclasses.replace(each, start=start, end=end)
                for each, (start, end) in zip(entities, edges.tolist(), strict=True)
            ]
            yield moved, f"entities' offsets counted {unit}{way}"


def _covers_its_text(entity: Entity, text: str) -> bool:
    if not entity.own_text:
        return True
    covered = text[entity.start : entity.end]
    return entity.end <= len(text) and (
        covered == entity.own_text or _comparable(covered) == _comparable(entity.own_text)
    )


def _comparable(text: str) -> str:
    return _LOST_IN_EXPORTS.sub("", unicodedata.normalize("NFKC", text)).casefold()


def _find_nearest(wanted: str, text: str, near: int) -> int | None:
    near = min(max(near, 0), len(text))
    before = text.rfind(wanted, max(near - _SEARCH_CHARACTERS, 0), near + len(wanted))
    after = text.find(wanted, near, near + _SEARCH_CHARACTERS + len(wanted))
    return min((start for start in (before, after) if start >= 0), key=lambda start: abs(start - near), default=None)
