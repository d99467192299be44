"""Where a text's sentences are. The rules are few, so a user who has sentences already should give them as a list."""

from itertools import pairwise

import regex

_BREAK = regex.compile(
    r"""(?<=[.!?]["'\u201d\u2019)\]]?)
        (?: [^\S\n]*\n
          | (?<!\b(?:\p{Lu}|Mr|Mrs|Ms|Dr|Prof|St|No|Inc|Ltd|Co|Fig|al|vs?|e\.g|i\.e)\.) \s+ (?=["'\u201c(\[]?\p{Lu}) )
      | (?<=[\u3002\uff01\uff1f])
      | \n[^\S\n]*\n""",
    regex.VERBOSE,
)


def sentence_spans(text: str) -> list[tuple[int, int]]:
    """A sentence ends at a blank line, or at a stop before a capital or a line's end."""
    cuts = [0, *(match.end() for match in _BREAK.finditer(text)), len(text)]
    pieces = [(start, text[start:end]) for start, end in pairwise(cuts)]
    return [
        (start + len(piece) - len(piece.lstrip()), start + len(piece.rstrip()))
        for start, piece in pieces
        if piece.strip()
    ]
