"""Entity tags in their several spellings, and the spans that they mean."""

import re
from collections.abc import Sequence

import numpy as np

TAG_FORMS = "O, or B, I, E, S, L or U with an optional -TYPE"
UNTYPED = "ENTITY"

_TAG = re.compile(r"O|([BIESLU])(?:[-_](.+))?", re.IGNORECASE)

Span = tuple[int, int, str]
"""First position, the position after the last, and the type."""


def is_tag(text: str) -> bool:
    return _TAG.fullmatch(text) is not None


def spans_of(tags: Sequence[str]) -> list[Span]:
    """Read IOB1, IOB2, BIOES or BILOU as conlleval does: a tag that cannot continue an entity starts one."""
    spans: list[Span] = []
    open_type = None
    for position, tag in enumerate(tags):
        prefix, kind = tag[0].upper(), tag[2:] or UNTYPED
        if prefix in "IEL" and kind == open_type:
            spans[-1] = (spans[-1][0], position + 1, kind)
        elif prefix != "O":
            spans.append((position, position + 1, kind))
        open_type = kind if prefix in "BI" else None
    return spans


def tags_of(spans: Sequence[Span], length: int) -> list[str]:
    """IOB2 tags."""
    tags = ["O"] * length
    for start, end, kind in spans:
        tags[start:end] = [f"B-{kind}"] + [f"I-{kind}"] * (end - start - 1)
    return tags


def best_valid_tags(scores: np.ndarray, tags: Sequence[str], bound: np.ndarray) -> np.ndarray:
    """By Viterbi's algorithm, the IOB2 tags with the highest sum of scores in which each I continues an entity.

    No entity starts or ends just before a position that is `bound`. Tags of another scheme are each chosen alone.
    """
    numbers = {tag: number for number, tag in enumerate(tags)}
    if not len(scores) or not all(tag == "O" or (tag[0] in "BI" and f"B{tag[1:]}" in numbers) for tag in tags):
        return np.asarray(scores.argmax(axis=1))
    inside, begins = (np.array([tag[0] == prefix for tag in tags]) for prefix in "IB")
    openers = np.array([numbers.get(f"B{tag[1:]}", number) for number, tag in enumerate(tags)])
    totals, barred = scores.astype(np.float64), np.where(begins, -np.inf, 0)
    totals[0, inside] = -np.inf
    for position in range(1, len(totals)):
        last = totals[position - 1]
        going_on = np.maximum(last, last[openers])
        totals[position] += going_on + barred if bound[position] else np.where(inside, going_on, last.max())
    path = [int(totals[-1].argmax())]
    for position in range(len(totals) - 1, 0, -1):
        last, tag = totals[position - 1], path[-1]
        if inside[tag] or bound[position]:
            path.append(tag if last[tag] >= last[openers[tag]] else int(openers[tag]))
        else:
            path.append(int(last.argmax()))
    return np.array(path[::-1])
