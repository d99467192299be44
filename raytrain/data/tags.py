"""Entity tags in their several schemes, and the spans that they mean."""

import re
from collections.abc import Sequence

import numpy as np

TAG_FORMS = "O, or B, I, E, S, L or U with an optional -TYPE"
UNTYPED = "ENTITY"

_TAG = re.compile(r"O|([BIESLU])(?:[-_](.+))?", re.IGNORECASE)

Span = tuple[int, int, str]
"""A span is an entity's first position, the position after its last, and its type."""


def is_tag(text: str) -> bool:
    return _TAG.fullmatch(text) is not None


def spans_of(tags: Sequence[str]) -> list[Span]:
    """Read IOB1, IOB2, BIOES or BILOU as conlleval does: a tag that cannot continue an entity starts one."""
    spans: list[Span] = []
    open_type = None
    for position, tag in enumerate(tags):
        prefix = tag[0].upper()
        kind = tag[2:] or UNTYPED
        if prefix in "IEL" and kind == open_type:
            start, _, _ = spans[-1]
            spans[-1] = (start, position + 1, kind)
        elif prefix != "O":
            spans.append((position, position + 1, kind))
        open_type = kind if prefix in "BI" else None
    return spans


def tags_of(spans: Sequence[Span], length: int) -> list[str]:
    """Return the IOB2 tags of `length` positions that hold these spans."""
    tags = ["O"] * length
    for start, end, kind in spans:
        tags[start:end] = [f"B-{kind}"] + [f"I-{kind}"] * (end - start - 1)
    return tags


def best_valid_tags(scores: np.ndarray, tags: Sequence[str], bound: np.ndarray) -> np.ndarray:
    """Return the IOB2 tags with the highest sum of scores in which each I continues an entity, by Viterbi's algorithm.

    No entity starts or ends just before a position that is `bound`. Tags of another scheme are each chosen alone.
    """
    indices = {tag: index for index, tag in enumerate(tags)}
    if not len(scores) or not all(tag == "O" or (tag[0] in "BI" and f"B{tag[1:]}" in indices) for tag in tags):
        return np.asarray(scores.argmax(axis=1))
    is_inside = np.array([tag[0] == "I" for tag in tags])
    is_begin = np.array([tag[0] == "B" for tag in tags])
    begin_tags = np.array([indices.get(f"B{tag[1:]}", index) for index, tag in enumerate(tags)])
    no_begin = np.where(is_begin, -np.inf, 0)
    totals = scores.astype(np.float64)
    totals[0, is_inside] = -np.inf
    for position in range(1, len(totals)):
        previous = totals[position - 1]
        continued = np.maximum(previous, previous[begin_tags])
        if bound[position]:
            totals[position] += continued + no_begin
        else:
            totals[position] += np.where(is_inside, continued, previous.max())
    path = [int(totals[-1].argmax())]
    for position in range(len(totals) - 1, 0, -1):
        previous = totals[position - 1]
        tag = path[-1]
        if is_inside[tag] or bound[position]:
            path.append(tag if previous[tag] >= previous[begin_tags[tag]] else int(begin_tags[tag]))
        else:
            path.append(int(previous.argmax()))
    return np.array(path[::-1])
