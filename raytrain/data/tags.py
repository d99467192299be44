"""Entity tags in their several spellings, and the spans that they mean."""

import re
from collections.abc import Sequence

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
